"""Models as a user would name them on the command line: `user_models.py:function`."""

import os
import random
import signal
import time

import torch
from torch import nn


def tiny(width=4):
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 2, 1))


class Filtering(nn.Module):
    """A head of 4 x 6 MACs on each position whose red channel is bright."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Conv2d(3, 4, 1)
        self.head = nn.Linear(4, 6)

    def forward(self, images):
        features = self.backbone(images).permute(0, 2, 3, 1)
        return self.head(features[images[:, 0] > 0.5])


def filtering():
    return Filtering()


def _at_height(height, action):
    model = tiny()
    model.register_forward_pre_hook(
        lambda _, args: action() if args[0].shape[2] == height else None
    )
    return model


def interrupted(height):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    return _at_height(height, lambda: signal.raise_signal(signal.SIGINT))


def failing(height):
    return _at_height(height, lambda: 1 / 0)


def dying(height):
    return _at_height(height, lambda: os._exit(9))


def signing(log, seconds, hangs_from=1000):
    def sign(_, args):
        with open(log, "a") as file:
            print(os.getpid(), file=file)
        time.sleep(seconds if args[0].shape[2] < hangs_from else 600)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    model = tiny()
    model.register_forward_pre_hook(sign)
    return model


class RandomRows(nn.Conv2d):
    """Costs 3 MACs for each pixel of its first k rows, where k is drawn from 1 to 1,000."""

    def forward(self, images):
        return super().forward(images[:, :, : random.randint(1, 1000)])


def random_rows():
    return RandomRows(3, 1, 1)


class Refining(nn.Conv2d):
    """Runs a second time on a large image that is dark."""

    def forward(self, images):
        result = super().forward(images)
        return result if images.max() > 0.5 or images.shape[2] < 9 else super().forward(images)


def refining():
    return Refining(3, 1, 1)


def two_stage():
    """A detector small enough to price by hand: see test_golden.py."""
    model = Filtering()
    model.head = nn.Sequential(nn.Linear(4, 6), nn.Sequential(nn.ReLU(), nn.Linear(6, 2)))
    return model


def noisy():
    print("printed by a library")
    os.write(1, b"written by C++\n")
    return tiny()


def hostile_names():
    model = nn.Sequential()
    model.add_module("=1+1", nn.Conv2d(3, 4, 1))
    model.add_module("</script><img src=x onerror=alert(1)>", nn.Conv2d(4, 8, 1))
    model.add_module(r"a_b|c&d%\input{x}[red]", nn.Conv2d(8, 2, 1))
    return model


class WithDeadBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.dead = nn.Conv2d(3, 2, 1), nn.Conv2d(3, 2, 1)

    def forward(self, images):
        return {"loss": torch.square(self.used(images)).mean()}


def dead_branch():
    return WithDeadBranch()


class WithGap(nn.Module):
    """Costs 12 MACs a pixel in its backbone, and 8 in its head before a transform with no rule."""

    def __init__(self, transforms):
        super().__init__()
        self.backbone, self.head = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 1)
        if transforms:
            self.head = nn.Sequential(self.head, _Spectrum())

    def forward(self, images):
        return self.head(self.backbone(images))


class _Spectrum(nn.Module):
    def forward(self, features):
        return torch.fft.fft2(features).real


def with_uncounted(transforms=True):
    return WithGap(transforms)

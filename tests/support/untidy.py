"""A model that changes all that it can, and a fingerprint of all that it could change."""

import copy
import random

import numpy as np
import torch
from torch import nn


class Untidy(nn.Module):
    def __init__(self, error=None):
        super().__init__()
        self.conv, self.norm, self.still = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.BatchNorm2d(4)
        self.table = nn.Embedding(3, 4, max_norm=0.1)  # rescales its weight in place
        self.register_buffer("steps", torch.zeros(()))
        self.calls, self.seen, self.cache, self.error = 0, [], {"old": []}, error
        self.still.eval()

    def forward(self, x):
        x.mul_(2)
        self.calls += 1
        self.seen.append(x)
        self.cache["old"].append(1)
        self.latest = x
        self.steps += 1
        self.conv.bias.data = self.conv.bias.data + 1
        random.random(), np.random.rand(), torch.rand(1)
        loss = (
            self.still(self.norm(self.conv(x))).square().mean()
            + self.table(torch.tensor([0])).sum()
        )
        if self.error:
            raise self.error
        return loss

    def flops(self, x):
        """Classy Vision's profiler asks for this, as it has no formula for an embedding."""
        return 1


def fingerprint(model, x):
    return {
        "values": {name: value.tolist() for name, value in model.state_dict().items()},
        "gradients": [
            None if w.grad is None else (id(w.grad), w.grad.tolist()) for w in model.parameters()
        ],
        "parameters": [(id(w), w.requires_grad, w.data_ptr()) for w in model.parameters()],
        "attributes": [
            {
                name: len(value) if isinstance(value, dict | list) else id(value)
                for name, value in vars(m).items()
            }
            for m in model.modules()
        ],
        "cache": copy.deepcopy(model.cache),
        "input": (x.tolist(), x.grad),
        "randomness": (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        ),
        "modes": (
            torch.is_grad_enabled(),
            torch._C._len_torch_dispatch_stack(),
            torch._C._len_torch_function_stack(),
        ),
    }

"""Under torchrun: trains sharded models, with and without rank 0 trying to count them."""

import contextlib
import io
import json
import logging
import sys
from types import SimpleNamespace

import torch
import torch.distributed as dist
from entry_points import ENTRY_POINTS
from lightning.pytorch.plugins import Precision
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import d2flops
from d2flops.hooks.lightning import FlopCount


def whole(model, mesh):
    fully_shard(model, mesh=mesh)


def one_layer(model, mesh):
    fully_shard(model[0], mesh=mesh)


def tensor_parallel(model, mesh):
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def refusals(model, x):
    messages = {}
    for name, run in ENTRY_POINTS.items():
        with contextlib.redirect_stdout(io.StringIO()) as printed:  # ptflops prints its failures
            try:
                run(model, x)
            except d2flops.Error as error:
                print(error)
        messages[name] = printed.getvalue()
    return messages


def logged_by_the_callback(model):
    log = io.StringIO()
    logging.getLogger("d2flops").handlers = [logging.StreamHandler(log)]
    trainer = SimpleNamespace(is_global_zero=True, precision_plugin=Precision())
    FlopCount().on_fit_start(trainer, model)
    return log.getvalue().splitlines()


def train(shard, mesh, counts):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2)), torch.rand(2, 3, 2, 2)
    shard(model, mesh)
    optimizer, outcome = torch.optim.SGD(model.parameters(), lr=0.1), {"losses": []}
    for step in range(4):
        if counts and step in (0, 2):
            outcome |= {"refusals": refusals(model, x), "logged": logged_by_the_callback(model)}
        loss = (model(x) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        outcome["losses"].append(loss.item())
    return outcome


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh, is_first = init_device_mesh("cpu", (2,)), dist.get_rank() == 0
    # FSDP2 needs a GPU before torch 2.6.
    ways = [whole, one_layer, tensor_parallel] if torch.__version__ >= "2.6" else [tensor_parallel]
    outcomes = {
        way.__name__: [train(way, mesh, counts) for counts in (False, is_first)] for way in ways
    }
    if is_first:
        with open(sys.argv[1], "w") as file:
            json.dump(outcomes, file)
    dist.barrier()

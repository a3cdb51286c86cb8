"""One small model for each reason, and real two-process DDP to check the verdicts against.

Run as a script under torchrun, it prints what DDP did with each case.
"""

import copy
import json
import re
import sys

import torch
import torch.distributed as dist
from counting_cases import Net
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import d2flops

BATCHES = [torch.ones(2, 3), -torch.ones(2, 3), torch.ones(2, 3)]


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return None


def healthy(m, x):
    return m.b(m.a(x)).sum()


def not_called(m, x):
    return m.a(x).sum()


def detached(m, x):
    return m.a(x).sum() + m.b(x).detach().sum()


def under_no_grad(m, x):
    with torch.no_grad():
        teacher = m.b(x)
    return (m.a(x) - teacher).sum()


def compared(m, x):
    return (m.a(x) * (m.b(x) > 0)).sum()


def dropped(m, x):
    m.b(x).detach().mean()
    return m.a(x).sum()


def zero_weight(m, x):
    return {"loss_a": m.a(x).sum(), "loss_b": 0 * m.b(x).sum()}


def undefined_gradient(m, x):
    return m.a(x).sum() + NoGradient.apply(m.b(x)).sum()


def sometimes(m, x):
    return healthy(m, x) if x.sum() > 0 else m.a(x).sum()


def checkpointed(m, x):
    return checkpoint(m.b, m.a(x), use_reentrant=True).sum()


def checkpoint_without_gradient(m, x):
    return m.a(checkpoint(m.b, x, use_reentrant=True)).sum()


def checkpointed_twice(m, x):
    return checkpoint(m.b, checkpoint(m.b, m.a(x), use_reentrant=True), use_reentrant=True).sum()


def autocast(m, x):
    with torch.autocast("cpu"):
        return healthy(m, x).float()


# forward -> (the reason for `b`, whether DDP fails)
CASES = {
    healthy: (None, False),
    not_called: ("not_called", True),
    detached: ("detached", True),
    under_no_grad: ("detached", True),
    compared: ("detached", True),
    dropped: ("detached", True),
    zero_weight: ("zero_gradient", False),
    undefined_gradient: ("zero_gradient", False),
    sometimes: ("sometimes_unused", True),
    checkpointed: (None, False),
    checkpoint_without_gradient: ("detached", True),
    checkpointed_twice: (None, True),
    autocast: (None, False),
}


def build(forward):
    """A frozen layer and a tied weight come first, so DDP's indices are not plain positions."""
    torch.manual_seed(0)
    first, tied = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)
    tied.weight = first.weight
    frozen = nn.Linear(3, 3).requires_grad_(False)
    return Net(forward, frozen=frozen, a=nn.Sequential(first, tied), b=nn.Linear(3, 3))


def step(model, batch):
    loss = model(batch)
    (sum(loss.values()) if isinstance(loss, dict) else loss).backward()


def with_ignored_parameters():
    """The last layer gets no gradient. DDP is told to ignore a layer and a top-level weight."""
    model = build(lambda m, x: (m.a(x) * m.scale).sum())
    model.scale = nn.Parameter(torch.ones(()))
    model.tied = model.a
    model.last = nn.Linear(1, 1)
    ignored = ["scale", "b.weight", "b.bias", "a.weight"]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    return model


def ddps_complaint(model):
    """The indices in DDP's error, or None if it trains."""
    model = DistributedDataParallel(model, process_group=dist.new_group())
    try:
        for batch in BATCHES:
            step(model, batch)
    except RuntimeError as error:
        found = re.search(r"did not receive grad for rank \d+: ([\d ]+)|at index (\d+)", str(error))
        return [int(index) for index in (found[1] or found[2]).split()]
    return None


class Synchronised(nn.Module):
    def forward(self, x):
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1))
        return x + torch.rand_like(x)


def trains_identically():
    """Rank 0 alone diagnoses and counts, even between a forward pass and its backward."""
    results = []
    for looks in (False, True):
        inner = build(lambda m, x: sometimes(m, m.norm(x)))
        inner.norm = nn.Sequential(Synchronised(), nn.BatchNorm1d(3, affine=False))
        model = DistributedDataParallel(inner, find_unused_parameters=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
        for batch in BATCHES * 2:
            optimizer.zero_grad()
            loss = model(batch)
            if looks and dist.get_rank() == 0:
                d2flops.diagnose_parameters(model, BATCHES)
                assert d2flops.analyze(model, batch, training=True).total(module="a") > 0
            loss.backward()
            optimizer.step()
        results.append(copy.deepcopy(model.state_dict()))
    return all(torch.equal(results[0][name], results[1][name]) for name in results[0])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    outcome = {"identical": trains_identically()}
    outcome |= {forward.__name__: ddps_complaint(build(forward)) for forward in CASES}
    outcome["ignoring"] = ddps_complaint(with_ignored_parameters())
    if dist.get_rank() == 0:
        with open(sys.argv[1], "w") as file:
            json.dump(outcome, file)
    dist.barrier()

"""Registers the fake accelerator of accelerator.cpp. It cannot be unregistered."""

import contextlib
import subprocess
import types
from pathlib import Path

import torch
from torch.utils import cpp_extension

_registered = []


def build(library):
    """Compile accelerator.cpp into the shared library at this path. Needs a C++ compiler."""
    headers = [*cpp_extension.include_paths(), Path(torch.__file__).parents[4] / "include"]
    libraries = [*cpp_extension.library_paths(), Path(torch.__file__).parents[3]]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", Path(__file__).with_suffix(".cpp")]
    command += [f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]
    command += [f"-I{folder}" for folder in headers] + [f"-L{folder}" for folder in libraries]
    subprocess.run([*command, "-lc10", "-ltorch_cpu", "-o", library], check=True)


@contextlib.contextmanager
def device(index):
    previous = torch.ops.fakedevice.current()
    torch.ops.fakedevice.select(index)
    try:
        yield
    finally:
        torch.ops.fakedevice.select(previous)


def _convolution(*args):
    return torch.convolution(*_on_cpu(args)).to(args[0].device)


def _convolution_backward(gradient, x, weight, *settings):
    args = _on_cpu((gradient, x, weight, [len(gradient[0])], *settings))
    return tuple(
        g if g is None else g.to(x.device) for g in torch.ops.aten.convolution_backward(*args)
    )


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    """The fused cells exist only on accelerators."""
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    keep, forget, new, show = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    x, h = (
        _biased(from_input, input_bias).chunk(3, 1),
        _biased(from_hidden, hidden_bias).chunk(3, 1),
    )
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return new.lerp(hidden, (x[1] + h[1]).sigmoid()), hidden.repeat(1, 5)


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _on_cpu(args):
    devices = {arg.device for arg in args if isinstance(arg, torch.Tensor)}
    assert len(devices) == 1, "Expected all tensors to be on the same device"
    return [arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args]


def register(library):
    torch.ops.load_library(library)
    module = types.ModuleType("fakedevice")
    module.device, module.current_device = device, torch.ops.fakedevice.current
    module.device_count, module.is_available = lambda: 2, lambda: True
    module.manual_seed_all, module._is_in_bad_fork = lambda _: None, lambda: False
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    torch.utils.rename_privateuse1_backend("fakedevice")
    torch._register_device_module("fakedevice", module)
    kernels = torch.library.Library("aten", "IMPL", "PrivateUse1")
    kernels.impl("convolution_overrideable", _convolution)
    kernels.impl("convolution_backward_overrideable", _convolution_backward)
    kernels.impl("_thnn_fused_lstm_cell", _lstm_cell)
    kernels.impl("_thnn_fused_gru_cell", _gru_cell)
    # Older versions of torch do not pass an operator without a gradient on to a new device.
    vision = torch.library.Library("torchvision", "IMPL", "AutogradPrivateUse1")
    vision.impl("nms", torch.library.fallthrough_kernel)
    _registered.extend([kernels, vision])

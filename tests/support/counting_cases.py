"""Small models with known costs. Depends only on torch and torchvision.

CASES[name]() -> (model, args, macs); call as model(*args). Models are in eval mode.

macs is the multiply-accumulate count of contractions over the whole batch, derived from the shapes:
  convolution      outputs * (C_in / groups) * kernel volume (taps on padding count)
  transposed conv  inputs * (C_out / groups) * kernel volume (cropped taps count)
  matrix product   outputs * contracted length, after broadcasting
  bilinear         one MAC per weight per sample (forming x1 (x) x2 is elementwise)
  attention        QK^T and AV, dense even when causal or masked, plus any projections
  recurrent        gate and projection matmuls, for the time steps that really run
No bias, norm, activation, pooling or interpolation. Layers have no bias unless the case needs it.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

CASES = {}
R = torch.randn


def case(fn):
    def build():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model, args, macs = fn()
        return model.eval(), args, macs

    CASES[fn.__name__] = build
    return build


class Net(nn.Module):
    """Holds `members`; forward is fn(self, x[, y[, z]]). Named arguments allow keyword calls."""

    def __init__(self, fn, **members):
        super().__init__()
        self.fn = fn
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x, y=None, z=None):
        return self.fn(self, *[a for a in (x, y, z) if a is not None])


def one(layer):
    return Net(lambda m, *a: m.layer(*a), layer=layer)


def op(fn):
    return Net(lambda m, *a: fn(*a))


def lin(i, o):
    return nn.Linear(i, o, bias=False)


def conv(i, o, k, **kw):
    return nn.Conv2d(i, o, k, bias=False, **kw)


# ---------------------------------------------------------------- convolution
@case
def conv1d():  # length (21 - 5) // 2 + 1 = 9
    return one(nn.Conv1d(4, 6, 5, stride=2, bias=False)), (R(1, 4, 21),), 6 * 9 * 4 * 5


@case
def conv2d():
    return one(conv(3, 8, 3, padding=1)), (R(1, 3, 10, 12),), 8 * 10 * 12 * 3 * 3 * 3


@case
def conv2d_batch_strided():  # (11 + 2 - 3) // 2 + 1 = 6, (14 + 2 - 3) // 2 + 1 = 7
    return one(conv(3, 8, 3, stride=2, padding=1)), (R(5, 3, 11, 14),), 5 * 8 * 6 * 7 * 3 * 3 * 3


@case
def conv_grouped():
    return one(conv(8, 12, 3, groups=4)), (R(1, 8, 9, 9),), 12 * 7 * 7 * (8 // 4) * 3 * 3


@case
def conv_depthwise():
    return one(conv(6, 6, 5, padding=2, groups=6)), (R(1, 6, 8, 9),), 6 * 8 * 9 * 1 * 5 * 5


@case
def conv_nonsquare_kernel():
    return one(conv(3, 4, (1, 7), padding=(0, 3))), (R(1, 3, 6, 10),), 4 * 6 * 10 * 3 * 1 * 7


@case
def conv_padding_same():
    return one(conv(3, 4, 3, padding="same")), (R(1, 3, 8, 9),), 4 * 8 * 9 * 3 * 3 * 3


@case
def conv_reflect_padding():
    m = conv(3, 4, 3, padding=1, padding_mode="reflect")
    return one(m), (R(1, 3, 8, 9),), 4 * 8 * 9 * 3 * 3 * 3


@case
def conv_transposed():  # the Mask R-CNN mask-head upsampler
    m = nn.ConvTranspose2d(6, 4, 2, stride=2, bias=False)
    return one(m), (R(1, 6, 5, 7),), 6 * 5 * 7 * 4 * 2 * 2


@case
def conv_functional():
    m = Net(lambda m, x: F.conv2d(x, m.w, padding=1), w=nn.Parameter(R(5, 3, 3, 3)))
    return m, (R(1, 3, 8, 9),), 5 * 8 * 9 * 3 * 3 * 3


@case
def conv_deformable():
    m = torchvision.ops.DeformConv2d(8, 12, 3, padding=1, bias=False)
    return one(m), (R(1, 8, 6, 7), R(1, 2 * 3 * 3, 6, 7)), 12 * 6 * 7 * 8 * 3 * 3


# ---------------------------------------------------------------- linear
@case
def linear_2d_batch():
    return one(lin(12, 7)), (R(5, 12),), 5 * 12 * 7


@case
def linear_3d():
    return one(lin(12, 7)), (R(2, 5, 12),), 2 * 5 * 12 * 7


@case
def linear_functional():
    m = Net(lambda m, x: F.linear(x, m.w), w=nn.Parameter(R(7, 12)))
    return m, (R(5, 12),), 5 * 12 * 7


@case
def bilinear():  # wide inputs: counting a second contraction stage instead adds under 2%
    return one(nn.Bilinear(64, 72, 5, bias=False)), (R(3, 64), R(3, 72)), 3 * 5 * 64 * 72


# ---------------------------------------------------------------- matrix products
@case
def matmul_operator():
    return op(lambda a, b: a @ b), (R(2, 3, 5, 7), R(2, 3, 7, 4)), 2 * 3 * 5 * 4 * 7


@case
def matmul_broadcast_left():
    return op(lambda a, b: torch.matmul(a, b)), (R(5, 7), R(2, 3, 7, 4)), 2 * 3 * 5 * 4 * 7


@case
def matmul_broadcast_right():
    return op(lambda a, b: torch.matmul(a, b)), (R(2, 3, 5, 7), R(7, 4)), 2 * 3 * 5 * 4 * 7


@case
def matrix_vector():
    return op(lambda a, v: torch.matmul(a, v)), (R(9, 13), R(13)), 9 * 13


@case
def bmm():
    return op(lambda a, b: torch.bmm(a, b)), (R(3, 5, 7), R(3, 7, 4)), 3 * 5 * 4 * 7


@case
def baddbmm():
    args = (R(3, 5, 4), R(3, 5, 64), R(3, 64, 4))
    return op(lambda c, a, b: torch.baddbmm(c, a, b)), args, 3 * 5 * 4 * 64


@case
def einsum_batched():
    m = op(lambda a, b: torch.einsum("bhid,bhjd->bhij", a, b))
    return m, (R(2, 3, 5, 8), R(2, 3, 7, 8)), 2 * 3 * 5 * 7 * 8


@case
def einsum_maskformer():
    m = op(lambda a, b: torch.einsum("bqc,bchw->bqhw", a, b))
    return m, (R(2, 11, 17), R(2, 17, 7, 9)), 2 * 11 * 7 * 9 * 17


# ---------------------------------------------------------------- attention
def sdpa(**kw):
    return op(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **kw))


@case
def sdpa_plain():  # batch * heads * Lq * Lk * (d_qk + d_v)
    return sdpa(), tuple(R(2, 3, 10, 16) for _ in range(3)), 2 * 3 * 10 * 10 * (16 + 16)


@case
def sdpa_causal():
    args = tuple(R(2, 3, 10, 16) for _ in range(3))
    return sdpa(is_causal=True), args, 2 * 3 * 10 * 10 * (16 + 16)


def self_attention(need_weights, no_grad, **kw):
    def forward(m, x):
        with torch.set_grad_enabled(torch.is_grad_enabled() and not no_grad):
            return m.attn(x, x, x, need_weights=need_weights)[0]

    return Net(forward, attn=nn.MultiheadAttention(64, 4, **kw))


@case
def mha_fast_path_weights():  # the fast path needs eval, batch_first, biases and no grad
    macs = 2 * (4 * 24 * 64 * 64 + 2 * 24 * 24 * 64)  # batch * (q, k, v, out + QK^T, AV)
    return self_attention(True, True, batch_first=True), (R(2, 24, 64),), macs


@case
def mha_seq_first_weights():
    macs = 2 * (4 * 24 * 64 * 64 + 2 * 24 * 24 * 64)
    return self_attention(True, False, bias=False), (R(24, 2, 64),), macs


@case
def mha_seq_first_no_weights():
    macs = 2 * (4 * 24 * 64 * 64 + 2 * 24 * 24 * 64)
    return self_attention(False, False, bias=False), (R(24, 2, 64),), macs


@case
def transformer_encoder_layer():  # takes the fused path if the caller turns grad off
    m = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True)
    macs = 2 * (4 * 32 * 64 * 64 + 2 * 32 * 32 * 64 + 2 * 32 * 64 * 96)
    return one(m), (R(2, 32, 64),), macs


# ---------------------------------------------------------------- recurrent
def recurrent(layer):
    return Net(lambda m, x: m.layer(x)[0], layer=layer)


@case
def lstm():  # steps * batch * gates * hidden * (input + hidden)
    return recurrent(nn.LSTM(24, 32, bias=False)), (R(5, 3, 24),), 5 * 3 * 4 * 32 * (24 + 32)


@case
def lstm_packed():
    def forward(m, x, lengths):
        return pad_packed_sequence(m.layer(pack_padded_sequence(x, lengths))[0])[0]

    m = Net(forward, layer=nn.LSTM(24, 32, bias=False))
    return m, (R(5, 3, 24), torch.tensor([5, 3, 2])), (5 + 3 + 2) * 4 * 32 * (24 + 32)


@case
def rnn():
    return recurrent(nn.RNN(24, 32, bias=False)), (R(5, 3, 24),), 5 * 3 * 32 * (24 + 32)


# ---------------------------------------------------------------- structure and execution modes
@case
def shared_module_twice():
    m = Net(lambda m, x: m.fc(m.fc(x)), fc=lin(12, 12))
    return m, (R(5, 12),), 2 * 5 * 12 * 12


@case
def forward_called_directly():
    m = Net(lambda m, x: m.b.forward(m.a(x)), a=conv(3, 4, 1), b=conv(4, 6, 3))
    return m, (R(1, 3, 8, 9),), 4 * 8 * 9 * 3 + 6 * 6 * 7 * 4 * 3 * 3


@case
def scripted_submodule():
    m = Net(lambda m, x: m.b(m.a(x)), a=conv(3, 4, 1), b=torch.jit.script(conv(4, 6, 3)))
    return m, (R(1, 3, 8, 9),), 4 * 8 * 9 * 3 + 6 * 6 * 7 * 4 * 3 * 3


@case
def compiled_eager():
    m = Net(lambda m, x: m.b(m.a(x)), a=conv(3, 4, 1), b=conv(4, 6, 3))
    macs = 4 * 8 * 9 * 3 + 6 * 6 * 7 * 4 * 3 * 3
    return torch.compile(m, backend="eager"), (R(1, 3, 8, 9),), macs


def checkpointed(reentrant):
    def forward(m, x):
        return checkpoint(m.b, m.a(x), use_reentrant=reentrant)

    return Net(forward, a=lin(12, 12), b=lin(12, 12))


@case
def checkpoint_non_reentrant():  # forward only, so nothing is recomputed
    return checkpointed(False), (R(5, 12),), 2 * 5 * 12 * 12


class MatmulFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return torch.matmul(x, w)

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad @ w.T, x.T @ grad


@case
def autograd_function():
    m = Net(lambda m, x: MatmulFunction.apply(x, m.w), w=nn.Parameter(R(12, 7)))
    return m, (R(5, 12),), 5 * 12 * 7


class LowRankUpdate(nn.Module):
    def __init__(self, o, i, rank):
        super().__init__()
        self.up, self.down = nn.Parameter(R(o, rank)), nn.Parameter(R(rank, i))

    def forward(self, w):
        return w + torch.matmul(self.up, self.down)


@case
def parametrize_lora():  # the weight is rebuilt, with a matmul, once per forward
    fc = parametrize.register_parametrization(lin(12, 7), "weight", LowRankUpdate(7, 12, 2))
    return one(fc), (R(5, 12),), 5 * 12 * 7 + 7 * 12 * 2


@case
def inference_mode_inside():
    def forward(m, x):
        with torch.inference_mode():
            return m.fc(m.conv(x).flatten(1))

    m = Net(forward, conv=conv(3, 4, 3), fc=lin(4 * 4 * 5, 9))
    return m, (R(2, 3, 6, 7),), 2 * 4 * 4 * 5 * 3 * 3 * 3 + 2 * 80 * 9


@case
def quantized_dynamic_linear():
    m = torch.ao.quantization.quantize_dynamic(one(lin(32, 16)), {nn.Linear}, dtype=torch.qint8)
    return m, (R(5, 32),), 5 * 32 * 16


@case
def nested_data_parallel():  # with no GPU, DataParallel calls its module directly
    m = Net(lambda m, x: m.b(m.a(x)), a=lin(12, 9), b=nn.DataParallel(lin(9, 7)))
    return nn.DataParallel(m), (R(4, 12),), 4 * 12 * 9 + 4 * 9 * 7


@case
def empty_batch():  # a backbone, then a box head that gets 0 boxes
    def forward(m, image, rois):
        return m.backbone(image), m.fc(m.head(rois).flatten(1))

    m = Net(forward, backbone=conv(3, 4, 3), head=conv(4, 4, 3), fc=lin(4 * 5 * 5, 6))
    macs = 4 * 6 * 7 * 3 * 3 * 3 + 0 * (4 * 5 * 5 * 4 * 3 * 3 + 100 * 6)
    return m, (R(1, 3, 8, 9), R(0, 4, 7, 7)), macs


@case
def above_int32():  # odd and above 2**31: neither int32 nor float32 can hold it
    return one(conv(63, 65, 3, padding=1)), (R(1, 63, 241, 245),), 65 * 241 * 245 * 63 * 3 * 3


# ---------------------------------------------------------------- input and output types
@case
def io_list_of_dicts():
    def forward(m, batch):
        return [{"name": d["file_name"], "features": m.conv(d["image"][None])} for d in batch]

    batch = [
        {"image": R(3, 8, 9), "file_name": "a.jpg", "height": 8, "instances": None},
        {"image": R(3, 6, 7), "file_name": "b.jpg", "height": 6, "instances": None},
    ]
    return Net(forward, conv=conv(3, 4, 3)), (batch,), 4 * (6 * 7 + 4 * 5) * 3 * 3 * 3


@dataclass
class Sample:
    data: torch.Tensor
    tag: str


@case
def io_dataclass():
    m = Net(lambda m, s: Sample(m.fc(s.data), s.tag), fc=lin(12, 7))
    return m, (Sample(R(5, 12), "val"),), 5 * 12 * 7


@case
def io_dataclass_output_only():
    return Net(lambda m, x: Sample(m.fc(x), "val"), fc=lin(12, 7)), (R(5, 12),), 5 * 12 * 7


@case
def io_numpy_input():
    m = Net(lambda m, a: m.fc(torch.from_numpy(a)), fc=lin(12, 7))
    return m, (R(5, 12).numpy(),), 5 * 12 * 7


# ---------------------------------------------------------------- data-dependent
@case
def data_boolean_mask():  # 3 of the 6 scores pass
    m = Net(lambda m, x, scores: m.fc(x[scores > 0.5]), fc=lin(12, 7))
    return m, (R(6, 12), torch.tensor([0.9, 0.1, 0.7, 0.2, 0.3, 0.8])), 3 * 12 * 7


@case
def data_item_branch():  # the input is all ones, so `big` runs
    def forward(m, x):
        return m.big(x) if x.sum().item() > 0 else m.small(x)

    return Net(forward, big=lin(12, 20), small=lin(12, 3)), (torch.ones(5, 12),), 5 * 12 * 20


@case
def data_numpy_round_trip():  # `a` runs, though its result reaches `b` only through numpy
    def forward(m, x):
        return m.b(torch.from_numpy(m.a(x).detach().numpy()[:3].copy()))

    return Net(forward, a=lin(12, 9), b=lin(9, 7)), (R(5, 12),), 5 * 12 * 9 + 3 * 9 * 7


@case
def data_output_discarded():  # an auxiliary head runs and its result is dropped
    def forward(m, x):
        m.aux(x)
        return m.main(x)

    return Net(forward, main=lin(12, 7), aux=lin(12, 4)), (R(5, 12),), 5 * 12 * 7 + 5 * 12 * 4

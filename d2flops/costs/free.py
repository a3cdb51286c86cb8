"""Operators that cost nothing by convention.

This is a list of what is allowed: an operator on neither this list nor the table of formulas is
reported as uncounted. Views, element-wise operators and reductions are known by torch's own tags.
"""

import re

_FAMILIES = {
    "creation": r"""
        (new_)?(empty|full|ones|zeros).* arange range linspace logspace eye scalar_tensor
        .*_window tri[lu]_indices fft_r?fftfreq lift.* from_file efficientzerotensor fill zero
        make_per_.* make_dep_token spdiags""",
    "random": r"""
        rand.* normal.* uniform bernoulli binomial cauchy exponential geometric log_normal
        multinomial poisson sample_dirichlet standard_gamma.* dirichlet_grad
        (native_|fused_|cudnn_init_|fill_mem_eff_)?dropout(_state|_mask)?""",
    "movement": r"""
        (to_)?copy.* .*_copy clone lazy_clone cat chunk_cat stack block_diag diag.* flip roll rot90
        repeat repeat_interleave resize.* set pin_memory .*pad(_nd|\dd)? tri[lu] im2col col2im
        unfold pixel_(un)?shuffle .*channel_shuffle unsafe_.* pack_padded_sequence .*padded_.*
        nested_.* to_(dense|mkldnn|sparse.*) coalesced? convert_indices.* mkldnn_reshape
        mkldnn_transpose sparse_(c[os].*|mask.*|resize.*|sum) conj_physical complex polar""",
    "indexing": r"""
        index(_add|_fill|_put.*|_reduce|_select)? gather .*scatter(_add|_reduce)? take put select
        slice masked_(fill|scale|select) embedding.* nonzero.* unique.* sort topk kthvalue
        searchsorted bucketize isin bincount hist.*""",
    "arithmetic": r"""
        add sub mul div remainder relu where isinf isnan bitwise_.*
        abs add_relu copysign floor_divide gcd lcm heaviside rsub xlogy eq ne [gl][et]
        i?([lr]shift|and|or|xor) (c|g|leaky_r|pr|rr)?elu(_kernel|_with_noise.*)? glu.* mish
        hard(shrink|sigmoid|swish|tanh) log_sigmoid soft(plus|shrink) threshold special_.*
        foreach_(?!mm).* linalg_cross affine_grid_generator cudnn_affine_grid_generator
        thnn_fused_(gru|lstm)_cell transform_bias_rescale_qkv""",
    "reduction": r"""
        .*softmax(_backward_data)? .*cum(sum|prod|max|min).* aminmax (nan)?(median|sum|mean) mode
        dist trace renorm (native_|linalg_vector_)?norm prod (std|var)(_mean)? (a|arg)?(min|max) all
        any count_nonzero logsumexp segment_reduce allclose equal hash_tensor
        weight_norm_interface""",
    "layers": r"""
        .*pool\dd.* upsample_.* .*(batch|layer|group|rms)_norm.* grid_sampler_.*
        cudnn_grid_sampler .*_loss(2d)? binary_cross_entropy.*""",
    "quantization": r"""
        (de|fake_)?quantize(_per_.*|_learnable.*)? q_.* qscheme int_repr fused_moving_avg_obs.*
        convert_weight_.* dyn_quant_pack.* mkldnn_reorder.* cudnn_rnn_flatten_weight""",
    "bookkeeping": r"""
        .*assert.* is_.* has_.* use_.* sym_.* (dense|sparse)_dim dim[IV]? nnz local_scalar_dense
        size stride numel record_stream print validate_.* linalg_check_errors fused_sdp_choice""",
}
_ATEN = "|".join(" ".join(_FAMILIES.values()).split())

_FREE = re.compile(
    rf"""aten::_*({_ATEN})(_forward|_backward(_impl)?)?_*
    | (prim|profiler|_?c10d\w*|streams|image)::.*
    | quantized::(add.*|mul.*|cat.*|\w*norm.*|embedding.*|\w*(pre|un)pack(_\w+)?|make_.*|max_pool.*
        |\w?elu|clamp|dropout|hardswish|leaky_relu|prelu|relu6|sigmoid|softmax|threshold)
    | \w+::_?((batched_)?nms(_rotated)?|box_iou_rotated|(ps_)?roi_(align|pool)\w*)
    | autograd::_?(ROIAlign(Rotated)?|(Soft)?NMSop|(Sigmoid|Softmax)FocalLossFunction
        |((Ri)?RoIAlign(Rotated)?|(Deform|Pr)?RoIPool|(Border|Bezier)Align)Function)
    """,
    re.VERBOSE,
)

# A trace holds composite operators whole. These may hide real work; the others are made of the
# families above.
_COSTLY_COMPOSITE = re.compile(
    r"(?!.*(norm|diagonal|cross|shift|freq|_indices|upsample))"
    r".*(mm$|mm_|matmul|linear|conv\d|conv_|convolution|attention|rnn|lstm|gru|linalg|fft|stft|matrix_"
    r"|einsum|dot$|inner|addr|mv$|cdist|inverse|det$|svd|qr$|lu_|solve|cholesky|::cov$|corrcoef|pdist|ormqr|orgqr)"
)


def is_free(name: str) -> bool:
    return _FREE.fullmatch(name) is not None


def is_free_composite(name: str) -> bool:
    """Whether an operator that torch makes of others is made only of free ones."""
    return name.startswith("aten::") and not _COSTLY_COMPOSITE.match(name)

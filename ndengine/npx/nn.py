"""The layers of neural networks, as functions. Arguments that only tune cuDNN have no effect."""

from __future__ import annotations

from typing import Any

from ndengine.errors import ArgumentError
from ndengine.imperative import invoke
from ndengine.numpy.multiarray import ndarray
from ndengine.ops.nn import attention, ctc, normalization, rectifiers, recurrent, resampling
from ndengine.ops.nn import convolution as convolutions
from ndengine.ops.nn import embedding as embeddings
from ndengine.ops.nn import pooling as pools
from ndengine.ops.nn.layout import Sizes

__all__ = [
    "adaptive_avg_pooling", "batch_norm", "convolution", "ctc_loss", "deconvolution", "embedding",
    "group_norm", "instance_norm", "l2_normalization", "layer_norm", "leaky_relu", "lrn", "pooling",
    "rnn", "scaled_dot_product_attention", "upsampling",
]  # fmt: skip


def convolution(
    data: Any,
    weight: Any,
    bias: Any = None,
    kernel: Sizes = None,
    stride: Sizes = None,
    dilate: Sizes = None,
    pad: Sizes = None,
    num_filter: int | None = None,
    num_group: int = 1,
    workspace: int = 1024,
    no_bias: bool = False,
    cudnn_tune: str | None = None,
    cudnn_off: bool = False,
    layout: str | None = None,
) -> ndarray:
    """Slide filters over `(batch, channels, *spatial)`, with 1 to 3 spatial axes.

    The weight is `(filters, channels / groups, *kernel)`. With a layout such as "NHWC", it and the
    data have their channels last. `kernel` and `num_filter` default to the weight's.
    """
    inputs = (data, weight) if bias is None or no_bias else (data, weight, bias)
    attrs = kernel, stride, dilate, pad, num_filter, num_group, layout
    return invoke(convolutions.convolution, inputs, attrs, ndarray)


def deconvolution(
    data: Any,
    weight: Any,
    bias: Any = None,
    kernel: Sizes = None,
    stride: Sizes = None,
    dilate: Sizes = None,
    pad: Sizes = None,
    adj: Sizes = None,
    target_shape: Sizes = None,
    num_filter: int | None = None,
    num_group: int = 1,
    workspace: int = 1024,
    no_bias: bool = False,
    cudnn_tune: str | None = None,
    cudnn_off: bool = False,
    layout: str | None = None,
) -> ndarray:
    """The transpose of `convolution`. The weight is `(channels, filters / groups, *kernel)`.

    An axis of size n becomes `(n - 1) * stride + (kernel - 1) * dilate + 1 - 2 * pad + adj`, or
    what `target_shape` says.
    """
    inputs = (data, weight) if bias is None or no_bias else (data, weight, bias)
    attrs = kernel, stride, dilate, pad, adj, target_shape, num_filter, num_group, layout
    return invoke(convolutions.deconvolution, inputs, attrs, ndarray)


def pooling(
    data: Any,
    kernel: Sizes = None,
    stride: Sizes = None,
    pad: Sizes = None,
    pool_type: str = "max",
    pooling_convention: str = "valid",
    global_pool: bool = False,
    cudnn_off: bool = False,
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: str | None = None,
) -> ndarray:
    """The "max", "avg", "sum" or "lp" norm of each window. The stride defaults to 1.

    `pooling_convention="full"` rounds the number of windows up instead of down.
    """
    attrs = (
        kernel, stride, pad, pool_type, pooling_convention, global_pool, p_value, count_include_pad,
        layout,
    )  # fmt: skip
    return invoke(pools.pooling, (data,), attrs, ndarray)


def adaptive_avg_pooling(data: Any, output_size: Sizes = 1, layout: str | None = None) -> ndarray:
    """Average pooling, with windows chosen to give spatial axes of `output_size`."""
    return invoke(pools.adaptive_avg_pooling, (data,), (output_size, layout), ndarray)


def batch_norm(
    x: Any,
    gamma: Any,
    beta: Any,
    running_mean: Any,
    running_var: Any,
    eps: float = 1e-3,
    momentum: float = 0.9,
    fix_gamma: bool = True,
    use_global_stats: bool = False,
    output_mean_var: bool = False,
    axis: int = 1,
    cudnn_off: bool = False,
) -> Any:
    """Standardise each channel, scale it by gamma and add beta. `fix_gamma` takes gamma as 1.

    In training it uses the batch's statistics and updates the running ones in place.
    """
    attrs = eps, momentum, fix_gamma, use_global_stats, output_mean_var, axis, None
    inputs = x, gamma, beta, running_mean, running_var
    return invoke(normalization.batch_norm, inputs, attrs, ndarray)


def layer_norm(
    data: Any,
    gamma: Any,
    beta: Any,
    axis: int | None = None,
    eps: float | None = None,
    output_mean_var: bool | None = None,
) -> Any:
    """Standardise along an axis, by default the last; scale by gamma and add beta."""
    attrs = -1 if axis is None else axis, 1e-5 if eps is None else eps, bool(output_mean_var)
    return invoke(normalization.layer_norm, (data, gamma, beta), attrs, ndarray)


def group_norm(
    data: Any,
    gamma: Any,
    beta: Any,
    num_groups: int = 1,
    eps: float = 1e-3,
    output_mean_var: bool = False,
) -> Any:
    """Standardise each group of channels in each sample; scale by gamma and add beta."""
    attrs = num_groups, eps, output_mean_var
    return invoke(normalization.group_norm, (data, gamma, beta), attrs, ndarray)


def instance_norm(data: Any, gamma: Any, beta: Any, eps: float = 1e-3) -> ndarray:
    """Standardise each channel of each sample; scale by gamma and add beta."""
    return invoke(normalization.instance_norm, (data, gamma, beta), (eps,), ndarray)


def l2_normalization(data: Any, eps: float = 1e-10, mode: str = "instance") -> ndarray:
    """Divide by the Euclidean norm of each "instance", or of its "channel" or "spatial" axes."""
    return invoke(normalization.l2_normalization, (data,), (eps, mode), ndarray)


def lrn(
    data: Any, nsize: int, alpha: float = 1e-4, beta: float = 0.75, knorm: float = 2
) -> ndarray:
    """`x / (knorm + alpha * mean(x * x)) ** beta`, averaging nsize neighbouring channels."""
    return invoke(normalization.lrn, (data,), (nsize, alpha, beta, knorm), ndarray)


def leaky_relu(
    data: Any,
    gamma: Any = None,
    act_type: str = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
) -> ndarray:
    """One of leaky or elu (slope), prelu (gamma), rrelu (bounds), selu, gelu and gelu_tanh."""
    if (act_type == "prelu") != (gamma is not None):
        raise ArgumentError(f"leaky_relu: gamma goes with prelu, and only so; got {act_type!r}.")
    if act_type == "prelu":
        return invoke(rectifiers.prelu, (data, gamma), (), ndarray)
    if act_type == "rrelu":
        return invoke(rectifiers.rrelu, (data,), (lower_bound, upper_bound, None), ndarray)
    return invoke(rectifiers.leaky_relu, (data,), (act_type, slope), ndarray)


def embedding(
    data: Any,
    weight: Any,
    input_dim: int | None = None,
    output_dim: int | None = None,
    dtype: Any = None,
    sparse_grad: bool = False,
) -> ndarray:
    """The row of weight for each index in data. The result has the weight's dtype."""
    attrs = input_dim, output_dim, sparse_grad
    return invoke(embeddings.embedding, (data, weight), attrs, ndarray)


def upsampling(*data: Any, scale: int, multi_input_mode: str = "concat") -> ndarray:
    """Repeat each pixel `scale` times each way. Several images are then joined or summed."""
    return invoke(resampling.upsampling, data, (scale, multi_input_mode), ndarray)


def rnn(
    data: Any,
    parameters: Any,
    state: Any,
    state_cell: Any = None,
    sequence_length: Any = None,
    mode: str | None = None,
    state_size: int | None = None,
    num_layers: int = 1,
    bidirectional: bool = False,
    state_outputs: bool = False,
    p: float = 0.0,
    use_sequence_length: bool = False,
    projection_size: int | None = None,
    lstm_state_clip_min: float | None = None,
    lstm_state_clip_max: float | None = None,
    lstm_state_clip_nan: bool | None = None,
) -> Any:
    """Stacked "rnn_relu", "rnn_tanh", "gru" or "lstm" layers over `(time, batch, features)`.

    `parameters` is one vector: all weights, then all biases. A state is `(layers * directions,
    batch, size)`. With `state_outputs`, the result is a list that ends with the final states.
    """
    inputs = [x for x in (data, parameters, state, state_cell, sequence_length) if x is not None]
    if len(inputs) != 3 + (mode == "lstm") + bool(use_sequence_length):
        raise ArgumentError(
            "rnn: state_cell goes with mode='lstm', and sequence_length with use_sequence_length;"
            f" got {len(inputs)} arrays for {mode=} and {use_sequence_length=}."
        )
    attrs = (
        mode, state_size, num_layers, bidirectional, p, state_outputs, projection_size,
        lstm_state_clip_min, lstm_state_clip_max, bool(lstm_state_clip_nan), None,
    )  # fmt: skip
    return invoke(recurrent.rnn, inputs, attrs, ndarray)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    causal: bool = False,
    scale: float | None = None,
) -> ndarray:
    """`softmax(query @ key.mT * scale) @ value`, in memory linear in the sequence's length.

    Operands are `(..., length, features)`, and the scale defaults to `1 / sqrt(features)`. A mask
    of bools, or of ones and zeros, says which keys each query may see. A mask of other floats, or
    of zeros alone, is added to the scores.
    """
    inputs = (query, key, value) if mask is None else (query, key, value, mask)
    return invoke(attention.attention, inputs, (scale, causal), ndarray)


def ctc_loss(
    data: Any,
    label: Any,
    data_lengths: Any = None,
    label_lengths: Any = None,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: str = "first",
) -> ndarray:
    """The connectionist temporal classification loss of each sequence.

    data is `(time, batch, alphabet)`, before softmax. The blank is the "first" letter and labels
    are padded with 0, or it is the "last" and they are padded with -1.
    """
    inputs = [x for x in (data, label, data_lengths, label_lengths) if x is not None]
    return invoke(ctc.ctc_loss, inputs, (use_data_lengths, use_label_lengths, blank_label), ndarray)

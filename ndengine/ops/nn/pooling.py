"""Pooling. The primitives are channel-last, and come in pairs that are each other's gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ndengine.codegen.cpu import pooling as channelwise
from ndengine.codegen.cpu.pooling import Kind
from ndengine.codegen.cpu.windows import Window
from ndengine.codegen.cuda import windows as on_cuda
from ndengine.errors import ArgumentError, ShapeError
from ndengine.ir.graph import check_count
from ndengine.ir.op import Node, Op
from ndengine.ops.array.creation import positions
from ndengine.ops.array.shape import along, concatenate
from ndengine.ops.elementwise import absolute, maximum, minimum, where
from ndengine.ops.families import composite
from ndengine.ops.nn.layout import (
    Sizes,
    channels_first,
    channels_last,
    float_dtypes,
    is_channel_last,
    is_tiled,
    per_axis,
    require_shapes,
    resized,
)
from ndengine.ops.reduce.reduction import fold_sum, mean
from ndengine.ops.samples import Sample, floats, integers
from ndengine.storage.dtypes import FLOAT64, INT32, UINT8
from ndengine.storage.spec import Shape, Spec

#: Equal bins of up to this many pixels are pooled as windows, which takes a plan for each size.
_SMALL_BIN = 16


def _under_each_position(xp: Any, window: Window) -> Iterator[tuple[Any, Any, Any]]:
    """Index a position's pixels and the position, keeping all axes; and number those taps."""
    flipped, numbers = window.transposed, xp.arange(window.count).reshape(1, *window.kernel, 1)
    for position in flipped.taps():
        covered, taps = flipped.overlap(position)
        if numbers[taps].size:
            yield covered, (slice(None), *(slice(p, p + 1) for p in position)), numbers[taps]


def _sum(xp: Any, x: Any, chosen: Any = None, *, window: Window, out: Any) -> None:
    out[...] = 0
    if window.is_large:
        for covered, at, numbers in _under_each_position(xp, window):
            taps = x[covered] if chosen is None else xp.where(chosen[at] == numbers, x[covered], 0)
            out[at] = taps.sum(tuple(range(1, x.ndim - 1)), keepdims=True)
        return
    for number, tap in enumerate(window.taps()):
        covered, at = window.overlap(tap)
        out[at] += x[covered] if chosen is None else xp.where(chosen[at] == number, x[covered], 0)


def _spread(xp: Any, y: Any, chosen: Any = None, *, window: Window, out: Any) -> None:
    out[...] = 0
    if window.is_large:
        for covered, at, numbers in _under_each_position(xp, window):
            out[covered] += y[at] if chosen is None else xp.where(chosen[at] == numbers, y[at], 0)
        return
    for number, tap in enumerate(window.taps()):
        covered, at = window.overlap(tap)
        out[covered] += y[at] if chosen is None else xp.where(chosen[at] == number, y[at], 0)


def _max(xp: Any, x: Any, *, window: Window, out: Any) -> None:
    best, chosen = out
    best[...], chosen[...] = -xp.inf, 0
    if window.is_large:
        for covered, at, numbers in _under_each_position(xp, window):
            taps = x[covered].reshape(len(x), numbers.size, x.shape[-1])
            first, shape = taps.argmax(1, keepdims=True), best[at].shape
            best[at] = xp.take_along_axis(taps, first, 1).reshape(shape)
            chosen[at] = numbers.ravel()[first].reshape(shape)
        return
    for number, tap in reversed(list(enumerate(window.taps()))):
        covered, at = window.overlap(tap)
        wins = (x[covered] >= best[at]) | xp.isnan(x[covered])
        best[at], chosen[at] = (
            xp.where(wins, x[covered], best[at]),
            xp.where(wins, number, chosen[at]),
        )


def _pooled_spec(x: Spec, chosen: Spec | None, window: Window) -> Spec:
    y = resized(x, window.target)
    return require_shapes(y, (x, resized(x, window.source).shape), (chosen, y.shape))


def _spread_spec(y: Spec, chosen: Spec | None, window: Window) -> Spec:
    shape = resized(y, window.target).shape
    return require_shapes(resized(y, window.source), (y, shape), (chosen, shape))


def _max_specs(x: Spec, window: Window) -> list[Spec]:
    best = _pooled_spec(x, None, window)
    return [best, Spec(best.shape, UINT8 if window.count <= 256 else INT32)]


_PAIRS = Window((6,), (3,), (2,), (2,), (1,), (0,))

window_sum: Op = Op(
    "window_sum",
    doc="The sum of the taps of each window; with `chosen`, only the tap that has that number.",
    kernel=_sum,
    infer=_pooled_spec,
    grad={"x": lambda g, chosen, window: window_spread(g, chosen, window), "chosen": None},
    native=lambda x, chosen, out, epilogue, window: channelwise.gather(
        Kind.CHOSEN if chosen else Kind.SUM, x, chosen, out, epilogue, window
    ),
    native_if=is_tiled,
    cuda=lambda x, chosen, out, window: on_cuda.pool(x, chosen, out, window, backward=False),
    cuda_if=is_tiled,
    takes_epilogue=True,
    samples=[
        Sample(floats(2, 6, 3), window=_PAIRS, expect=lambda x: x[:, ::2] + x[:, 1::2]),
        Sample(
            floats(2, 6, 3),
            integers(0, 2, 2, 3, 3, dtype="uint8"),
            window=_PAIRS,
            expect=lambda x, chosen: np.where(chosen, x[:, 1::2], x[:, ::2]),
        ),
    ],
)

window_spread: Op = Op(
    "window_spread",
    doc="The transpose of `window_sum`: add each element to the taps of its window.",
    kernel=_spread,
    infer=_spread_spec,
    grad={"y": lambda g, chosen, window: window_sum(g, chosen, window), "chosen": None},
    native=lambda y, chosen, out, epilogue, window: channelwise.spread(
        Kind.CHOSEN if chosen else Kind.SUM, y, chosen, out, epilogue, window
    ),
    native_if=lambda y: is_tiled(y),
    cuda=lambda y, chosen, out, window: on_cuda.pool(y, chosen, out, window, backward=True),
    cuda_if=lambda y: is_tiled(y),
    takes_epilogue=True,
    samples=[
        Sample(floats(2, 3, 3), window=_PAIRS, expect=lambda y: y.repeat(2, 1)),
        Sample(floats(2, 4, 3), window=_PAIRS, raises=ValueError),
    ],
)

window_max = Op(
    "window_max",
    doc="The largest tap of each window, and the number of the first tap that has that value.",
    kernel=_max,
    infer=_max_specs,
    grad={"x": lambda g, out, window: window_spread(g[0], out[1], window)},
    native=lambda x, out, used, window: channelwise.gather(
        Kind.MAX, x, out[1] if used[1] else None, out[0], None, window
    ),
    native_if=is_tiled,
    cuda=on_cuda.maximum,
    cuda_if=is_tiled,
    exact=True,
    samples=[
        Sample(
            floats(2, 6, 3),
            window=_PAIRS,
            expect=lambda x: (np.maximum(x[:, ::2], x[:, 1::2]), x[:, 1::2] > x[:, ::2]),
        )
    ],
)


def _window(source: Shape, kernel: Sizes, stride: Sizes, pad: Sizes, convention: str) -> Window:
    count = len(source)
    if not kernel:
        raise ArgumentError("it needs a kernel, unless global_pool is set.")
    if convention not in ("valid", "full", "same"):
        raise ArgumentError(f"pooling_convention is 'valid', 'full' or 'same', not {convention!r}.")
    sizes, strides = per_axis("kernel", kernel, count, 1), per_axis("stride", stride, count, 1)
    pads, target = per_axis("pad", pad, count, 0), []
    for n, k, s, p in zip(source, sizes, strides, pads, strict=True):
        slack = {"valid": 0, "full": s - 1, "same": k - 1}[convention]
        target.append((n + 2 * p + slack - k) // s + 1)
    if any(n < 1 for n in target):
        raise ShapeError(f"a kernel of {sizes} leaves no output for an image of size {source}.")
    return Window(source, tuple(target), sizes, strides, (1,) * count, pads)


def _whole(source: Shape) -> Window:
    """One window over an image, whose size may vary."""
    if 0 in source:
        raise ArgumentError(f"an image of size {source} has nothing to pool.")
    ones = (1,) * len(source)
    return Window(source, ones, source, source, ones, (0,) * len(source))


def _divisor(window: Window, count_include_pad: bool) -> Any:
    """How many elements each window averages. What overhangs the padding never counts."""
    result: Any = 1
    axes = zip(window.source, window.target, window.kernel, window.stride, window.pad, strict=True)
    for axis, (size, count, kernel, stride, pad) in enumerate(axes):
        low, high = (-pad, size + pad) if count_include_pad else (0, size)
        if low == -pad and (count - 1) * stride - pad + kernel <= high:
            result = result * kernel
        else:
            start = positions(count) * stride - pad
            inside = maximum(minimum(start + kernel, high) - maximum(start, low), 1)
            result = result * inside.reshape((count, *[1] * (len(window.source) - axis)))
    return result


def _root(total: Node, p: int) -> Node:
    """The p-th root, with a gradient of zero at zero."""
    return where(total == 0, 0, where(total == 0, 1, total) ** (1 / p))


@composite(
    hot=True,
    samples=[
        Sample(
            floats(2, 3, 4, 6),
            kernel=2,
            stride=2,
            expect=lambda x: x.reshape(2, 3, 2, 2, 3, 2).max((3, 5)),
        ),
        Sample(
            floats(2, 3, 3),
            kernel=2,
            stride=2,
            pool_type="avg",
            pooling_convention="full",
            expect=lambda x: np.stack([x[..., :2].mean(-1), x[..., 2]], -1),
        ),
        Sample(
            floats(2, 5, 3),
            pool_type="lp",
            p_value=2,
            global_pool=True,
            layout="NWC",
            expect=lambda x: np.linalg.norm(x, axis=1, keepdims=True),
        ),
        Sample(floats(2, 3, 4), kernel=5, raises=ValueError),
    ],
)
def pooling(
    x: Node,
    *,
    kernel: Sizes = None,
    stride: Sizes = None,
    pad: Sizes = None,
    pool_type: str = "max",
    pooling_convention: str = "valid",
    global_pool: bool = False,
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: str | None = None,
) -> Node:
    """The "max", "avg", "sum" or "lp" norm of each window, in each channel.

    The "valid" convention rounds the number of windows down and "full" rounds it up. With "same",
    a window starts at every stride. The gradient of a maximum goes to its first occurrence.
    """
    last, (dtype, wide) = is_channel_last(x, layout), float_dtypes(x)
    if pool_type not in ("max", "avg", "sum", "lp"):
        raise ArgumentError(f"pool_type is 'max', 'avg', 'sum' or 'lp', not {pool_type!r}.")
    if pool_type == "lp" and (p_value is None or p_value < 1):
        raise ArgumentError(f"lp pooling needs a p_value of at least 1, not {p_value}.")
    axes = tuple(range(1, x.ndim - 1) if last else range(2, x.ndim))
    source = tuple(x.shape[k] for k in axes)
    window = (
        _whole(source) if global_pool else _window(source, kernel, stride, pad, pooling_convention)
    )
    folds = global_pool and pool_type != "max"  # a plain sum is quick in either layout
    if pool_type == "lp" and dtype != wide:  # the powers need more range than float32 has
        wide = FLOAT64
    y = (x if last or folds else channels_last(x)).astype(wide)
    if pool_type == "max":
        y = window_max(y, window)[0]
    else:
        y = absolute(y) ** p_value if pool_type == "lp" else y
        y = fold_sum(y, axes) if folds else window_sum(y, None, window)
    if pool_type == "avg":
        y = y / _divisor(window, count_include_pad is None or count_include_pad)
    elif pool_type == "lp" and p_value:
        y = _root(y, p_value)
    return y.astype(dtype) if last or folds else channels_first(y.astype(dtype))


@composite(
    samples=[
        Sample(
            floats(2, 3, 4, 3),
            output_size=2,
            expect=lambda x: np.stack(
                [x[..., k : k + 2].reshape(2, 3, 2, 4).mean(-1) for k in (0, 1)], -1
            ),
        )
    ]
)
def adaptive_avg_pooling(x: Node, *, output_size: Sizes = 1, layout: str | None = None) -> Node:
    """Average over bins that divide each spatial axis as evenly as they can, and may overlap."""
    first, (dtype, wide) = 2 - is_channel_last(x, layout), float_dtypes(x)
    counts = per_axis("output_size", output_size, x.ndim - 2, 1)
    source = x.shape[first : first + len(counts)]
    if math.prod(counts) == 1:
        return pooling.body(x, pool_type="avg", global_pool=True, layout=layout)
    if not sum(n % count for n, count in zip(source, counts, strict=True)):
        kernel = tuple(n // count for n, count in zip(source, counts, strict=True))
        if math.prod(kernel) <= _SMALL_BIN:
            return pooling.body(x, kernel=kernel, stride=kernel, pool_type="avg", layout=layout)
        y = (x if first == 1 else channels_last(x)).astype(wide)
        split = (size for pair in zip(counts, kernel, strict=True) for size in pair)
        y = y.reshape((y.shape[0], *split, y.shape[-1]))
        y = mean(y, tuple(range(2, y.ndim, 2))).astype(dtype)
        return y if first == 1 else channels_first(y)
    x = x.astype(wide)
    for axis, (n, count) in enumerate(zip(source, counts, strict=True), first):
        check_count("output_size", count)
        bins = (along(x, axis, k * n // count, -(-(k + 1) * n // count)) for k in range(count))
        x = concatenate(*(mean(part, axis, True) for part in bins), axis=axis)
    return x.astype(dtype)

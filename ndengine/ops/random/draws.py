"""Random ops.

Uniform bits are a hash of the call's key and each element's position, so they are elementwise: they
fuse, run in parallel, and come out the same from the reference kernel and from generated code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.errors import ArgumentError, DTypeError
from ndengine.ir.op import Node, Op, constant, literal
from ndengine.ops.array.creation import positions
from ndengine.ops.array.indexing import check_fits
from ndengine.ops.elementwise import absolute, maximum, stop_gradient, where
from ndengine.ops.families import Elementwise, broadcast_shapes, composite, normal_axes
from ndengine.ops.math.transcendental import cos, log, sqrt
from ndengine.ops.samples import Sample, floats, integers
from ndengine.ops.samples import uniform as between
from ndengine.storage import dtypes
from ndengine.storage.device import Device
from ndengine.storage.dtypes import FLOAT32, FLOAT64, INT64, UINT64, DType
from ndengine.storage.random import GOLDEN, MIX_ROUNDS
from ndengine.storage.spec import Shape, Spec


def _splitmix(_: Any, key: Any, position: Any, *, bits: int) -> Any:
    """The same text serves as the NumPy kernel and as the scalar expression."""
    state = key + (position + 1) * GOLDEN
    for shift, factor in MIX_ROUNDS:
        state = (state ^ state >> shift) * factor
    return state >> 64 - bits


random_bits = Elementwise(
    "random_bits",
    doc="The leading bits at a position in the SplitMix64 sequence that a key starts.",
    dtypes=lambda specs: ([UINT64, UINT64], UINT64),
    kernel=_splitmix,
    scalar=_splitmix,
    exact=True,
    samples=[
        Sample(
            integers(0, 1, dtype="uint64"),
            integers(0, 1, dtype="uint64"),
            bits=64,
            expect=lambda *_: UINT64.type(0xE220A8397B1DCDAF),
        )
    ],
)


def _whole_numbers(seed: Node, shape: Shape, bits: int) -> Node:
    counters = positions(math.prod(shape)).reshape(shape)
    return random_bits(seed, counters, bits).astype(dtypes.INT32 if bits < 32 else INT64)


def _drawn_spec(shape: Shape | None, dtype: DType | None, *parameters: Spec | Node) -> Spec:
    """The result of a distribution over floats. With no shape, the parameters give it."""
    from_parameters = broadcast_shapes(*(x.shape for x in parameters))
    check_fits(from_parameters, from_parameters if shape is None else shape)
    if not dtypes.is_float(dtypes.as_dtype(dtype)):
        raise DTypeError(f"it draws floats, not {dtype}.")
    return Spec(from_parameters if shape is None else shape, dtypes.as_dtype(dtype))


@composite(
    "random_uniform",
    samples=[Sample(floats(3), 5.0, shape=(2, 3), dtype=FLOAT64), Sample(0, 1, shape=(40,))],
)
def uniform(
    seed: Node,
    low: Node,
    high: Node,
    *,
    shape: Shape | None = None,
    dtype: DType | None = None,
    device: Device | None = None,
) -> Node:
    """Floats spread evenly from low up to high."""
    spec = _drawn_spec(shape, dtype, low, high)
    # With only the bits of a 16-bit float, one draw in some hundreds would be exactly `low`.
    wide = dtypes.widened(spec.dtype)
    bits = dtypes.finfo(wide).nmant + 1
    unit = _whole_numbers(seed, spec.shape, bits).astype(wide) * 2.0**-bits
    low, high = (x.astype(wide) if dtypes.is_half(x.dtype) else x for x in (low, high))
    drawn = low.astype(wide) + (high - low).astype(wide) * unit
    return drawn if wide == spec.dtype else _rounded_within(drawn, low, high, spec.dtype)


def _rounded_within(x: Node, low: Node, high: Node, dtype: DType) -> Node:
    """x in 16 bits. What would round to `high` or beyond, or below `low`, moves one float in."""
    info, rounded = dtypes.finfo(dtype), x.astype(dtype).astype(x.dtype)
    # Between a half and one and a half times the gap, on either side of any float.
    gap = maximum(absolute(rounded) * (0.6 * float(info.eps)), float(info.smallest_subnormal))
    inward = where(rounded >= high, -gap, where(rounded < low, gap, 0))
    return (rounded + stop_gradient(where(low < high, inward, 0))).astype(dtype)


def _check_scale(xp: Any, key: Any, scale: Any) -> Any:
    if np.count_nonzero(scale < 0):
        raise ArgumentError(f"the scale cannot be negative, got {np.min(scale)}.")
    return key


checked_key = Op(
    "key_for_scale",
    doc="The same key; it fails if a scale is negative, which generated code could not do.",
    kernel=_check_scale,
    infer=lambda key: Spec((), key.dtype),
    grad={"scale": None},
    hot=True,  # the noise that follows would take thirty calls of NumPy
    samples=[Sample(integers(1, 9, dtype="uint64"), 2.0, expect=lambda key, _: key)],
)


@composite(
    samples=[
        Sample(1.0, shape=(3, 4), dtype=FLOAT32),
        Sample(1.0, shape=(3,), dtype=dtypes.FLOAT16, raises=TypeError),
    ]
)
def standard_normal(seed: Node, scale: Node, *, shape: Shape, dtype: DType) -> Node:
    """The noise under `random_normal`, by Box and Muller's method. It only checks the scale."""
    if dtype not in (FLOAT32, FLOAT64):
        raise DTypeError(f"it draws float32 or float64, not {dtype}.")
    key = seed if scale.op is literal and scale.attrs[0].value >= 0 else checked_key(seed, scale)

    def unit(key: Node, bits: int) -> Node:
        return (_whole_numbers(key, shape, bits).astype(dtype) + 0.5) * 2.0**-bits

    # The radius has all the bits that convert quickly, since they decide how long the tails are.
    radius = sqrt(-2 * log(unit(key, 31 if dtype == FLOAT32 else 63)))
    angle = unit(random_bits(key, constant(1 << 63, UINT64), 64), dtypes.finfo(dtype).nmant)
    return radius * cos(math.pi * angle)


@composite("random_normal", samples=[Sample(floats(3), between(1, 2, 2, 1), dtype=FLOAT64)])
def normal(
    seed: Node,
    loc: Node,
    scale: Node,
    *,
    shape: Shape | None = None,
    dtype: DType | None = None,
    device: Device | None = None,
) -> Node:
    """Floats from the normal distribution with mean loc and standard deviation scale."""
    spec = _drawn_spec(shape, dtype, loc, scale)
    wide = dtypes.widened(spec.dtype)
    noise = standard_normal(seed, scale, spec.shape, wide)
    return (loc.astype(wide) + scale.astype(wide) * noise).astype(spec.dtype)


def _randint_spec(low: Spec, high: Spec, shape: Shape | None, dtype: DType) -> Spec:
    if dtypes.rank(dtype) > 1:
        raise DTypeError(f"it draws integers, not {dtype}.")
    return Spec(_drawn_spec(shape, None, low, high).shape, dtype)


randint = Op(
    "random_integers",
    doc="Whole numbers spread evenly from low up to, but not including, high.",
    kernel=lambda xp, seed, low, high, *, shape=None, dtype=INT64, device=None, ctx: (
        ctx.rng.integers(low, high, shape, dtype)
    ),
    infer=_randint_spec,
    samples=[Sample(2, 9, shape=(3, 4)), Sample(2, 9, dtype=FLOAT32, raises=TypeError)],
)

permutation = Op(
    "random_permutation",
    doc="The numbers from 0 up to a count, in random order.",
    kernel=lambda xp, seed, *, count, device=None, ctx: ctx.rng.permutation(count),
    infer=lambda count: Spec((count,), INT64),
    samples=[Sample(count=9)],
)


@composite(
    hot=True,
    samples=[
        Sample(floats(4, 9), p=0.3, train=True),
        Sample(floats(4, 9), axes=(1,), train=True),
        Sample(floats(4), train=False, expect=lambda x: x),
        Sample(floats(4), p=1.5, train=True, raises=ValueError),
    ],
)
def dropout(
    seed: Node, x: Node, *, p: float = 0.5, axes: Sequence[int] = (), train: bool | None = None
) -> Node:
    """In training, zero each element with probability p and scale up the rest to keep the mean.

    One choice is shared along `axes`. Each call keeps its own mask for its backward pass.
    """
    if not 0 <= p <= 1:
        raise ArgumentError(f"p must lie between 0 and 1, got {p}.")
    if not train or p == 0:
        return x
    shared = normal_axes(axes, x.ndim)
    shape = tuple(1 if k in shared else size for k, size in enumerate(x.shape))
    kept = _whole_numbers(seed, shape, 24).astype(FLOAT32) >= round(p * 2**24)
    return where(kept, x * (1 / (1 - p) if p < 1 else 0), 0)

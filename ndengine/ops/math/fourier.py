"""Discrete Fourier transforms. They involve complex numbers, so they have no gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.errors import ArgumentError, DTypeError, ShapeError
from ndengine.ir.op import Node, Op
from ndengine.ops.array.arrangement import roll
from ndengine.ops.array.creation import positions
from ndengine.ops.elementwise import where
from ndengine.ops.families import composite, normal_axes
from ndengine.ops.linalg.matrices import float_of
from ndengine.ops.samples import Sample, floats
from ndengine.storage import dims, dtypes
from ndengine.storage.device import Device
from ndengine.storage.dtypes import COMPLEX64, FLOAT64, DType
from ndengine.storage.spec import Shape, Spec
from ndengine.storage.views import integer

Sizes = Sequence[int | None] | None
Axes = Sequence[int] | None


def _transform(name: str, doc: str) -> Op:
    """Declare NumPy's transform `name`. One that ends in n takes any number of axes."""
    stem = name.removesuffix("n")
    from_real, to_real = stem in ("rfft", "ihfft"), stem in ("irfft", "hfft")

    def plan(shape: Shape, sizes: Sizes, axes: Axes) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The length of the signal along each axis, and those axes."""
        if axes is None:
            axes = range(-(len(shape) if sizes is None else len(sizes)), 0)
        axes = normal_axes(axes, len(shape))
        sizes = [None] * len(axes) if sizes is None else sizes
        if len(sizes) != len(axes) or (not axes and (from_real or to_real)):
            raise ShapeError(f"the sizes {tuple(sizes)} do not fit axes {tuple(axes)} of {shape}.")
        lengths = [
            shape[k] if n is None or n == -1 else integer(n)
            for n, k in zip(sizes, axes, strict=True)
        ]
        if to_real and sizes[-1] is None:
            lengths[-1] = 2 * (lengths[-1] - 1)
        if any(n < 1 for n in lengths):
            raise ShapeError(f"it needs at least one point on each axis, got {tuple(lengths)}.")
        return tuple(lengths), axes

    known_plan = functools.lru_cache(plan)

    def infer(x: Spec, sizes: Sizes, axes: Axes, norm: str | None) -> Spec:
        if norm not in (None, "backward", "ortho", "forward"):
            raise ArgumentError(f"norm must be 'backward', 'ortho' or 'forward', not {norm!r}.")
        if from_real and x.dtype.kind == "c":
            raise DTypeError(f"it takes real numbers, not {x.dtype}.")
        lengths, axes = plan(x.shape, sizes, axes)
        if from_real:
            lengths = (*lengths[:-1], lengths[-1] // 2 + 1)
        changed = dict(zip(axes, lengths, strict=True))
        dtype = dtypes.promote(float_of(x), COMPLEX64)
        shape = tuple(changed.get(k, size) for k, size in enumerate(x.shape))
        return Spec(shape, np.finfo(dtype).dtype if to_real else dtype)

    def kernel(
        xp: Any,
        x: Any,
        *,
        sizes: Sizes = None,
        axes: Axes = None,
        norm: str | None = None,
        out: Any,
    ) -> None:
        lengths, axes = known_plan(x.shape, sizes, axes)
        x = x.astype(dtypes.widened(x.dtype), copy=False)
        if len(axes) == 1 and stem != "hfft" and x.dtype.kind in "fc":  # `hfft` ignores `out`
            getattr(xp.fft, stem)(x, lengths[0], axes[0], norm, out)
        elif len(axes) == 1:
            out[...] = getattr(xp.fft, stem)(x, lengths[0], axes[0], norm)
        else:
            out[...] = getattr(xp.fft, name)(x, lengths, axes, norm)

    return Op(
        name,
        doc=doc,
        kernel=kernel,
        infer=infer,
        cost=lambda x: x.size * math.log2(dims.hint(x.size) + 1) / 2,
        samples=[Sample(floats(6), expect=getattr(np.fft, name), differentiable=False)],
    )


fftn = _transform("fftn", "The discrete Fourier transform over some axes.")
ifftn = _transform("ifftn", "The inverse of `fftn`.")
rfftn = _transform("rfftn", "`fftn` of real numbers, without the last axis's negative frequencies.")
irfftn = _transform("irfftn", "The inverse of `rfftn`.")
hfft = _transform("hfft", "The real spectrum of a signal with Hermitian symmetry, given its half.")
ihfft = _transform("ihfft", "The inverse of `hfft`.")


@composite(
    sized=1,
    samples=[
        Sample(0.5, n=5, dtype=FLOAT64, expect=lambda d: np.fft.fftfreq(5, d)),
        Sample(2, n=4, real=True, dtype=FLOAT64, expect=lambda d: np.fft.rfftfreq(4, d)),
    ],
)
def fftfreq(
    spacing: Node,
    *,
    n: int,
    real: bool = False,
    dtype: DType | None = None,
    device: Device | None = None,
) -> Node:
    """The frequency of each result of a transform of n points; or of a transform of real ones."""
    if integer(n) < 1 or not dtypes.is_float(dtypes.as_dtype(dtype)):
        raise ArgumentError(f"it needs at least one point and a float dtype, got {n} and {dtype}.")
    cycles = positions(n // 2 + 1 if real else n)
    cycles = cycles if real else where(2 * cycles < n, cycles, cycles - n)
    return (cycles.astype(FLOAT64) / (n * spacing.astype(FLOAT64))).astype(dtypes.as_dtype(dtype))


@composite(
    samples=[
        Sample(floats(3, 4), expect=np.fft.fftshift),
        Sample(floats(3, 4), axes=0, inverse=True, expect=lambda x: np.fft.ifftshift(x, 0)),
    ]
)
def fftshift(x: Node, *, axes: int | Axes = None, inverse: bool = False) -> Node:
    """Move frequency zero to the middle of some axes, or back; by default, of all."""
    axes = normal_axes(axes, x.ndim)
    shifts = tuple(-(x.shape[k] // 2) if inverse else x.shape[k] // 2 for k in axes)
    return roll(x, shifts, axes) if axes else x

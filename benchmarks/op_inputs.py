"""The inputs that each registered op is timed on: its own sample, and that sample scaled up."""

import dataclasses
import math
from typing import Any

import numpy as np

import ndengine as mx
from ndengine.ir.op import Op, registry
from ndengine.ops.families import Elementwise
from ndengine.ops.samples import Draw, Sample, bools, floats
from ndengine.storage import random
from ndengine.storage.spec import SCALARS, Spec

LARGE = 2**20
#: These take tens of operations or more for each element, so they get fewer elements.
_LAPACK = """lu_solve solve substitute solve_triangular inv cofactor_change cofactors det slogdet
    matrix_power cholesky covariance_root random_multivariate_normal qr qr_triangle svd svdvals eigh
    eigvalsh eig_parts cond pseudo_inverse pinv least_squares lstsq matrix_rank tensorinv
    tensorsolve""".split()
_ELEMENTS = dict.fromkeys([*_LAPACK, "gamma_sample_slope", "ctc_loss", "ctc_alignment"], 2**15)
_ELEMENTS |= dict.fromkeys(["convolve", "convolve_full", "polyval", "polyder", "polyint"], 2**12)
_ELEMENTS |= dict.fromkeys(["rnn", "rnn_sweep"], 2**14)
#: Their inputs must add up to one, which a scaled sample does not.
_ELEMENTS |= dict.fromkeys(["random_choice", "random_multinomial"], 0)
#: Their other axes are those of a kernel, or have a fixed size.
_BATCH_ONLY = {"convolution", "deconvolution", "upsampling", "bilinear_upsampling", "cross"}
_BATCH_ONLY |= {"vecdot"}  # it broadcasts, so its work would grow faster than its operands
#: Attributes that give the size of the result.
_SIZES = {"shape", "new_shape", "dimensions", "count", "N", "M", "stop", "num", "size"}

#: Common calls that are more than one op. `op_calls` spells them.
IDIOMS = {
    "x[list]": Sample(floats(4, 3), [2, 0, 1]),
    "x[mask]": Sample(floats(4, 4), bools(4, 4)),
    "array(list)": Sample([0.5, 1.5, 2.5, 3.5]),
}


def sample_of(name: str) -> Sample | None:
    """The first sample that succeeds on more than one element, or else on any."""
    if name in IDIOMS:
        return IDIOMS[name]
    op = registry[name]
    if isinstance(op, Elementwise) and not isinstance(op.samples, list):
        draws = [op.samples] * len(op.inputs) if isinstance(op.samples, Draw) else op.samples
        return Sample(*(dataclasses.replace(draw, shape=(4, 4)) for draw in draws))
    good = [sample for sample in op.samples if not sample.raises]
    return min(good, key=lambda s: all(_size(x) < 2 for x in s.inputs), default=None)


def _size(x: Any) -> int:
    return len(x) if isinstance(x, list) else math.prod(getattr(x, "shape", ()))


def _dtype(x: Any) -> np.dtype:
    return np.dtype("float32" if x.dtype is None or x.dtype == np.float64 else x.dtype)


def _scaled(sample: Sample, factor: int, batch_only: bool) -> tuple[list[Any], dict[str, Any]]:
    """The inputs' shapes and the attributes, with sizes above one multiplied by `factor`."""

    def grow(size: Any) -> Any:
        if isinstance(size, tuple):
            return tuple(map(grow, size))
        return size * factor if type(size) is int and size > 1 else size

    shapes = [getattr(x, "shape", (_size(x),) * isinstance(x, list)) for x in sample.inputs]
    if batch_only:
        return [grow(s[:1]) + s[1:] for s in shapes[:1]] + shapes[1:], sample.attrs
    attrs = {k: grow(v) if k in _SIZES else v for k, v in sample.attrs.items()}
    return list(map(grow, shapes)), attrs


def _elements(op: Op | None, sample: Sample, shapes: list[Any], attrs: dict[str, Any]) -> int:
    """The size of the largest input or result. It raises if the op refuses these shapes."""
    if op is not None and not op.dynamic:
        specs = [
            SCALARS.get(type(x)) or Spec(shape, _dtype(x), mx.cpu())
            for x, shape in zip(sample.inputs, shapes, strict=True)
        ]
        results = op.inferred((*[random.KEY] * op.random, *specs), op.pack(**attrs)).specs
        shapes = [*shapes, *(spec.shape for spec in results)]
    return max(map(math.prod, shapes))


def _enlarged(name: str, sample: Sample) -> tuple[list[Any], dict[str, Any]] | None:
    """The scaling that comes nearest to the size wanted: of every axis, or else of the batch."""
    op, limit = registry.get(name), _ELEMENTS.get(name, LARGE)
    for batch_only in (name in _BATCH_ONLY, True):
        factor, size = 1, 0
        try:
            while factor < limit:  # aim low, as a size can grow with any power of the factor
                size = _elements(op, sample, *_scaled(sample, factor, batch_only))
                larger = max(factor + 1, int(factor * (limit / max(size, 1)) ** 0.25))
                if size > 0.9 * limit:
                    spare = max(0, factor.bit_length() - 3)  # large primes would slow an FFT
                    return _scaled(sample, factor >> spare << spare, batch_only)
                factor = larger
        except mx.MXNetError:
            continue
    return None


def _value(x: Any, shape: tuple[int, ...], definite: bool, rng: np.random.Generator) -> Any:
    if isinstance(x, list):
        return (x * shape[0])[: shape[0]]
    if type(x) in SCALARS:
        return x
    dtype = _dtype(x)
    if definite and dtype.kind == "f" and shape != x.shape and len(shape) > 1:
        noise = rng.standard_normal(shape, "float32") / (4 * max(shape[-2:]) ** 0.5)
        noise = noise + noise.mT if shape[-1] == shape[-2] else noise
        return noise + np.eye(*shape[-2:], dtype="float32")
    if isinstance(x, np.ndarray):
        repeats = [new // old if old else 1 for new, old in zip(shape, x.shape, strict=True)]
        return np.tile(x.astype(dtype), repeats)
    if dtype.kind == "f":
        return np.asarray(x.low + (x.high - x.low) * rng.random(shape, "float32"), dtype)
    return np.asarray(rng.integers(math.ceil(x.low), math.ceil(x.high), shape), dtype)


def arguments(name: str, sample: Sample, large: bool) -> tuple[list[Any], dict[str, Any]] | None:
    """The inputs, with floats in float32, and the attributes. None if they do not scale up."""
    scaled = _enlarged(name, sample) if large else _scaled(sample, 1, False)
    if scaled is None:
        return None
    rng, (shapes, attrs) = np.random.default_rng(0), scaled
    pairs = zip(sample.inputs, shapes, strict=True)
    return [_value(x, shape, name in _LAPACK, rng) for x, shape in pairs], attrs

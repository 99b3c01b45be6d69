"""Functions that NumPy computes. They wait for their operands and have no gradient."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from ndengine.errors import blame
from ndengine.frontend.calls import require_default
from ndengine.numpy.calls import apply, as_operand, call_numpy, named, plain
from ndengine.numpy.manipulation import ravel
from ndengine.numpy.multiarray import ndarray
from ndengine.ops import elementwise
from ndengine.ops.array import select
from ndengine.storage import dtypes
from ndengine.storage.device import Device, choose_device


def _forward(name: str, doc: str) -> Callable[..., Any]:
    def function(*args: Any, **keywords: Any) -> Any:
        return call_numpy(name, *args, **keywords)

    # Before NumPy 2.4, only the functions that are written in Python have a signature to show.
    if inspect.isfunction(inspect.unwrap(original := getattr(numpy, name))):
        function.__wrapped__ = original  # type: ignore[attr-defined]
    return named(function, name, f"{doc} It takes NumPy's arguments, and has no gradient.")


argpartition = _forward("argpartition", "Positions that put the k-th smallest element in place.")
argwhere = _forward("argwhere", "The positions of the elements that are not zero, one in each row.")
diag_indices = _forward("diag_indices", "The index of the main diagonal of an array.")
digitize = _forward("digitize", "The number of the bin that each value falls in.")
flatnonzero = _forward("flatnonzero", "Where the flattened array is not zero.")
frexp = _forward("frexp", "The fraction and the power of two of each float.")
histogram2d = _forward("histogram2d", "The counts in a grid of bins, and the edges along x and y.")
histogram_bin_edges = _forward("histogram_bin_edges", "The edges that `histogram` would use.")
i0 = _forward("i0", "The modified Bessel function of the first kind and order zero.")
intersect1d = _forward("intersect1d", "The sorted values that are in both arrays.")
isin = _forward("isin", "Whether each element is among some values.")
ix_ = _forward("ix_", "An index that chooses every combination of some positions.")
lexsort = _forward("lexsort", "The positions that sort by several keys, the last one first.")
packbits = _forward("packbits", "Truth values packed into the bits of bytes.")
poly = _forward("poly", "The polynomial with some roots, or that of a square matrix.")
polydiv = _forward("polydiv", "The quotient and the remainder of two polynomials.")
polyfit = _forward("polyfit", "The polynomial that fits some points best by least squares.")
roots = _forward("roots", "The roots of a polynomial.")
setdiff1d = _forward("setdiff1d", "The sorted values of the first array that the second lacks.")
setxor1d = _forward("setxor1d", "The sorted values that are in just one of two arrays.")
spacing = _forward("spacing", "The distance from each float to the next one away from zero.")
union1d = _forward("union1d", "The sorted values that are in either array.")
unique = _forward("unique", "The sorted distinct elements, and if asked their places and counts.")
unpackbits = _forward("unpackbits", "The bits of some bytes.")


def _as_positions(x: Any) -> Any:
    """Arrays are floats by default, so positions may be."""
    return apply(elementwise.cast, (x,), (dtypes.INT64, False))


def bincount(x: Any, weights: Any = None, minlength: int = 0) -> ndarray:
    """How often each whole number occurs, or the sum of its weights, which have a gradient."""
    counts = call_numpy("bincount", x := _as_positions(x), minlength=minlength)
    return counts if weights is None else apply(select.tally, (counts, x, weights))


def histogram(
    a: Any,
    bins: Any = 10,
    range: Any = None,
    normed: None = None,
    weights: Any = None,
    density: bool | None = None,
) -> tuple[ndarray, ndarray]:
    """The count or the density in each bin, and the edges of the bins. It has no gradient."""
    require_default("histogram", normed=(normed, None))
    return call_numpy("histogram", a, bins, range, weights=weights, density=density)


def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[ndarray, list[ndarray]]:
    """The counts in a grid of bins, and the edges along each axis. It has no gradient."""
    counts, *edges = call_numpy("histogramdd", sample, bins, range, density, weights)
    return counts, edges


def in1d(ar1: Any, ar2: Any, assume_unique: bool = False, invert: bool = False) -> ndarray:
    """Whether each element of the flattened array is among some values."""
    return isin(ravel(ar1), ar2, assume_unique, invert)


def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[ndarray, ...]:
    """Positions in the flattened array, as positions along each axis of a shape."""
    return call_numpy("unravel_index", _as_positions(indices), plain(shape), order)


def ravel_multi_index(
    multi_index: Any, dims: Any, mode: Any = "raise", order: str = "C"
) -> ndarray:
    """Positions along each axis of a shape, as positions in the flattened array."""
    return call_numpy(
        "ravel_multi_index", list(map(_as_positions, multi_index)), plain(dims), mode, order
    )


def tril_indices(
    n: int, k: int = 0, m: int | None = None, device: Device | None = None
) -> tuple[ndarray, ...]:
    """The index of the elements of an n by m matrix that are on or below the k-th diagonal."""
    with choose_device(device):
        return call_numpy("tril_indices", n, k, m)


def triu_indices(
    n: int, k: int = 0, m: int | None = None, device: Device | None = None
) -> tuple[ndarray, ...]:
    """The index of the elements of an n by m matrix that are on or above the k-th diagonal."""
    with choose_device(device):
        return call_numpy("triu_indices", n, k, m)


def _index_like(name: str, arr: Any, *args: int) -> tuple[ndarray, ...]:
    arr = as_operand(arr)
    try:
        index = getattr(numpy, name)(numpy.broadcast_to(0, arr.shape), *args)
    except ValueError as error:
        raise blame(name, error) from None
    with arr.device:
        return tuple(map(as_operand, index))


def tril_indices_from(arr: Any, k: int = 0) -> tuple[ndarray, ...]:
    """`tril_indices` for the shape of a matrix."""
    return _index_like("tril_indices_from", arr, k)


def triu_indices_from(arr: Any, k: int = 0) -> tuple[ndarray, ...]:
    """`triu_indices` for the shape of a matrix."""
    return _index_like("triu_indices_from", arr, k)


def diag_indices_from(arr: Any) -> tuple[ndarray, ...]:
    """`diag_indices` for the shape of an array."""
    return _index_like("diag_indices_from", arr)


class UniqueAllResult(NamedTuple):
    """What `unique_all` gives."""

    values: ndarray
    indices: ndarray
    inverse_indices: ndarray
    counts: ndarray


class UniqueCountsResult(NamedTuple):
    """What `unique_counts` gives."""

    values: ndarray
    counts: ndarray


class UniqueInverseResult(NamedTuple):
    """What `unique_inverse` gives."""

    values: ndarray
    inverse_indices: ndarray


def unique_all(x: Any, /) -> UniqueAllResult:
    """The distinct values, where each first occurs, which each element is, and their counts."""
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


def unique_counts(x: Any, /) -> UniqueCountsResult:
    """The distinct values and their counts. Each NaN is distinct."""
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: Any, /) -> UniqueInverseResult:
    """The distinct values, and which of them each element is. Each NaN is distinct."""
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


def unique_values(x: Any, /) -> ndarray:
    """The distinct values, in order. Each NaN is distinct."""
    return unique(x, equal_nan=False)


__all__ = [
    "argpartition", "argwhere", "bincount", "diag_indices", "diag_indices_from", "digitize",
    "flatnonzero", "frexp", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd", "i0",
    "in1d", "intersect1d", "isin", "ix_", "lexsort", "packbits", "poly", "polydiv", "polyfit",
    "ravel_multi_index", "roots", "setdiff1d", "setxor1d", "spacing", "tril_indices",
    "tril_indices_from", "triu_indices", "triu_indices_from", "union1d", "unique", "unique_all",
    "unique_counts", "unique_inverse", "unique_values", "unpackbits", "unravel_index",
]  # fmt: skip

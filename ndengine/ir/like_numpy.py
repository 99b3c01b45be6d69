"""The `xp` of a kernel on a GPU: CuPy, completed where kernels count on NumPy's behaviour.

CuPy wraps an index that is out of range, writes repeated indices in any order, and returns NaN for
a singular matrix. Checking for those makes the host wait for the device.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from ndengine.errors import IndexingError, LinAlgError


class _Completed:
    """A module or a ufunc of CuPy, with some members added or replaced."""

    def __init__(self, original: Any, **members: Any) -> None:
        self._original = original
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._original(*args, **options)


def scipy_module(xp: Any, name: str) -> Any:
    """The package of SciPy, or of its counterpart in CuPy, that takes the arrays of `xp`."""
    return importlib.import_module(f"scipy.{name}" if xp is np else f"cupyx.scipy.{name}")


def check_indices(xp: Any, x: Any, where: tuple[Any, ...]) -> None:
    """Refuse index arrays that leave `x`. NumPy does so itself, when it uses them."""
    if xp is np:
        return
    axis, named = 0, sum(part is not None and part is not Ellipsis for part in where)
    for part in where:
        if isinstance(part, xp.ndarray) and part.size:
            size, part = x.shape[axis], part.astype(np.int64, copy=False)
            if (wrong := (part < -size) | (part >= size)).any():
                raise IndexingError(
                    f"index {part[wrong][0]} is out of bounds for axis {axis} with size {size}"
                )
        axis += x.ndim - named if part is Ellipsis else part is not None


def _by_place(xp: Any, out: Any, where: Any, values: Any) -> tuple[Any, Any, Any]:
    """`out` as a stack of entries, the chosen entries in order, and the values for them."""
    if isinstance(where, tuple):
        places, out = xp.arange(out.size).reshape(out.shape)[where], out.reshape(out.size)
    else:
        places = where % max(1, len(out))
    values = xp.broadcast_to(xp.asarray(values, out.dtype), places.shape + out.shape[1:])
    order = places.ravel().argsort(kind="stable")
    return out, places.ravel()[order], values.reshape(places.size, *out.shape[1:])[order]


def assign(xp: Any, out: Any, where: tuple[Any, ...], values: Any) -> None:
    """`out[where] = values` for a contiguous array. The last value for each place stays."""
    if xp is np:
        out[where] = values
        return
    check_indices(xp, out, where)
    out, places, values = _by_place(xp, out, where, values)
    out[places] = values[places.searchsorted(places, "right") - 1]


def _add_at(xp: Any, out: Any, where: Any, values: Any) -> None:
    """Sum each place's values pairwise. Atomic additions would round differently on each run."""
    out, places, values = _by_place(xp, out, where, values)
    reach, by_entry = 1, (-1, *[1] * (out.ndim - 1))
    while reach < len(places) and (same := places[reach:] == places[:-reach]).any():
        sums = values[:-reach] + values[reach:]
        values[:-reach] = xp.where(same.reshape(by_entry), sums, values[:-reach])
        reach *= 2
    out[places] = out[places] + values[places.searchsorted(places)]


def _extreme(method: str) -> Callable[..., Any]:
    def reduce(
        x: Any, axis: Any = 0, dtype: Any = None, out: Any = None, keep: bool = False
    ) -> Any:
        return getattr(x.astype(dtype or x.dtype, copy=False), method)(axis, out, keep)

    return reduce


def _transform(function: Callable[..., Any]) -> Callable[..., Any]:
    def transform(x: Any, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
        if out is None:
            return function(x, n, axis, norm)
        out[...] = function(x, n, axis, norm)
        return out

    return transform


def _linalg(xp: Any) -> _Completed:
    errstate = importlib.import_module("cupyx").errstate

    def checked(name: str, failure: str) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            try:
                with errstate(linalg="raise"):
                    return getattr(xp.linalg, name)(*args, **options)
            except np.linalg.LinAlgError as error:
                raise LinAlgError(failure) from error

        return call

    svd = checked("svd", "SVD did not converge")
    lower_factor = checked("cholesky", "Matrix is not positive definite")
    solve_stacks = checked("solve", "Singular matrix")

    def cholesky(a: Any, upper: bool = False) -> Any:
        return lower_factor(a.mT).mT if upper else lower_factor(a)

    def solve(a: Any, b: Any) -> Any:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (xp.broadcast_to(x, stack + x.shape[-2:]) for x in (a, b))
        return solve_stacks(a, b) if b.size else xp.empty(b.shape, xp.result_type(a, b))

    def pinv(a: Any, rcond: Any, hermitian: bool) -> Any:
        return xp.linalg.pinv(xp.tril(a) + xp.tril(a, -1).conj().mT if hermitian else a, rcond)

    eigen = ("eig", "eigvals", "eigh", "eigvalsh")
    return _Completed(
        xp.linalg,
        inv=checked("inv", "Singular matrix"),
        svdvals=functools.partial(svd, full_matrices=False, compute_uv=False),
        svd=svd,
        cholesky=cholesky,
        solve=solve,
        pinv=pinv,
        **{
            name: checked(name, "Eigenvalues did not converge, or there is a NaN") for name in eigen
        },
    )


@functools.cache
def completed(cupy: Any) -> Any:
    """The namespace, given the CuPy module."""
    transforms = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    return _Completed(
        cupy,
        add=_Completed(cupy.add, at=functools.partial(_add_at, cupy)),
        maximum=_Completed(cupy.maximum, reduce=_extreme("max")),
        minimum=_Completed(cupy.minimum, reduce=_extreme("min")),
        fft=_Completed(cupy.fft, **{n: _transform(getattr(cupy.fft, n)) for n in transforms}),
        linalg=_linalg(cupy),
    )

"""Making sparse arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndengine.core import conversion
from ndengine.errors import ArgumentError, ShapeError, blame
from ndengine.frontend.calls import as_shape, new_array
from ndengine.imperative import invoke
from ndengine.nd.ndarray import NDArray
from ndengine.ndarray import NDArray as Handle
from ndengine.ops.sparse.storage import sparse_zeros
from ndengine.storage import dtypes
from ndengine.storage.device import Device, choose_device


def _dtype_for(data: Any, dtype: Any) -> dtypes.DType:
    """The dtype given; or else that of an array; or else the default float."""
    return dtypes.as_dtype(getattr(data, "dtype", None) if dtype is None else dtype)


def zeros(
    stype: str,
    shape: Any,
    ctx: Device | None = None,
    dtype: Any = None,
    device: Device | None = None,
) -> Any:
    """An array with no entries."""
    attrs = as_shape(shape), dtypes.as_dtype(dtype), stype, choose_device(device, ctx)
    return invoke(sparse_zeros, (), attrs, NDArray)


empty = zeros


def _converted(
    name: str, stype: str, source: Any, shape: Any, dtype: Any, device: Device | None
) -> Any:
    """A sparse copy of a SciPy matrix, an array of any storage type, or nested lists."""
    dtype = _dtype_for(source, dtype)
    if isinstance(source, Handle):
        result = invoke(
            sparse_zeros, (), (source.shape, dtype, stype, device or source.device), NDArray
        )
        source.copyto(result)  # type: ignore[attr-defined]
    elif conversion.is_scipy_sparse(source):
        result = conversion.from_scipy(source, dtype, choose_device(device))
    else:
        result = new_array(NDArray, source, dtype, choose_device(device), None)
    if shape is not None and as_shape(shape) != result.shape:
        raise ShapeError(f"{name}: the data has shape {result.shape}, not {as_shape(shape)}.")
    return result if result.stype == stype else result.tostype(stype)


def _from_shape(
    name: str, stype: str, sizes: Any, shape: Any, dtype: Any, device: Device | None
) -> Any:
    if shape is not None and as_shape(shape) != as_shape(sizes):
        raise ShapeError(f"{name}: it got two shapes, {sizes} and {shape}.")
    return zeros(stype, sizes, device, dtype)


def _is_shape(x: tuple[Any, ...]) -> bool:
    return all(isinstance(size, int | np.integer) for size in x)


def _extent(name: str, indices: Any) -> int:
    if not np.size(indices):
        raise ShapeError(f"{name}: with no entries, it needs a `shape`.")
    return int(np.max(np.asarray(indices))) + 1


def csr_matrix(
    arg1: Any,
    shape: Any = None,
    ctx: Device | None = None,
    dtype: Any = None,
    device: Device | None = None,
) -> Any:
    """A CSR matrix.

    `arg1` is `(data, indices, indptr)`; `(data, (rows, columns))`; a shape; a SciPy matrix; or
    anything dense. Entries may be in any order, and repeats add up. Components are checked at first
    use, or by `check_format`.

    >>> csr_matrix(([1, 2], [2, 0], [0, 1, 2])).asnumpy()
    array([[0., 0., 1.],
           [2., 0., 0.]], dtype=float32)
    """
    name, device = "csr_matrix", device or ctx
    if not isinstance(arg1, tuple):
        return _converted(name, "csr", arg1, shape, dtype, device)
    if _is_shape(arg1):
        return _from_shape(name, "csr", arg1, shape, dtype, device)
    dtype = _dtype_for(arg1[0], dtype)
    if len(arg1) == 3:
        shape = (len(arg1[2]) - 1, _extent(name, arg1[1])) if shape is None else as_shape(shape)
        return conversion.from_components("csr", arg1, shape, dtype, choose_device(device))
    if len(arg1) != 2 or len(arg1[1]) != 2:
        raise ArgumentError(f"{name}: expected (data, indices, indptr) or (data, (rows, columns)).")
    from scipy import sparse

    try:
        data = np.asarray(arg1[0], dtypes.widened(dtype))
        places = tuple(conversion.as_indices(x) for x in arg1[1])
        entries = sparse.coo_matrix((data, places), None if shape is None else as_shape(shape))
    except (ValueError, TypeError) as error:
        raise blame(name, error) from error
    return _converted(name, "csr", entries, None, dtype, device)


def row_sparse_array(
    arg1: Any,
    shape: Any = None,
    ctx: Device | None = None,
    dtype: Any = None,
    device: Device | None = None,
) -> Any:
    """A row-sparse array. `arg1` is `(data, indices)`, a shape, or anything dense."""
    name, device = "row_sparse_array", device or ctx
    if not isinstance(arg1, tuple):
        return _converted(name, "row_sparse", arg1, shape, dtype, device)
    if _is_shape(arg1):
        return _from_shape(name, "row_sparse", arg1, shape, dtype, device)
    if len(arg1) != 2:
        raise ArgumentError(f"{name}: expected (data, indices), not a tuple of {len(arg1)}.")
    data, indices = arg1
    shape = (_extent(name, indices), *np.shape(data)[1:]) if shape is None else as_shape(shape)
    return conversion.from_components(
        "row_sparse", arg1, shape, _dtype_for(data, dtype), choose_device(device)
    )


def array(
    source_array: Any, ctx: Device | None = None, dtype: Any = None, device: Device | None = None
) -> Any:
    """A copy of a sparse array or of a SciPy sparse matrix."""
    stype = (
        "csr"
        if conversion.is_scipy_sparse(source_array)
        else getattr(source_array, "stype", "default")
    )
    if stype == "default":
        raise ArgumentError("sparse.array: the source is dense. Use `tostype` or `csr_matrix`.")
    return _converted("sparse.array", stype, source_array, None, dtype, device or ctx)

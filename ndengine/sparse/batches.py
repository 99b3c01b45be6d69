"""Batches of the rows of sparse arrays, which cost what their entries cost."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.core import conversion
from ndengine.errors import IndexingError, ShapeError
from ndengine.ndarray import CLASS_FOR_STORAGE, wrap
from ndengine.ops.sparse.storage import sparse_spec
from ndengine.sparse.arrays import BaseSparseNDArray
from ndengine.storage.device import Device, cpu
from ndengine.storage.sparse import CSR, RowSparse, Sparse, running_counts


def adopted(x: Any) -> Any:
    """A SciPy matrix or vector as a CSR array on the CPU. Anything else stays as it is."""
    if not conversion.is_scipy_sparse(x):
        return x
    return conversion.from_scipy(x.reshape(1, -1) if x.ndim == 1 else x, None, cpu())


def is_row(x: Any) -> bool:
    """Whether this is one row of a sparse matrix, ours or SciPy's."""
    is_sparse = conversion.is_scipy_sparse(x) or getattr(x, "stype", None) == "csr"
    return is_sparse and x.shape[:-1] in ((), (1,))


def _on_host(x: BaseSparseNDArray) -> Any:
    return conversion.buffer_on_host(x).validate()


def _handle(buffer: Sparse, device: Device) -> Any:
    spec = sparse_spec(buffer.shape, buffer.dtype, buffer.stype).on(device)
    return wrap(CLASS_FOR_STORAGE[spec.stype], buffer.to(device) if device.is_gpu else buffer, spec)


def rows_of(x: BaseSparseNDArray, rows: Any) -> Any:
    """The rows at some NumPy indices, in the storage type of `x`."""
    if (outside := rows[(rows < -len(x)) | (rows >= len(x))]).size:
        raise IndexingError(f"index: row {outside[0]} is out of range for {len(x)} rows.")
    buffer, rows = _on_host(x), rows % len(x)
    if isinstance(buffer, CSR):
        return _handle(buffer.take_rows(rows), x.device)
    return _handle(RowSparse.from_dense(buffer.at_keys(rows)), x.device)


def joined(caller: str, samples: Sequence[Any]) -> Any:
    """The CSR matrix of some rows."""
    rows = list(map(adopted, samples))
    if len(forms := {(getattr(x, "stype", "default"), np.shape(x)) for x in rows}) > 1:
        raise ShapeError(f"{caller}: sparse rows must be all alike, but got {sorted(forms)}.")
    parts = list(map(_on_host, rows))
    data, indices = (np.concatenate([getattr(x, k) for x in parts]) for k in ("data", "indices"))
    indptr = running_counts(np.array([len(x.data) for x in parts]))
    return _handle(CSR(data, indices, indptr, (len(rows), rows[0].shape[1])), rows[0].device)

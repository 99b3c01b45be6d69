"""CSR and row-sparse arrays; also `nd.sparse`. Every function of `nd` is here too."""

from typing import Any

from ndengine import nd
from ndengine.sparse.arrays import BaseSparseNDArray, CSRNDArray, RowSparseNDArray
from ndengine.sparse.creation import array, csr_matrix, empty, row_sparse_array, zeros

__all__ = [
    "BaseSparseNDArray", "CSRNDArray", "RowSparseNDArray", "array", "csr_matrix", "empty",
    "row_sparse_array", "zeros",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(nd, name)

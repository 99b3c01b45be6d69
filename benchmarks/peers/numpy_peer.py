"""NumPy, and SciPy for softmax and sparse products."""

from typing import Any

import numpy as np
from scipy import sparse, special
from workloads.declaring import Function

from peers.library import Library


class NumPy(Library):
    xp, tanh, convert = np, np.tanh, staticmethod(np.asarray)

    def softmax(self, x: Any) -> Any:
        return special.softmax(x, -1)

    def csr(self, parts: tuple[np.ndarray, ...], shape: tuple[int, int]) -> Any:
        return sparse.csr_array((parts[0], *(x.astype("int32") for x in parts[1:])), shape)

    def sparse_product(self, matrix: Any, transposed: bool) -> Function:
        return (matrix.T if transposed else matrix).__matmul__

"""NumPy, and SciPy for sparse products."""

import functools
from typing import Any

import models
import numpy as np
from scipy import sparse


def build(kind: str, variant: str, data: list[Any]) -> Any:
    if kind in models.EXPRESSIONS:
        return functools.partial(models.EXPRESSIONS[kind], *data)
    if kind in models.LARGE_EXPRESSIONS:
        return functools.partial(models.LARGE_EXPRESSIONS[kind], np, *data)
    if kind.startswith("gemm"):
        a, b = models.gemm_operands(kind, *data, lambda x: x)
        return lambda: a @ b
    if kind.startswith("csr"):
        matrix = sparse.csr_array(tuple(data[:3]), shape=(len(data[2]) - 1, int(data[4])))
        matrix.indices, matrix.indptr = (
            matrix.indices.astype("int32"),
            matrix.indptr.astype("int32"),
        )
        left = matrix.T if kind == "csr_t" else matrix
        return lambda: left @ data[3]
    return None


def fetch(result: Any) -> Any:
    return result

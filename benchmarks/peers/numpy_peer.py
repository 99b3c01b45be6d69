"""NumPy."""

import functools
from typing import Any

import models


def build(kind: str, variant: str, data: list[Any]) -> Any:
    if kind in models.EXPRESSIONS:
        return functools.partial(models.EXPRESSIONS[kind], *data)
    if kind.startswith("gemm"):
        a, b = models.gemm_operands(kind, *data, lambda x: x)
        return lambda: a @ b
    return None


def fetch(result: Any) -> Any:
    return result

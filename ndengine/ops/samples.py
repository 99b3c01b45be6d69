"""How an op declares the inputs that it is tested on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Draw:
    """A random array with values in [low, high). A dtype of None means the float under test."""

    shape: tuple[int, ...]
    low: float
    high: float
    dtype: str | None = None


def uniform(low: float, high: float, *shape: int) -> Draw:
    """Floats in a range. An elementwise op gives no shape: its family supplies many."""
    return Draw(shape, low, high)


def floats(*shape: int) -> Draw:
    """Floats of either sign."""
    return Draw(shape, -2, 2)


def integers(low: int, high: int, *shape: int, dtype: str = "int64") -> Draw:
    """Whole numbers in [low, high)."""
    return Draw(shape, low, high, dtype)


def bools(*shape: int) -> Draw:
    """Truth values."""
    return Draw(shape, 0, 2, "bool")


class Sample:
    """One call of an op. Each input is a `Draw`, a NumPy array or a Python scalar.

    `expect` is the outside witness: a function of the NumPy inputs that gives the outputs, followed
    by the new values of any mutated inputs. `raises` is the error that a bad call must give. Unless
    `differentiable` is false, the gradient has to agree with finite differences.
    """

    def __init__(
        self,
        *inputs: Any,
        expect: Callable[..., Any] | None = None,
        raises: type[Exception] | None = None,
        differentiable: bool = True,
        **attrs: Any,
    ) -> None:
        self.inputs, self.attrs, self.expect, self.raises = inputs, attrs, expect, raises
        self.differentiable = differentiable


def like(function: Callable[..., Any], *inputs: Any, **attrs: Any) -> Sample:
    """A call that must give what `function` gives for the same arguments."""
    return Sample(*inputs, expect=functools.partial(function, **attrs), **attrs)

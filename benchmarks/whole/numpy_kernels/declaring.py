"""How a kernel is declared, given its inputs, and run."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy

#: The error allowed in a result, as a share of its largest element.
TOLERANCE = 1e-9


@dataclasses.dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    make: Callable[[numpy.random.Generator, int], list[Any]]
    full: int
    least: int

    def size(self, scale: float) -> int:
        return max(self.least, round(self.full * scale))

    def inputs(self, np: ModuleType, size: int) -> list[Any]:
        """Arrays become the library's own. Python's and NumPy's scalars stay as they are."""
        made = self.make(numpy.random.default_rng(size), size)
        inputs = [np.asarray(x) if isinstance(x, numpy.ndarray) else x for x in made]
        _wait(np, inputs)
        return inputs

    def run(self, np: ModuleType, inputs: list[Any]) -> list[Any]:
        """The results, once their values exist."""
        result = self.function(np, *inputs)
        results = list(result) if isinstance(result, tuple) else [result]
        _wait(np, results)
        return results


def _wait(np: ModuleType, values: list[Any]) -> None:
    for value in values:
        if np is not numpy and isinstance(value, np.ndarray):
            value.wait_to_read()


KERNELS: dict[str, Kernel] = {}


def kernel(full, make, least=6):
    """Declare a kernel, whose inputs at size n are `make(rng, n)`. It is timed at n = `full`."""

    def register(function):
        KERNELS[function.__name__] = Kernel(function, make, full, least)
        return function

    return register


def uniform(count, axes, *others):
    """Makes `count` random arrays with n elements along each axis, and then the others."""
    return lambda rng, n: [*(rng.random((n,) * axes) for _ in range(count)), *others]

"""`default_rng`: NumPy's own generator, so that a script gets the same numbers as before."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy

from ndengine.core import conversion, modes
from ndengine.core.view_history import is_watched
from ndengine.errors import AutogradError, NotTraceable, blame
from ndengine.frontend.calls import require_default
from ndengine.ndarray import NDArray
from ndengine.numpy.multiarray import ndarray
from ndengine.storage import dtypes
from ndengine.storage.device import current_device


def _plain(x: Any) -> Any:
    return x.asnumpy() if isinstance(x, NDArray) else x


class Generator:
    """Has the sampling methods of `numpy.random.Generator`, but they return ndengine arrays.

    It keeps a state of its own, outside the engine. So its samples have no gradients, it cannot be
    part of a graph, and `np.random.seed` does not affect it.
    """

    def __init__(self, source: Any) -> None:
        self._source = source

    def __dir__(self) -> list[str]:
        others = ("bit_generator", "bytes", "spawn", "get_state", "set_state")
        return [name for name in dir(self._source) if name[0] != "_" and name not in others]

    def __getattr__(self, name: str) -> Callable[..., ndarray]:
        if name[0] == "_" or name not in dir(self):
            raise AttributeError(f"a Generator has no method called {name!r}.")
        return functools.update_wrapper(
            functools.partial(self._draw, name), getattr(self._source, name)
        )

    def _draw(self, name: str, /, *args: Any, **keywords: Any) -> ndarray:
        if modes.thread.modes.interceptors:
            raise NotTraceable(f"{name}: a Generator cannot be traced. Use np.random's functions.")
        if is_watched([*args, *keywords.values()]):
            raise AutogradError(f"{name}: a Generator has no gradients. Use np.random's functions.")
        require_default(name, out=(keywords.get("out"), None))
        try:
            named = {key: _plain(value) for key, value in keywords.items()}
            values = numpy.asarray(getattr(self._source, name)(*map(_plain, args), **named))
        except (ValueError, TypeError, OverflowError) as error:
            raise blame(name, error) from error
        items = name in ("choice", "permutation", "permuted") and args and hasattr(args[0], "dtype")
        usual = values.dtype == dtypes.FLOAT64 and "dtype" not in keywords and not items
        return conversion.from_data(
            ndarray, values, dtypes.default_float() if usual else None, current_device()
        )

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Put an array or a list in random order along an axis, in place."""
        if isinstance(x, NDArray):
            x[...] = self._draw("permutation", x, axis)  # type: ignore[index]
        else:
            self._source.shuffle(x, axis)


class RandomState(Generator):
    """A `Generator` with the methods and the numbers of `numpy.random.RandomState(seed)`."""

    def __init__(self, seed: Any = None) -> None:
        super().__init__(numpy.random.RandomState(_plain(seed)))

    def seed(self, seed: Any = None) -> None:
        """Start again from a seed."""
        self._source.seed(_plain(seed))

    def shuffle(self, x: Any) -> None:  # type: ignore[override]
        """Put the rows of an array, or the items of a list, in random order, in place."""
        if isinstance(x, NDArray):
            x[...] = self._draw("permutation", x)  # type: ignore[index]
        else:
            self._source.shuffle(x)


def default_rng(seed: Any = None) -> Generator:
    """A generator that draws the same numbers as `numpy.random.default_rng(seed)`."""
    return (
        seed if isinstance(seed, Generator) else Generator(numpy.random.default_rng(_plain(seed)))
    )

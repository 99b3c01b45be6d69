"""Random `nd` arrays.

Parameters are numbers, and then `shape` is the result's; or arrays, and then it is drawn for each
of their elements.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ndengine.frontend.classic import namespace
from ndengine.nd import op
from ndengine.nd.ndarray import NDArray
from ndengine.storage.device import Device

__all__ = [
    "binomial", "categorical", "exponential", "gamma", "generalized_negative_binomial",
    "multinomial", "negative_binomial", "normal", "poisson", "randint", "randn", "shuffle",
    "uniform",
]  # fmt: skip
__getattr__, __dir__ = namespace(__name__, "_random_", NDArray)
Parameters = tuple[Any, ...]


def _draw(
    name: str,
    parameters: Parameters,
    shape: Any = None,
    dtype: Any = None,
    ctx: Device | None = None,
    out: Any = None,
    **options: Any,
) -> NDArray:
    options |= {"shape": shape, "dtype": dtype, "out": out}
    if not all(map(np.isscalar, parameters)):
        return getattr(op, f"_sample_{name}")(*parameters, **options)
    if out is not None:
        options |= {"shape": shape or out.shape, "dtype": out.dtype if dtype is None else dtype}
        ctx = ctx or out.device
    return getattr(op, f"_random_{name}")(*parameters, ctx=ctx, **options)


def _sampler(parameters: Callable[..., Parameters]) -> Callable[..., NDArray]:
    """Make a sampler of a function that gives its op's parameters. `_draw`'s options follow."""
    own, shared = inspect.signature(parameters).parameters, inspect.signature(_draw)

    @functools.wraps(parameters)
    def sampler(*args: Any, **options: Any) -> NDArray:
        named = {key: options.pop(key) for key in own if key in options}
        values = parameters(*args[: len(own)], **named)
        return _draw(parameters.__name__, values, *args[len(own) :], **options)

    merged = [*own.values(), *list(shared.parameters.values())[2:]]
    vars(sampler)["__signature__"] = shared.replace(parameters=merged)
    return sampler


@_sampler
def uniform(low: Any = 0, high: Any = 1) -> Parameters:
    """Floats spread evenly from low up to high."""
    return low, high


@_sampler
def normal(loc: Any = 0, scale: Any = 1) -> Parameters:
    """Floats from the normal distribution with mean loc and standard deviation scale."""
    return loc, scale


@_sampler
def exponential(scale: Any = 1) -> Parameters:
    """Floats from the exponential distribution with mean scale."""
    return (1 / scale,)


@_sampler
def gamma(alpha: Any = 1, beta: Any = 1) -> Parameters:
    """Floats from the gamma distribution with shape alpha and scale beta."""
    return alpha, beta


@_sampler
def poisson(lam: Any = 1) -> Parameters:
    """How many independent events occur when lam are expected."""
    return (lam,)


@_sampler
def binomial(n: Any = 1, p: Any = 0.5) -> Parameters:
    """How many of n trials succeed, each with probability p."""
    return n, p


@_sampler
def negative_binomial(k: Any = 1, p: Any = 1) -> Parameters:
    """How many trials fail before k succeed, each with probability p."""
    return k, p


@_sampler
def generalized_negative_binomial(mu: Any = 1, alpha: Any = 1) -> Parameters:
    """Counts with mean mu and variance mu + alpha * mu**2."""
    return mu, alpha


@_sampler
def randint(low: int, high: int) -> Parameters:
    """Whole numbers, int32 by default, from low up to but not including high."""
    return low, high


def randn(*shape: int, loc: Any = 0, scale: Any = 1, **options: Any) -> NDArray:
    """`normal`, with the sizes given one by one."""
    return normal(loc, scale, shape, **options)


def categorical(
    data: Any,
    shape: Any = None,
    get_prob: bool = False,
    out: Any = None,
    dtype: Any = "int32",
    **options: Any,
) -> Any:
    """Positions along the last axis, each with the probability that the data has there.

    With get_prob, the logarithms of those probabilities follow, and they have a gradient.
    """
    return op.sample_categorical(data, shape, get_prob, dtype, out=out, **options)


def multinomial(*args: Any, **kwargs: Any) -> Any:
    """`multinomial(data, shape, get_prob)` is `categorical`, as in MXNet 1.x.

    `multinomial(n, p, shape)` counts how often each outcome occurs in n trials, as in MXNet 2.0.
    """
    counts = "p" in kwargs or (
        len(args) > 1 and hasattr(args[1], "sum") and not np.isscalar(args[1])
    )
    return (op._npx__random_multinomial if counts else categorical)(*args, **kwargs)


def shuffle(data: Any, **options: Any) -> NDArray:
    """A copy with the rows in random order."""
    return op.shuffle(data, **options)

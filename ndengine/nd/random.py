"""Random `nd` arrays.

Parameters are numbers, and then `shape` is the result's; or arrays, and then it is drawn for each
of their elements.
"""

from __future__ import annotations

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


def _draw(
    name: str,
    parameters: tuple[Any, ...],
    shape: Any,
    dtype: Any,
    ctx: Any,
    out: Any,
    **options: Any,
) -> NDArray:
    options |= {"shape": shape, "dtype": dtype, "out": out}
    if not all(map(np.isscalar, parameters)):
        return getattr(op, f"_sample_{name}")(*parameters, **options)
    if out is not None:
        options |= {"shape": shape or out.shape, "dtype": out.dtype if dtype is None else dtype}
        ctx = ctx or out.device
    return getattr(op, f"_random_{name}")(*parameters, ctx=ctx, **options)


def uniform(
    low: Any = 0,
    high: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Device | None = None,
    out: Any = None,
    **options: Any,
) -> NDArray:
    """Floats spread evenly from low up to high."""
    return _draw("uniform", (low, high), shape, dtype, ctx, out, **options)


def normal(
    loc: Any = 0,
    scale: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Device | None = None,
    out: Any = None,
    **options: Any,
) -> NDArray:
    """Floats from the normal distribution with mean loc and standard deviation scale."""
    return _draw("normal", (loc, scale), shape, dtype, ctx, out, **options)


def exponential(
    scale: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Device | None = None,
    out: Any = None,
    **options: Any,
) -> NDArray:
    """Floats from the exponential distribution with mean scale."""
    return _draw("exponential", (1 / scale,), shape, dtype, ctx, out, **options)


def gamma(
    alpha: Any = 1,
    beta: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Device | None = None,
    out: Any = None,
    **options: Any,
) -> NDArray:
    """Floats from the gamma distribution with shape alpha and scale beta."""
    return _draw("gamma", (alpha, beta), shape, dtype, ctx, out, **options)


def poisson(
    lam: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Device | None = None,
    out: Any = None,
    **options: Any,
) -> NDArray:
    """How many independent events occur when lam are expected."""
    return _draw("poisson", (lam,), shape, dtype, ctx, out, **options)


def binomial(
    n: Any = 1,
    p: Any = 0.5,
    shape: Any = None,
    dtype: Any = None,
    ctx: Device | None = None,
    out: Any = None,
    **options: Any,
) -> NDArray:
    """How many of n trials succeed, each with probability p."""
    return _draw("binomial", (n, p), shape, dtype, ctx, out, **options)


def negative_binomial(
    k: Any = 1,
    p: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Device | None = None,
    out: Any = None,
    **options: Any,
) -> NDArray:
    """How many trials fail before k succeed, each with probability p."""
    return _draw("negative_binomial", (k, p), shape, dtype, ctx, out, **options)


def generalized_negative_binomial(
    mu: Any = 1,
    alpha: Any = 1,
    shape: Any = None,
    dtype: Any = None,
    ctx: Device | None = None,
    out: Any = None,
    **options: Any,
) -> NDArray:
    """Counts with mean mu and variance mu + alpha * mu**2."""
    return _draw("generalized_negative_binomial", (mu, alpha), shape, dtype, ctx, out, **options)


def randint(
    low: int,
    high: int,
    shape: Any = None,
    dtype: Any = None,
    ctx: Device | None = None,
    out: Any = None,
    **options: Any,
) -> NDArray:
    """Whole numbers, int32 by default, from low up to but not including high."""
    return _draw("randint", (low, high), shape, dtype, ctx, out, **options)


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

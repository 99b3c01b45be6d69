"""JAX: the whole step under jax.jit, with the weights donated."""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import models
import numpy as np
from workloads import LEARNING_RATE

# Handing each call to another thread costs more than it gains on a CPU.
jax.config.update("jax_cpu_enable_async_dispatch", False)

LIB = SimpleNamespace(
    linear=lambda x, w, b=None: x @ w.T if b is None else x @ w.T + b,
    tanh=jnp.tanh,
    sigmoid=jax.nn.sigmoid,
    relu=jax.nn.relu,
)


def build(kind: str, variant: str, data: list[Any]) -> Any:
    if kind.startswith("gemm"):
        # JAX has no transposed views, so the transposition goes inside the compiled function.
        flip = kind == "gemm_tn", kind == "gemm_nt"
        a, b = (jnp.array(x.T if t else x) for x, t in zip(data, flip, strict=True))
        product = jax.jit(lambda a, b: (a.T if flip[0] else a) @ (b.T if flip[1] else b))
        return lambda: product(a, b).block_until_ready()
    x, labels, *weights = map(jnp.array, data)

    def loss_of(weights: Any, x: Any, labels: Any) -> Any:
        scores = jax.nn.log_softmax(models.NETWORKS[kind](LIB, x, *weights))
        return -jnp.take_along_axis(scores, labels[:, None], 1).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def update(weights: Any, x: Any, labels: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(weights, x, labels)
        return [w - LEARNING_RATE * g for w, g in zip(weights, grads, strict=True)], loss

    def step() -> Any:
        nonlocal weights
        weights, loss = update(weights, x, labels)
        return loss

    return step


def fetch(result: Any) -> Any:
    return np.asarray(result)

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


def _conv(x: Any, w: Any, b: Any) -> Any:
    y = jax.lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return y if b is None else y + b


def _normalised(x: Any, w: Any, b: Any, axes: Any) -> Any:
    centred = x - x.mean(axes, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(axes, keepdims=True) + 1e-5) * w + b


def _lstm(xs: Any, w_in: Any, bias: Any, w_state: Any) -> Any:
    def cell(state: Any, z: Any) -> Any:
        i, f, g, o = jnp.split(z + state[0] @ w_state.T, 4, 1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((xs.shape[1], w_state.shape[1]))
    return jax.lax.scan(cell, (zeros, zeros), xs @ w_in.T + bias)[1]


def _causal_attention(*parts: Any) -> Any:
    return jax.nn.dot_product_attention(
        *(x.swapaxes(1, 2) for x in parts), is_causal=True
    ).swapaxes(1, 2)


LIB = SimpleNamespace(
    gelu=functools.partial(jax.nn.gelu, approximate=False),
    conv=_conv,
    max_pool=lambda x: x.reshape(len(x), x.shape[1] // 2, 2, -1, 2, x.shape[3]).max((2, 4)),
    mean_pool=lambda x: x.mean((1, 2)),
    flatten=lambda x: x.transpose(0, 3, 1, 2).reshape(len(x), -1),
    batch_norm=functools.partial(_normalised, axes=(0, 1, 2)),
    layer_norm=functools.partial(_normalised, axes=-1),
    causal_attention=_causal_attention,
    lstm=_lstm,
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
    # JAX is quickest with channels last.
    x = x.transpose(0, 2, 3, 1) if x.ndim == 4 else x
    weights = [w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for w in weights]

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

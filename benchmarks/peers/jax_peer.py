"""JAX: the whole step under jax.jit, with donated weights, `lax.scan` and channels last."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads.declaring import Function, Program

from peers.library import SLOTS, Library

# Handing each call to another thread costs more than it gains on a CPU.
jax.config.update("jax_cpu_enable_async_dispatch", False)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

LOSSES = {
    "cross_entropy": lambda x, y: -jnp.take_along_axis(jax.nn.log_softmax(x), y[:, None], 1)[:, 0],
    "logistic": lambda x, y: (jax.nn.softplus(x) - x * y).mean(1),
    "squared": lambda x, y: (x - y) ** 2,
}


def _depthwise(x: Any, weight: Any, stride: int, padding: int) -> Any:
    """A sum of shifted images, which XLA runs much faster than a grouped convolution."""
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    rows, cols = (n - len(weight) + 1 for n in x.shape[1:3])
    taps = itertools.product(range(len(weight)), repeat=2)
    return sum(x[:, i : i + rows : stride, j : j + cols : stride] * weight[i, j] for i, j in taps)


def _lstm_cell(state: Any, entering: Any, carried: Any) -> Any:
    i, f, g, o = jnp.split(entering + carried, 4, 1)
    c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def _gru_cell(state: Any, entering: Any, carried: Any) -> Any:
    (r, z, n), (hr, hz, hn) = jnp.split(entering, 3, 1), jnp.split(carried, 3, 1)
    keep = jax.nn.sigmoid(z + hz)
    return ((1 - keep) * jnp.tanh(n + jax.nn.sigmoid(r + hr) * hn) + keep * state[0],)


class Jax(Library):
    """Layers read `parameters`, which holds tracers while a step is traced."""

    xp, convert = jnp, staticmethod(jnp.array)
    relu, tanh, sigmoid = map(staticmethod, (jax.nn.relu, jnp.tanh, jax.nn.sigmoid))
    gelu = staticmethod(functools.partial(jax.nn.gelu, approximate=False))

    def build(self) -> Function:
        jax.clear_caches()
        jax.config.update("jax_enable_x64", self.dtype == "float64")
        self.orders: list[tuple[int, ...]] = []
        return super().build()

    def images(self, *shape: int) -> Any:
        return jnp.moveaxis(self.normal(*shape), 1, -1)

    def bucketed(self, values: np.ndarray) -> np.ndarray:
        return np.pad(values, [(0, -len(values) % 16)] + [(0, 0)] * (values.ndim - 1))

    def _learned(self, weights: list[np.ndarray], outputs_last: bool = True) -> Function:
        start = len(self.parameters)
        for w in weights:
            swap = outputs_last and w.ndim > 1
            self.orders.append((*range(2, w.ndim), 1, 0) if swap else tuple(range(w.ndim)))
            self.parameters.append(jnp.array(w.transpose(self.orders[-1])))
        return lambda: self.parameters[start : start + len(weights)]

    def weights(self) -> list[np.ndarray]:
        pairs = zip(self.parameters, self.orders, strict=True)
        return [np.array(w).transpose(np.argsort(order)) for w, order in pairs]

    def make_parameter(self, values: np.ndarray) -> Function:
        read = self._learned([values], outputs_last=False)
        return lambda: read()[0]

    def _biased(self, product: Function, weights: list[np.ndarray], activation: Any) -> Function:
        read = self._learned(weights)

        def layer(x: Any) -> Any:
            weight, *bias = read()
            return product(x, weight) + bias[0] if bias else product(x, weight)

        return self.activated(layer, activation)

    def make_dense(self, weights: list[np.ndarray], activation: str | None) -> Function:
        def product(x: Any, weight: Any) -> Any:
            return (x.reshape(-1, len(weight)) @ weight).reshape(*x.shape[:-1], -1)

        return self._biased(product, weights, activation)

    def make_conv(
        self, weights: list[np.ndarray], activation: Any, stride: int, padding: int, groups: int
    ) -> Function:
        def product(x: Any, weight: Any) -> Any:
            if groups > 1:
                return _depthwise(x, weight, stride, padding)
            axes = "HW"[: x.ndim - 2]
            strides, pads = [stride] * len(axes), [(padding, padding)] * len(axes)
            layout = f"N{axes}C", f"{axes}IO", f"N{axes}C"
            return lax.conv_general_dilated(x, weight, strides, pads, dimension_numbers=layout)

        return self._biased(product, weights, activation)

    def make_layer_norm(self, weights: list[np.ndarray], axes: Any = -1) -> Function:
        read = self._learned(weights)

        def layer(x: Any) -> Any:
            centred, (gain, shift) = x - x.mean(axes, keepdims=True), read()
            return centred * lax.rsqrt((centred**2).mean(axes, keepdims=True) + 1e-5) * gain + shift

        return layer

    def make_batch_norm(self, weights: list[np.ndarray]) -> Function:
        return self.make_layer_norm(weights, (0, 1, 2))

    def make_embedding(self, values: np.ndarray) -> Function:
        table = self.make_parameter(values)
        return lambda ids: table()[ids]

    def make_recurrent(self, mode: str, weights: list[np.ndarray]) -> Function:
        read = self._learned(weights)
        cell, count = (_lstm_cell, 2) if mode == "lstm" else (_gru_cell, 1)

        def layer(xs: Any) -> Any:
            entry, carry, entry_bias, carry_bias = read()

            def advance(state: Any, entering: Any) -> Any:
                state = cell(state, entering, state[0] @ carry + carry_bias)
                return state, state[0]

            start = (self.zeros(xs.shape[1], len(carry)),) * count
            return lax.scan(advance, start, xs @ entry + entry_bias)[1]

        return layer

    def max_pool(self, size: int, padding: int = 0, dims: int = 2) -> Function:
        def windows(x: Any) -> Any:
            pads = (0, 0), *[(padding, padding)] * dims, (0, 0)
            shape, strides = (1, *[size] * dims, 1), (1, *[2] * dims, 1)
            return lax.reduce_window(x, -jnp.inf, lax.max, shape, strides, pads)

        def pairs(x: Any) -> Any:
            halves = [n // 2 for n in x.shape[1:-1]]
            x = x[(slice(None), *(slice(2 * n) for n in halves))]
            x = x.reshape(len(x), *(m for n in halves for m in (n, 2)), -1)
            return x.max(tuple(range(2, 2 * dims + 1, 2)))

        return pairs if size == 2 else windows  # a reshape has the quicker gradient

    def mean_pool(self, dims: int) -> Function:
        return lambda x: x.mean(tuple(range(1, 1 + dims)))

    def flatten(self) -> Function:
        return lambda x: jnp.moveaxis(x, -1, 1).reshape(len(x), -1)

    def loss(self, name: str) -> Function:
        return LOSSES[name]

    def zeros(self, *shape: int) -> Any:
        return jnp.zeros(shape, self.dtype)

    def split(self, x: Any, count: int) -> Any:
        return jnp.split(x, count, -1)

    def scan(self, cell: Function, state: Any, xs: Any) -> Any:
        return lax.scan(lambda s, x: (cell(s, x), None), state, xs, unroll=self.alternative())[0]

    def attention(self, *parts: Any, causal: bool) -> Any:
        by_token = (x.swapaxes(1, 2) for x in parts)
        return jax.nn.dot_product_attention(*by_token, is_causal=causal).swapaxes(1, 2)

    def slope(self, function: Function, x: Any) -> Any:
        return jax.grad(lambda x: function(x).sum())(x)

    def runner(self, program: Program) -> Function:
        net = jax.jit(program.net)
        return lambda *batch: program.use(net, *batch).block_until_ready()

    def trainer(self, program: Program) -> Function:
        def loss_of(weights: list[Any], batch: Any) -> Any:
            self.parameters = weights
            return program.use(program.net, *batch).mean()

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def update(weights: list[Any], state: Any, batch: Any) -> Any:
            loss, grads = jax.value_and_grad(loss_of)(weights, batch)
            news = [self.updated(*x, state[0]) for x in zip(weights, grads, state[1], strict=True)]
            return (
                [new[0] for new in news],
                (self.ticked(state[0]), [new[1:] for new in news]),
                loss,
            )

        slots = range(SLOTS[self.case.optimizer])
        state = self.clock(), [[jnp.zeros_like(w) for _ in slots] for w in self.parameters]

        def step(*batch: Any) -> Any:
            nonlocal state
            self.parameters, state, loss = update(self.parameters, state, batch)
            return loss

        return step

    def wait(self, result: Any) -> None:
        jax.block_until_ready((result, self.parameters))

    def fetch(self, array: Any) -> np.ndarray:
        return np.moveaxis(np.asarray(array), -1, 1) if array.ndim == 4 else np.asarray(array)

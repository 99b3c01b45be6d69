"""PyTorch: eager with its fused optimizer, or with the whole step under torch.compile."""

import functools
import itertools
from types import SimpleNamespace
from typing import Any

import models
import torch
from torch.nn import functional
from workloads import LEARNING_RATE


def _lstm(xs: Any, w_in: Any, bias: Any, w_state: Any) -> Any:
    """What `nn.LSTM` calls."""
    state = xs.new_zeros(1, xs.shape[1], w_state.shape[1])
    weights = [w_in, w_state, bias, torch.zeros_like(bias)]
    return torch.lstm(xs, (state, state), weights, True, 1, 0.0, True, False, False)[0]


LIB = SimpleNamespace(
    linear=functional.linear,
    tanh=torch.tanh,
    sigmoid=torch.sigmoid,
    relu=torch.relu,
    gelu=functional.gelu,
    conv=functools.partial(functional.conv2d, padding=1),
    max_pool=lambda x: functional.max_pool2d(x, 2),
    mean_pool=lambda x: x.mean((2, 3)),
    flatten=lambda x: x.flatten(1),
    batch_norm=lambda x, w, b: functional.batch_norm(x, None, None, w, b, training=True),
    layer_norm=lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
    causal_attention=functools.partial(functional.scaled_dot_product_attention, is_causal=True),
    lstm=_lstm,
)


def _tensor(values: Any) -> Any:
    tensor = torch.from_numpy(values).clone()
    return tensor.to(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def _embedding(batches: Any, target: Any, table: Any) -> Any:
    optimizer = torch.optim.SGD([table.requires_grad_()], LEARNING_RATE)
    turns = itertools.cycle(batches.unbind())

    def step() -> Any:
        optimizer.zero_grad()
        loss = ((functional.embedding(next(turns), table, sparse=True) - target) ** 2).sum(1).mean()
        loss.backward()
        optimizer.step()
        return loss

    return step


def _logistic(values: Any, indices: Any, indptr: Any, weight: Any, labels: Any) -> Any:
    optimizer = torch.optim.SGD([weight.requires_grad_()], LEARNING_RATE)

    def step() -> Any:
        optimizer.zero_grad()
        # This is PyTorch's CSR product that has a sparse gradient.
        scores = functional.embedding_bag(
            indices, weight, indptr[:-1], mode="sum", sparse=True, per_sample_weights=values
        )
        loss = functional.binary_cross_entropy_with_logits(scores, labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def _training(network: Any, variant: str, x: Any, labels: Any, *weights: Any) -> Any:
    def loss_of(weights: Any) -> Any:
        return functional.cross_entropy(network(LIB, x, *weights), labels)

    def whole_step() -> Any:
        grads, loss = torch.func.grad_and_value(loss_of)(weights)
        for weight, grad in zip(weights, grads, strict=True):
            weight.sub_(LEARNING_RATE * grad)
        return loss

    if variant == "compiled":
        torch.compiler.reset()
        return torch.compile(whole_step, fullgraph=True, dynamic=False)
    optimizer = torch.optim.SGD([w.requires_grad_() for w in weights], LEARNING_RATE, fused=True)

    def step() -> Any:
        optimizer.zero_grad()
        loss = loss_of(weights)
        loss.backward()
        optimizer.step()
        return loss

    return step


def build(kind: str, variant: str, data: list[Any]) -> Any:
    if kind.startswith("gemm"):
        a, b = models.gemm_operands(kind, *data, torch.tensor)
        return lambda: a @ b
    if kind == "lstm_layer" and variant == "compiled":
        return None  # torch.compile does not take the fused LSTM
    tensors = [_tensor(x) for x in data]
    if kind in ("embedding", "logistic"):
        return (_embedding if kind == "embedding" else _logistic)(*tensors)
    if kind in models.EXPRESSIONS:
        return functools.partial(models.EXPRESSIONS[kind], *tensors)
    if kind in models.LARGE_EXPRESSIONS:
        return functools.partial(models.LARGE_EXPRESSIONS[kind], torch, *tensors)
    if kind in models.NETWORKS:
        return _training(models.NETWORKS[kind], variant, *tensors)
    a, b = (x.requires_grad_() for x in tensors)

    def step() -> Any:
        a.grad = b.grad = None
        models.tape(a, b).backward()
        return a.grad

    return step


def fetch(result: Any) -> Any:
    return result.detach().numpy()

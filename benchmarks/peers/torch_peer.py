"""PyTorch: eager with its fused optimizer, or with the whole step under torch.compile."""

import functools
from types import SimpleNamespace
from typing import Any

import models
import torch
from torch.nn import functional
from workloads import LEARNING_RATE

LIB = SimpleNamespace(
    linear=functional.linear, tanh=torch.tanh, sigmoid=torch.sigmoid, relu=torch.relu
)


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
    tensors = [torch.tensor(x) for x in data]
    if kind in models.EXPRESSIONS:
        return functools.partial(models.EXPRESSIONS[kind], *tensors)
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

"""Count the flops of the matrix products and convolutions in a step of PyTorch's."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from workloads.declaring import Function


def _attention(query: Any, key: Any, causal: bool) -> int:
    return (2 if causal else 4) * query.numel() * key.shape[-2]


#: From an op's result and arguments.
FLOPS = {
    "mm": lambda out, a, b: 2 * out.numel() * a.shape[-1],
    "bmm": lambda out, a, b: 2 * out.numel() * a.shape[-1],
    "addmm": lambda out, bias, a, b: 2 * out.numel() * a.shape[-1],
    "convolution": lambda out, x, weight, *_: 2 * out.numel() * weight[0].numel(),
    "convolution_backward": lambda out, grad, x, weight, *more: (
        2 * grad.numel() * weight[0].numel() * sum(more[-1][:2])
    ),
    "_scaled_dot_product_flash_attention_for_cpu": lambda out, q, k, v, p=0, causal=False: (
        _attention(q, k, causal)
    ),
    "_scaled_dot_product_flash_attention_for_cpu_backward": lambda out, grad, q, k, *more: (
        2 * _attention(q, k, more[-1])
    ),
}


class _Counter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self:
            result = op.decompose(*args, **kwargs or {})
        if result is NotImplemented:
            result = op(*args, **kwargs or {})
            if count := FLOPS.get(op.overloadpacket.__name__):
                self.total += count(result, *args)
        return result


def flops(step: Function) -> int:
    # Without oneDNN, a recurrent layer shows its products.
    torch.backends.mkldnn.enabled = False
    try:
        with _Counter() as counter:
            step()
    finally:
        torch.backends.mkldnn.enabled = True
    return counter.total

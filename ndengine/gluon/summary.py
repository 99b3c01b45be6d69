"""The table that `Block.summary` prints."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

from ndengine.gluon.parameter import Parameter, shape_is_known
from ndengine.optimizer.base import leaves


def _shapes(values: Any) -> str:
    return ", ".join(str(x.shape) for x in leaves(values) if hasattr(x, "shape"))


def _count(parameters: Iterable[Parameter]) -> int:
    return sum(math.prod(p.shape or ()) for p in parameters if shape_is_known(p.shape))


def summarize(net: Any, inputs: Sequence[Any]) -> str:
    """Run `net`, and describe each call of a block other than a plain sequence."""
    rows = [("Layer (type)", "Output Shape", "Param #"), ("Input", _shapes(inputs), "0")]
    used: list[Parameter] = []

    def note(block: Any, args: Any, outputs: Any) -> None:
        own = block._own_parameters().values()
        used.extend(own)
        rows.append((f"{type(block).__name__}-{len(rows) - 1}", _shapes(outputs), str(_count(own))))

    with contextlib.ExitStack() as hooks:
        for block in dict.fromkeys(block for _, block in net._walk()):
            if not hasattr(block, "__getitem__"):
                hooks.enter_context(block.register_forward_hook(note))
        net(*inputs)
    heading, *body = (f"{name:>20}  {shapes:>42} {count:>15}" for name, shapes, count in rows)
    total, unique = _count(used), _count(set(used))
    trainable = _count(p for p in used if p.grad_req != "null")
    lines = [
        *("-" * 80, heading, "=" * 80, *body, "=" * 80),
        "Parameters in forward computation graph, duplicate included",
        f"   Total params: {total}",
        f"   Trainable params: {trainable}",
        f"   Non-trainable params: {total - trainable}",
        f"Shared params in forward computation graph: {total - unique}",
        f"Unique parameters in model: {unique}",
        "-" * 80,
    ]
    return "\n".join(lines)

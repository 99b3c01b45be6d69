"""Optimizer updates, which programs call as `nd.sgd_update(weight, grad, lr=0.1, out=weight)`."""

from __future__ import annotations

from typing import Any

from ndengine.ir.op import REQUIRED, Node
from ndengine.ops import optimizers
from ndengine.ops.classic.table import classic, signed
from ndengine.ops.elementwise import where
from ndengine.ops.families import Composite
from ndengine.ops.math.logic import isfinite
from ndengine.storage.dtypes import FLOAT32

_LIMIT = -1.0  # none


def _update(
    rule: Composite, own: dict[str, float], *, mixed: bool = False, **declaration: Any
) -> None:
    """`own` are the rule's own hyperparameters, with MXNet's defaults and in its order."""
    arrays = rule.inputs[: 2 + len(rule.mutates)]
    numbers = rule.inputs[len(arrays) :]
    attrs: dict[str, Any] = {"lr": ("float", REQUIRED), **own}
    for name, default in ("wd", 0.0), ("rescale_grad", 1.0), *((x, _LIMIT) for x in rule.attrs):
        attrs.setdefault(name, default)
    attrs["lazy_update"] = True  # it matters only with a row-sparse gradient

    def body(*inputs: Node, **given: Any) -> Any:
        lazy, operands = given.pop("lazy_update"), (*inputs, *map(given.pop, numbers))
        results = optimizers.updated(rule, operands, rule.pack(**given), lazy)
        return results if rule.mutates else results[0]

    def with_master(weight: Node, grad: Node, *states: Node, **given: Any) -> list[Node]:
        result = body(states[-1], grad.astype(FLOAT32), *states[:-1], **given)
        new, *moved = [result] if isinstance(result, Node) else result
        return [new.astype(weight.dtype), *moved, new]

    declaration |= {"numbers": numbers}
    classic(rule.name, doc=rule.doc, mutates=rule.mutates, **declaration)(
        signed(body, arrays, attrs)
    )
    if mixed:
        doc = f"`{rule.name}` on weight32, a float32 copy of the weight."
        signed(with_master, (*arrays, "weight32"), attrs)
        classic(f"mp_{rule.name}", doc=doc, mutates=(*rule.mutates, "weight32"), **declaration)(
            with_master
        )


_RENAMED = {"gamma1": "rho", "gamma2": "momentum"}

_update(optimizers.sgd_update, {}, mixed=True)
_update(optimizers.sgd_mom_update, {"momentum": 0.0}, mixed=True)
_update(optimizers.nag_mom_update, {"momentum": 0.0}, mixed=True)
_update(optimizers.signsgd_update, {})
_update(
    optimizers.signum_update,
    {"momentum": 0.0, "wd": 0.0, "rescale_grad": 1.0, "clip_gradient": _LIMIT, "wd_lh": 0.0},
)
_update(optimizers.adam_update, {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8})
_update(optimizers.rmsprop_update, {"rho": 0.95, "epsilon": 1e-8}, renames=_RENAMED)
_update(
    optimizers.rmspropalex_update, {"rho": 0.95, "momentum": 0.9, "epsilon": 1e-8}, renames=_RENAMED
)
_update(optimizers.ftrl_update, {"lamda1": 0.01, "beta": 1.0})


@classic(
    "_adamw_update", "_contrib_adamw_update", mutates=("mean", "var"), numbers=("lr", "wd", "eta")
)
def adamw_update(
    weight: Node, grad: Node, mean: Node, var: Node, rescale_grad: Node, *, lr: float,
    beta1: float = 0.9, beta2: float = 0.999, epsilon: float = 1e-8, wd: float = 0.0, eta: float,
    clip_gradient: float = _LIMIT,
) -> list[Node]:  # fmt: skip
    """Adam with decoupled weight decay. Nothing changes if rescale_grad is 0, infinite or NaN."""
    scale = rescale_grad.reshape(())
    operands = weight, grad, mean, var, lr, wd, scale, beta1, beta2, epsilon, eta
    new = optimizers.updated(optimizers.adamw_update, operands, (clip_gradient,))
    usable = isfinite(scale) & (scale != 0)
    return [where(usable, *pair) for pair in zip(new, (weight, mean, var), strict=True)]

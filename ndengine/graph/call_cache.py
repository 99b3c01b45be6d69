"""A `CachedOp`'s call with its loops unrolled, for a signature that keeps coming back.

It is an inline cache: it checks that everything is as it was, and otherwise takes the general path.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ndengine import imperative
from ndengine.compiler.pycode import PyCode, listed
from ndengine.compiler.variants import Variants
from ndengine.core import inline_cache
from ndengine.core.modes import thread
from ndengine.ir.op import Op
from ndengine.ndarray import NDArray
from ndengine.storage.device import current_device
from ndengine.tracing.guards import Guard

#: Takes the `CachedOp`, which it must not hold, and the positional arguments.
CallCache = Callable[[Any, Sequence[Any]], Any]


def in_general(cached: Any, args: Sequence[Any]) -> Any:
    """The call cache that assumes nothing."""
    return cached.call(args, {})


def build(
    traces: Variants,
    op: Op,
    operands: Sequence[NDArray],
    count: int,
    extras: Sequence[Callable[[], NDArray]],
    guards: Sequence[Guard],
    finish: Callable[[Any], Any] | None,
) -> CallCache:
    """A call cache for calls like the present one, whose first `count` operands are its arguments.

    Each of `extras` makes one of the last operands afresh. `finish` shapes the op's result.
    """
    code = PyCode(thread=thread, device=current_device, op=op, invoke=imperative.invoke)
    # The trace holds this function, and the variants hold the trace.
    matching = code.refer(weakref.proxy(traces))
    modes, names = thread.modes, [f"a{k}" for k in range(count)]
    flags = ("interceptors", "training", "recording", "constraint")
    checks = [f"modes.{flag} is {code.refer(getattr(modes, flag))}" for flag in flags]
    checks.append(f"device() is {code.refer(current_device())}")
    for k, x in enumerate(operands[:count]):
        checks += inline_cache.guards(code, k, x)
    buffers = ", ".join(f"{name}._data" for name in names)
    checks += f"(fit := {matching}.match({buffers}))", "fit[0].op is op"
    checks += [f"{code.refer(read)}() is {code.refer(value)}" for read, value in guards]
    captured = map(code.refer, operands[count : len(operands) - len(extras)])
    given = listed([*names, *captured, *(f"{code.refer(make)}()" for make in extras)])
    hint = code.refer(inline_cache.hint_for((), operands))
    attrs = "(fit[1:],)" if op.sized else "()"
    call = f"cache(operands, {attrs}, {code.refer(NDArray)})"
    call += f" if cache else invoke(op, operands, {attrs})"
    code.add(
        "modes = thread.modes",
        f"try: {inline_cache.unpacking(count, 'args')}; usual = {' and '.join(checks)}",
        "except (LookupError, ValueError, ReferenceError): usual = False",
        "if not usual: return cached.call(args, {})",
        f"operands, cache = {given}, op.inline_caches.get({hint})",
        f"return {code.refer(finish)}({call})" if finish else f"return {call}",
    )
    return code.function("cached", "args")

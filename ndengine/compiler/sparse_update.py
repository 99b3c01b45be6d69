"""Run an elementwise update in place on chosen rows of its operands, as a lazy optimizer does.

The update is compiled for one row. A tile function then calls that kernel for each row in a list.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndengine import settings
from ndengine.codegen.cpu import runtime
from ndengine.codegen.cpu.runtime import Pointer, Step, TileCall
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Function
from ndengine.codegen.target import Target, host
from ndengine.compiler import rewrite
from ndengine.compiler.lowering import Lowering
from ndengine.engine import thread_budget
from ndengine.ir.node import Graph, Node, placeholder
from ndengine.ir.op import Attrs, Op, literal, remember
from ndengine.storage.spec import SCALARS, Spec

#: How many rows ahead to ask for memory.
_AHEAD = 8
#: A call for each row does not pay for shorter ones.
_LEAST_WIDTH = 8
#: Counts of elements.
_GENERATED_FROM, _PARALLEL_FROM = 1 << 12, 1 << 17
_OWN_POINTERS, _OWN_PARAMETERS = 3, 4


def generate(name: str, target: Target) -> list[Function]:
    """Define the tile function. An operand has two strides: by a row's number, and by turn."""
    f = Function(name, 4)
    pointers, parameters, *_ = f.args
    count, chosen, tile = pointers[0][0], pointers[1], pointers[2]
    tiles, kernel, width, operands = (parameters[k] for k in range(_OWN_PARAMETERS))
    strides, moved = parameters + _OWN_PARAMETERS * builder.WORD, f.stack(operands * builder.WORD)
    with f.loop(count * tile // tiles, count * (tile + 1) // tiles) as i:
        row, later = chosen[i], chosen[f.min(i + _AHEAD, count - 1)]
        with f.loop(0, operands) as k:
            start, stride = pointers[k + _OWN_POINTERS], strides[2 * k]
            moved[k] = start + row * stride + i * strides[2 * k + 1]
            with f.loop(0, f.min(stride, 1024), 64) as line:
                f.prefetch(start + later * stride, line)
        f.call("i64", kernel, moved, strides + operands * 2 * builder.WORD, 1, width)
    return [f]


def _build(
    rule: Op, attrs: Attrs, specs: Sequence[Spec], parallel: bool
) -> Callable[..., None] | None:
    """`f(count, chosen, *operands)`, or None if the rule is more than one plain loop.

    `specs` has one row of each matrix. The second operand, the gradient, has just the chosen rows.
    `count` is an array of one int64, and the Python numbers among the operands must be floats.
    """
    inputs, changed = [placeholder(spec) for spec in specs], (0, *rule.mutated)
    result = rule.apply(inputs, attrs)
    targets = [inputs[k] for k in changed]
    stores = list(zip(targets, [result] if isinstance(result, Node) else result, strict=True))
    if any(x.spec.dense() is not value.spec.dense() for x, value in stores):
        return None
    lowering = Lowering(rewrite.primitives(Graph(inputs, [], stores)), native=True, aliases=False)
    group, *others = lowering.groups
    if others or group.head is not None or group.axes is not None:
        return None
    step, *further = lowering.actions[0].steps
    constants = {
        memory: np.array(x.attrs[0].value, x.dtype)
        for x, memory in lowering.memory.items()
        if x.op is literal
    }
    slots = [*(lowering.memory[x] for x in inputs), *constants]
    call, *more = step.calls
    if more or further or step.rows > 1 or {p.memory for p in call.pointers} - {*slots}:
        return None
    pointers = [Pointer(-2), Pointer(-1), Pointer(None, strides=[1, 0, 0])]
    parameters = [tiles := 4 * thread_budget() if parallel else 1]
    parameters += [call.function, step.cols, len(call.pointers)]
    for pointer in call.pointers:
        pointers.append(Pointer(k := slots.index(pointer.memory), pointer.offset))
        parameters += [specs[k].nbytes if k in changed else 0, specs[1].nbytes * (k == 1)]

    def locate(k: int | None) -> tuple[int, int]:
        return (runtime.ZERO_SLOT if k is None else runtime.FIRST_ARGUMENT_SLOT + 2 + k), 0

    whole = TileCall(jit.address("chosen rows", generate), pointers, parameters + call.parameters)
    run = runtime.bind([Step([tiles], 1, 1, 1, 1, parallel, [whole])], locate, 0, long_running=True)

    return lambda *buffers: run(*buffers, *constants.values())


def update(rule: Op, attrs: Attrs, operands: Sequence[Any], chosen: Any) -> bool:
    """Apply `rule` to those rows, which are distinct and in range; or say that it cannot."""
    work, matrices = operands[1].size, (0, 1, *rule.mutated)
    wide = operands[0].ndim > 1 and work >= _LEAST_WIDTH * len(chosen)
    if not wide or work < _GENERATED_FROM or settings.current.kernels == "reference":
        return False
    form: list[Any] = [attrs, "chosen rows", work >= _PARALLEL_FROM, operands[0].shape[1:]]
    buffers = list(operands)
    for k, x in enumerate(operands):
        if k in matrices and x.flags.c_contiguous:
            form.append(x.dtype)
        elif type(x) in (int, float):
            form.append(type(x))
            buffers[k] = float(x)
        else:
            return False
    if (key := tuple(form)) not in rule.plans:
        row = (math.prod(form[3]),)
        specs = [Spec(row, x) if k in matrices else SCALARS[x] for k, x in enumerate(form[4:])]
        remember(rule.plans, key, _build(rule, attrs, specs, form[2]) if host().usable else None)
    if run := rule.plans.get(key):
        run(np.array(len(chosen), np.int64), np.ascontiguousarray(chosen, np.int64), *buffers)
    return bool(run)

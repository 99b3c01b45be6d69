"""A tile function that calls another for each row in a list, as a lazy optimizer needs."""

from __future__ import annotations

from ndengine.codegen.llvm import builder
from ndengine.codegen.llvm.builder import Function
from ndengine.codegen.target import Target

#: How many rows ahead to ask for memory.
_AHEAD = 8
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

"""Index an array by rows that another array lists, once those have been checked."""

from __future__ import annotations

import math

from ndengine.codegen.cpu import pooling, tiling
from ndengine.codegen.cpu.runtime import Pointer, Step, TileCall
from ndengine.codegen.cpu.tiling import FAULT, Operand
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Function
from ndengine.codegen.target import Target
from ndengine.storage import faults
from ndengine.storage.dtypes import INT64
from ndengine.storage.spec import dense_strides

_OUTSIDE = faults.declare("index {} is out of bounds for axis 0 with size {}")
NO_SUCH_ROW = faults.declare("index {} is out of range for a table of {} rows.")


def _generate_check(name: str, target: Target) -> list[Function]:
    """Count negative positions from the end, and record the first that is out of range."""
    f = Function(name, 4)
    pointers, parameters, _, count = f.args
    positions, fault, (size, lowest, message) = (
        pointers[0],
        pointers[1],
        map(parameters.__getitem__, range(3)),
    )
    with f.loop(0, count) as k:
        position = positions[k]
        with f.when((position < lowest) | (position >= size)):
            for field, value in enumerate((message, position, size)):
                f.store(f.convert("sitofp", value, "double"), fault, field * builder.WORD)
            f.give()
        positions[k] = f.select(position < 0, position + size, position)
    return [f]


def checked(indices: Operand, out: Operand, size: int, *, from_end: bool) -> list[Step]:
    """Steps that make a vector of int64 row numbers of some integers, or else fail."""
    shaped = out.window(indices.shape, dense_strides(indices.shape))
    pointers = [Pointer(out.memory, out.offset * out.unit), Pointer(FAULT)]
    parameters = [size, -size, _OUTSIDE] if from_end else [size, 0, NO_SUCH_ROW]
    call = TileCall(jit.address("check rows", _generate_check), pointers, parameters)
    check = Step([], 1, out.shape[0], 1, out.shape[0], False, [call])
    return [*tiling.copy(indices, shaped), check]


def _matrix(x: Operand, leading: int) -> Operand:
    """A contiguous array with its `leading` axes as rows."""
    shape = math.prod(x.shape[:leading]), math.prod(x.shape[leading:])
    return x.window(shape, dense_strides(shape))


def move(table: Operand, values: Operand, indices: Operand, *, adds: bool) -> list[Step]:
    """Steps for `values = table[indices]`, or for `add.at(table, indices, values)`.

    The table is contiguous, and so are the values unless they are a matrix.
    """
    rows = Operand.scratch((math.prod(indices.shape),), INT64)
    is_matrix = len(values.shape) == 2 and len(indices.shape) == 1
    matrices = _matrix(table, 1), values if is_matrix else _matrix(values, len(indices.shape))
    steps = checked(indices, rows, table.shape[0], from_end=True)
    return steps + pooling.move_rows(*matrices, rows, adds=adds, clears=False)

"""The product of a CSR matrix and a dense one: each row is a weighted sum of rows of a table.

The sizes of sparse operands change from call to call, so this kernel reads them from an operand.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ndengine.codegen.cpu import entry, runtime
from ndengine.codegen.cpu.runtime import Pointer, Step, TileCall
from ndengine.codegen.llvm import builder, jit
from ndengine.codegen.llvm.builder import Cell, Function, Reg
from ndengine.codegen.llvm.emit import memory_type
from ndengine.codegen.target import Target, host
from ndengine.engine import thread_budget
from ndengine.storage.dtypes import DType

_OPERANDS = 6


def generate(dtype: DType, vectors: int, name: str, target: Target) -> list[Function]:
    """Define the tile function. It holds `vectors` of a row at once; 0 means a width of one."""
    f = Function(name, 4)
    sizes, indptr, indices, weights, table, out, tile = (f.args[0][k] for k in range(_OPERANDS + 1))
    rows, width, tiles = sizes[0], sizes[1], f.args[1][0]
    element, item = memory_type(dtype), dtype.itemsize
    lanes = target.vector_bytes // item if vectors else 1
    type_, count = builder.vector(lanes, element), max(1, vectors)
    with f.loop(rows * tile // tiles, rows * (tile + 1) // tiles) as row:
        with f.loop(0, width if vectors else 1, lanes * count) as col:
            masks = [
                f.first_lanes(width - col - k * lanes, lanes) if vectors else None
                for k in range(count)
            ]
            sums = [Cell(Reg(f, type_, "zeroinitializer")) for _ in masks]
            with f.loop(indptr[row], indptr[row + 1]) as entry:
                weight = f.splat(f.load(element, weights, entry * item), lanes)
                source = f.pointer(table, (indices[entry] * width + col) * item)
                for k, (total, mask) in enumerate(zip(sums, masks, strict=True)):
                    value = f.load(type_, source, k * lanes * item, mask)
                    total.set(
                        f.call(
                            type_, f"llvm.fma.{builder.mangle(type_)}", weight, value, total.get()
                        )
                    )
            for k, (total, mask) in enumerate(zip(sums, masks, strict=True)):
                f.store(total.get(), out, (row * width + col + k * lanes) * item, mask)
    return [f]


@functools.lru_cache(maxsize=256)
def product(dtype: DType, width: int, parallel: bool) -> Callable[..., None]:
    """`f(sizes, indptr, indices, weights, table, out)`, where `sizes` holds the rows and the width.

    All are contiguous, and the indices are int64 and in range.
    """
    vectors = 0 if width == 1 else min(4, -(-width * dtype.itemsize // host().vector_bytes))
    function = jit.address(
        f"segments {dtype} {vectors}", functools.partial(generate, dtype, vectors)
    )
    tiles = 8 * thread_budget() if parallel else 1
    pointers = [Pointer(runtime.FIRST_ARGUMENT_SLOT + k) for k in range(_OPERANDS)]
    pointers.append(Pointer(runtime.ZERO_SLOT, strides=[1, 0, 0]))  # the tile's number
    step = Step([tiles], 1, 1, 1, 1, parallel, [TileCall(function, pointers, [tiles])])
    return entry.bind([step], lambda slot: (slot, 0), 0, long_running=parallel)


def generate_transposed(dtype: DType, single: bool, name: str, target: Target) -> list[Function]:
    """Define the tile function for the transposed matrix. `single` means a width of one."""
    f = Function(name, 4)
    sizes, indptr, indices, weights, table, out, touched = (f.args[0][k] for k in range(7))
    width, element, item = f.value(1) if single else sizes[1], memory_type(dtype), dtype.itemsize
    lanes = 1 if single else target.vector_bytes // item
    type_ = builder.vector(lanes, element)
    with f.loop(0, sizes[0]) as row, f.loop(indptr[row], indptr[row + 1]) as entry:
        weight, index = f.splat(f.load(element, weights, entry * item), lanes), indices[entry]
        f.store(f.value(1, "i8"), touched, index)
        with f.loop(0, width, lanes) as col:
            mask, place = (
                None if single else f.first_lanes(width - col, lanes),
                (index * width + col) * item,
            )
            terms = (
                f.load(type_, table, (row * width + col) * item, mask),
                f.load(type_, out, place, mask),
            )
            f.store(
                f.call(type_, f"llvm.fma.{builder.mangle(type_)}", weight, *terms), out, place, mask
            )
    return [f]


def _serial(function: int, operands: int) -> Callable[..., None]:
    pointers = [Pointer(runtime.FIRST_ARGUMENT_SLOT + k) for k in range(operands)]
    step = Step([], 1, 1, 1, 1, False, [TileCall(function, pointers, [])])
    return entry.bind([step], lambda slot: (slot, 0), 0, long_running=True)


@functools.cache
def transposed_product(dtype: DType, single: bool) -> Callable[..., None]:
    """`f(sizes, indptr, indices, weights, table, out, touched)`, which adds to `out`.

    It sets the byte in `touched` for each row that it adds to. It adds the same terms in the same
    order as `product` does on the transposed matrix.
    """
    generator = functools.partial(generate_transposed, dtype, single)
    return _serial(jit.address(f"transposed segments {dtype} {single}", generator), _OPERANDS + 1)


def generate_ranking(name: str, target: Target) -> list[Function]:
    """Define the tile function. A label's rank is how many bits are set before its own."""
    f = Function(name, 4)
    sizes, labels, bits, before, distinct, ranks = (f.args[0][k] for k in range(_OPERANDS))

    def bit_of(label: Reg) -> Reg:
        return f.op("i64", f"shl i64 1, {(label & 63).name}")

    with f.loop(0, sizes[0]) as entry:
        label = labels[entry]
        bits[label >> 6] = bits[label >> 6] | bit_of(label)
    total = Cell(f.value(0))
    with f.loop(0, sizes[1]) as word:
        before[word] = total.get()
        total.set(total.get() + f.call("i64", "llvm.ctpop.i64", bits[word]))
    with f.loop(0, sizes[0]) as entry:
        label = labels[entry]
        lower = bits[label >> 6] & (bit_of(label) - 1)
        ranks[entry] = rank = before[label >> 6] + f.call("i64", "llvm.ctpop.i64", lower)
        distinct[rank] = label
    sizes[0] = total.get()
    return [f]


@functools.cache
def _ranking() -> Callable[..., None]:
    return _serial(jit.address("ranking", generate_ranking), _OPERANDS)


def ranked(labels: Any, limit: int) -> tuple[Any, Any]:
    """`unique(labels, return_inverse=True)` without a sort, for int64 labels in `range(limit)`."""
    words = -(-limit // 64)
    sizes, bits = np.array([len(labels), words], np.int64), np.zeros((2, words), np.int64)
    distinct, ranks = np.empty(min(limit, len(labels)), np.int64), np.empty_like(labels)
    _ranking()(sizes, labels, *bits, distinct, ranks)
    return distinct[: sizes[0]], ranks

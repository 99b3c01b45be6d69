"""Launches that read the listed rows of a table, or add to them. Rows out of range are skipped."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from ndengine.codegen import scalar
from ndengine.codegen.cpu.tiling import Operand
from ndengine.codegen.cuda import tiling
from ndengine.codegen.cuda.expressions import bits_of, type_of
from ndengine.codegen.cuda.launches import Kernel, Launch
from ndengine.codegen.cuda.loops import THREADS, Place
from ndengine.storage.dtypes import INT64, DType

#: Each block reads every row number, so more blocks than run at once would only add work.
_MOST_BLOCKS = 1 << 10
#: A grid has this many rows of blocks.
WIDEST = THREADS * 65535


def take(table: Operand, rows: Operand, out: Operand) -> list[Launch]:
    """Launches for `out = table[rows]`."""
    nest = tiling.Nest(out.shape)
    row = scalar.cast(nest.read(rows, [0]), INT64)
    count, step = (nest.counter({}, n[0], INT64) for n in (table.shape, table.strides))
    value = nest.fetch(table, {1: table.strides[1]}, 0, (row >= 0) & (row < count), row * step)
    nest.write(out, [0, 1], value)
    return nest.launches()


@dataclass
class _Sums:
    """Each block owns the rows whose low bits are its number, and each thread a column.

    So the sums need no atomics, and are made in the order of the list, as on the CPU.
    """

    dtype: DType
    numbers: DType
    places: ClassVar[list[Place]] = [Place.FIXED] * 3
    words_per_operand: ClassVar[int] = 4

    def description(self) -> str:
        return repr(self)

    def source(self, name: str) -> str:
        value, bits = type_of(self.dtype), bits_of(self.dtype)
        return f"""\
struct {name}_table {{ i64 at[15]; }};
extern "C" __global__ void {name}(const {name}_table w) {{
__shared__ union {{ u8 each[{THREADS}]; u64 eight[{THREADS // 8}]; }} owned;
const i64 t = threadIdx.x, column = blockIdx.y * (i64){THREADS} + t;
const i64 listed = w.at[12], width = w.at[13], count = w.at[14];
auto at = [&](int k, i64 row) {{
  return ({bits}*)(w.at[k] + row * w.at[k + 2] + column * w.at[k + 3]);
}};
auto row_at = [&](i64 j) {{
  return (i64)as<{type_of(self.numbers)}>(*(const {bits_of(self.numbers)}*)(w.at[4] + j * w.at[6]));
}};
i64 held = -1;
{value} total = 0;
for (i64 first = 0; first < listed; first += {THREADS}) {{
  const i64 mine = first + t < listed ? row_at(first + t) : -1;
  owned.each[t] = 0 <= mine && mine < count && (mine & (gridDim.x - 1)) == blockIdx.x;
  __syncthreads();
  if (column < width) for (int k = 0; k < {THREADS // 8}; k++) {{
    i64 j = first + 8 * k;
    for (u64 flags = owned.eight[k]; flags; flags >>= 8, j++) if (flags & 1) {{
      const i64 row = row_at(j);
      if (row != held) {{
        if (held >= 0) *at(8, held) = as<{bits}>(total);
        held = row, total = as<{value}>(*at(8, row));
      }}
      total += as<{value}>(*at(0, j));
    }}
  }}
  __syncthreads();
}}
if (held >= 0) *at(8, held) = as<{bits}>(total);
}}
"""


def add_up(values: Operand, rows: Operand, out: Operand) -> list[Launch]:
    """Launches that add each row of `values`, in order, to its row of a table of zeros."""
    clearing, (listed, width) = tiling.Nest(out.shape), values.shape
    clearing.write(out, [0, 1], scalar.const(0, out.dtype))
    table: list[int] = []
    for x in (values, rows, out):
        table += [n * x.unit for n in (x.offset, 0, x.strides[0], x.strides[-1])]
    grid = min(_MOST_BLOCKS, 1 << min(listed, out.shape[0]).bit_length() - 1), -(-width // THREADS)
    memories, table = [values.memory, rows.memory, out.memory], [*table, listed, *out.shape[::-1]]
    return [*clearing.launches(), Kernel(_Sums(out.dtype, rows.dtype), memories, table, grid)]

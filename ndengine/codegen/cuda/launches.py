"""Launch a run of kernels one by one, or replay it as a CUDA graph.

A graph has addresses built in, so a run keeps one for each set of buffers that it has met twice.
CuPy's pool hands out the same buffers step after step, so a training loop needs few. Host scalars,
such as a learning rate or a random key, are not built in: a graph reads them from device memory.
"""

from __future__ import annotations

import functools
import hashlib
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from ndengine import settings
from ndengine.codegen.cpu.runtime import FIRST_ARGUMENT_SLOT
from ndengine.codegen.cpu.tiling import Memory
from ndengine.codegen.cuda.expressions import OPTIONS, PRELUDE
from ndengine.codegen.cuda.loops import THREADS, Place
from ndengine.storage import disk_cache
from ndengine.storage import gpu as gpus
from ndengine.storage.gpu import Gpu

#: A run of this many launches is worth a graph.
GRAPH_FROM = 3
_MOST_GRAPHS, _MOST_MISSES = 128, 4096
_SCALARS_AT_ONCE = 32

_SET_SCALARS = f"""\
struct set_scalars_table {{ i64 at[{_SCALARS_AT_ONCE + 1}]; }};
extern "C" __global__ void set_scalars(const set_scalars_table w) {{
((i64*)w.at[0])[threadIdx.x] = w.at[1 + threadIdx.x];
}}
"""

#: The slot and the byte offset of each memory; see `ndengine.codegen.cpu.runtime`.
Locate = Callable[[Memory], tuple[int, int]]
#: Takes each slot's address, each slot's bits if it holds a host scalar, and a stream.
Enqueue = Callable[[Sequence[int], Sequence[int], Any], None]


class Launch(Protocol):
    """Some work for a stream."""

    @property
    def memories(self) -> Sequence[Memory]:
        """What it reads and writes."""

    def bind(self, locate: Locate, gpu: Gpu) -> Enqueue:
        """Do all the preparing that cannot be done while a graph is being recorded."""


_kernels: dict[tuple[Gpu, str], Any] = {}


def _machine_code(text: str) -> bytes:
    """Compile for the current device. `RawKernel` would have subnormal floats flushed to zero."""
    cuda = gpus.cupy().cuda
    identity = text, OPTIONS, cuda.Device().compute_capability, cuda.nvrtc.getVersion()
    name = hashlib.sha256(repr(identity).encode()).hexdigest()
    if (code := disk_cache.load(name)) is None:
        code = cuda.compiler.compile_using_nvrtc(text, OPTIONS)[0]
        disk_cache.save(name, code)
    return code


def _compiled(gpu: Gpu, description: str, name: str, source: Callable[[], str]) -> Any:
    """A kernel, loaded on `gpu`, which is current."""
    if (gpu, description) not in _kernels:
        text = PRELUDE + source()
        settings.report(3, lambda: text)
        module = gpus.cupy().cuda.Module()
        module.load(_machine_code(text))
        _kernels[gpu, description] = module.get_function(name)
    return _kernels[gpu, description]


@functools.cache
def _packer(count: int) -> Callable[[list[int]], Any]:
    """CuPy passes a NumPy array by value if it has one element, so a table is one record."""
    record, pack = np.dtype([("at", np.int64, (count,))]), struct.Struct(f"{count}q").pack
    return lambda words: np.frombuffer(pack(*words), record)


class Form(Protocol):
    """Describes a kernel whose table starts as that of a `Loop` does."""

    @property
    def places(self) -> Sequence[Place]:
        """Where each operand is."""

    @property
    def words_per_operand(self) -> int:
        """How much of the table an operand takes."""

    def description(self) -> str:
        """Text that determines the code."""

    def source(self, name: str) -> str:
        """The kernel, to follow the prelude."""


class Kernel:
    """A launch of a generated kernel. In `table`, each operand's address is still an offset."""

    def __init__(
        self, loop: Form, memories: list[Memory], table: list[int], grid: tuple[int, int]
    ) -> None:
        self.loop, self.memories, self._table, self._grid = loop, memories, table, grid

    def bind(self, locate: Locate, gpu: Gpu) -> Enqueue:
        loop, table, grid = self.loop, list(self._table), self._grid
        kernel = _compiled(gpu, loop.description(), "loop", lambda: loop.source("loop"))
        pack, addressed, scalars = _packer(len(table)), [], []
        for k, memory in enumerate(self.memories):
            (slot, offset), word = locate(memory), k * loop.words_per_operand
            table[word] += offset
            addressed.append((word, slot))
            scalars += [(word + 1, slot)] if loop.places[k] is Place.HOST else []

        def enqueue(addresses: Sequence[int], bits: Sequence[int], stream: Any) -> None:
            words = table.copy()
            for word, slot in addressed:
                words[word] += addresses[slot]
            for word, slot in scalars:
                words[word] = bits[slot]
            kernel(grid, (THREADS,), (pack(words),), stream=stream)

        return enqueue


def _bits(scalar: Any) -> int:
    raw = struct.pack("d", scalar) if type(scalar) is float else scalar.tobytes()
    return int.from_bytes(raw.ljust(8, b"\0"), "little", signed=True)


class Run:
    """Launches as a function of CuPy arrays, Python floats and 0-d NumPy arrays.

    Make it and call it within its `Gpu`. It checks nothing: arguments must match their layouts.
    """

    def __init__(self, launches: Sequence[Launch], locate: Locate, gpu: Gpu) -> None:
        self._gpu = gpu
        self._enqueues = [launch.bind(locate, gpu) for launch in launches]
        on_host = {locate(m)[0] for launch in launches for m in launch.memories if m.on_host}
        self._scalar_slots = sorted(on_host)
        self._scalars: Any = None
        #: None marks buffers that have been met once.
        self._graphs: dict[tuple[int, ...], Any] = {}
        self._recorded = self._misses = 0

    def __call__(self, *args: Any) -> None:
        addresses = [0] * (FIRST_ARGUMENT_SLOT + len(args))
        bits = addresses.copy()
        for slot, x in enumerate(args, FIRST_ARGUMENT_SLOT):
            if type(x) is float or type(x) is np.ndarray:
                bits[slot] = _bits(x)
            else:
                addresses[slot] = x.data.ptr
        with self._gpu.lock:
            graph = self._graph_for(addresses) if len(self._enqueues) >= GRAPH_FROM else None
            if graph is None:
                for enqueue in self._enqueues:
                    enqueue(addresses, bits, self._gpu.compute)
            else:
                self._send([bits[slot] for slot in self._scalar_slots])
                graph.launch(self._gpu.compute)

    def _graph_for(self, addresses: list[int]) -> Any:
        key = tuple(addresses)
        graph = self._graphs.get(key)
        if graph is None and key in self._graphs and self._recorded < _MOST_GRAPHS:
            graph = self._graphs[key] = self._record(addresses.copy())
            self._recorded += 1
        elif graph is None:
            self._graphs[key] = None
            self._misses += 1
            if self._misses == _MOST_MISSES:  # the program has moved on to other buffers
                self._graphs, self._recorded, self._misses = {}, 0, 0
        return graph

    def _record(self, addresses: list[int]) -> Any:
        if self._scalars is None and self._scalar_slots:
            self._scalars = gpus.cupy().empty(len(self._scalar_slots), np.int64)
        for k, slot in enumerate(self._scalar_slots):
            addresses[slot] = self._scalars.data.ptr + 8 * k
        stream = self._gpu.recording
        stream.begin_capture()
        try:
            for enqueue in self._enqueues:
                enqueue(addresses, [0] * len(addresses), stream)
        finally:
            graph = stream.end_capture()
        return graph

    def _send(self, values: list[int]) -> None:
        for start in range(0, len(values), _SCALARS_AT_ONCE):
            part = values[start : start + _SCALARS_AT_ONCE]
            table = [self._scalars.data.ptr + 8 * start, *part]
            table += [0] * (_SCALARS_AT_ONCE - len(part))
            kernel = _compiled(self._gpu, "scalars", "set_scalars", lambda: _SET_SCALARS)
            kernel((1,), (len(part),), (_packer(len(table))(table),), stream=self._gpu.compute)

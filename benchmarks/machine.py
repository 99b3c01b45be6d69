"""The machine's limits: its rate of fused multiply-adds, and its bandwidth at each footprint."""

import ctypes
import os
import platform
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import binding, ir

CORES = sorted(os.sched_getaffinity(0))
#: Enough independent sums to fill two pipelines, and few enough for 16 registers.
_CHAINS = 12
_FOOTPRINTS = [1 << n for n in range(15, 30)]
_PACKAGES = ("numpy", "llvmlite", "torch", "jax", "onnxruntime")
_WORD = ir.IntType(64)


class _Loop:
    """Native code for `loop(address, mask, count)`, which runs `body` `count` times.

    The body maps each of `_CHAINS` vectors to its next value. It is also given a pointer to a
    vector; these advance through memory, and `mask` wraps them round.
    """

    def __init__(self, dtype: str, body: Callable[..., Any]) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features = binding.get_host_cpu_features()
        self.vector_bytes = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
        self.lanes = self.vector_bytes // np.dtype(dtype).itemsize
        vector = ir.VectorType(
            ir.FloatType() if dtype == "float32" else ir.DoubleType(), self.lanes
        )
        module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [vector.as_pointer(), _WORD, _WORD])
        function = ir.Function(module, signature, "loop")
        entry, loop, end = (function.append_basic_block() for _ in range(3))
        (memory, mask, count), b = function.args, ir.IRBuilder(entry)
        homes = [b.gep(memory, [_WORD(k)]) for k in range(_CHAINS)]
        starts = [b.load(home) for home in homes]
        b.branch(loop)
        b.position_at_end(loop)
        turn, chains = b.phi(_WORD), [b.phi(vector) for _ in starts]
        base = b.and_(b.mul(turn, _WORD(_CHAINS)), mask)
        places = [b.gep(memory, [b.add(base, _WORD(k))]) for k in range(_CHAINS)]
        lasts = [body(b, chain, place) for chain, place in zip(chains, places, strict=True)]
        following = b.add(turn, _WORD(1))
        for phi, start, last in zip(
            [turn, *chains], [_WORD(0), *starts], [following, *lasts], strict=True
        ):
            phi.add_incoming(start, entry)
            phi.add_incoming(last, loop)
        b.cbranch(b.icmp_signed("<", following, count), loop, end)
        b.position_at_end(end)
        for last, home in zip(lasts, homes, strict=True):
            b.store(last, home)
        b.ret_void()
        target = binding.Target.from_default_triple().create_target_machine(
            binding.get_host_cpu_name(), features.flatten()
        )
        self.engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), target)
        prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
        self.call = prototype(self.engine.get_function_address("loop"))

    def rate(self, footprint: int, seconds: float) -> float:
        """The most bodies a second that all cores reach, with so many bytes between them."""
        vectors = 1 << (footprint // len(CORES) // self.vector_bytes).bit_length() - 1
        size = (vectors + _CHAINS + 1) * self.vector_bytes
        buffers = [np.full(size, 0, "uint8") for _ in CORES]

        def run(core: int, buffer: np.ndarray) -> None:
            os.sched_setaffinity(0, {core})
            self.call(buffer.ctypes.data + -buffer.ctypes.data % 64, vectors - 1, count)

        best = 0.0
        count = least = max(10**4, vectors // _CHAINS)
        with ThreadPoolExecutor(len(CORES)) as pool:
            for _ in range(6):
                start = time.perf_counter()
                list(pool.map(run, CORES, buffers))
                best = max(best, count / (time.perf_counter() - start))
                count = max(least, int(best * seconds))
        return best * _CHAINS * len(CORES)


def _multiply_add(b: Any, x: Any, place: Any) -> Any:
    return b.fadd(b.fmul(x, x, flags=["contract"]), x, flags=["contract"])


def _read(b: Any, x: Any, place: Any) -> Any:
    return b.fadd(x, b.load(place))


def _rewrite(b: Any, x: Any, place: Any) -> Any:
    b.store(_read(b, x, place), place)
    return x


def _description() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = f"{names[0] if names else platform.machine()} ({binding.get_host_cpu_name()})"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES)
    return f"{len(CORES)} cores of {processor}; Python {platform.python_version()}, {versions}"


def measure() -> dict[str, Any]:
    """Flops a second for each dtype, and bytes a second for each footprint."""
    loops = {dtype: _Loop(dtype, _multiply_add) for dtype in ("float32", "float64")}
    peak = {dtype: 2 * loop.lanes * loop.rate(1 << 15, 0.1) for dtype, loop in loops.items()}
    read, rewrite = _Loop("float32", _read), _Loop("float32", _rewrite)
    rates = [
        read.vector_bytes * max(read.rate(size, 0.015), 2 * rewrite.rate(size, 0.015))
        for size in _FOOTPRINTS
    ]
    # A smaller footprint is never slower, so a dip is noise.
    bandwidth = [(size, max(rates[k:])) for k, size in enumerate(_FOOTPRINTS)]
    return {"description": _description(), "peak": peak, "bandwidth": bandwidth}


def limit(machine: dict[str, Any], work: dict[str, int], dtype: str) -> float:
    """The seconds that the arithmetic or the memory traffic needs, whichever is more."""
    sizes, rates = np.log(machine["bandwidth"]).T
    bandwidth = np.exp(np.interp(np.log(work["footprint"]), sizes, rates))
    return max(work["flops"] / machine["peak"][dtype], work["traffic"] / bandwidth)

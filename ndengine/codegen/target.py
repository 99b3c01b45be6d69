"""The processor that code is generated for."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ndengine import settings
from ndengine.errors import ArgumentError
from ndengine.storage import disk_cache


@dataclass(frozen=True)
class Target:
    """An LLVM triple, processor name and feature list, and what the generators derive from them."""

    triple: str
    cpu: str
    features: str

    def _has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @functools.cached_property
    def is_x86(self) -> bool:
        """Whether this is an x86-64 processor."""
        return self.triple.startswith("x86_64")

    @functools.cached_property
    def vector_bytes(self) -> int:
        """The width of a vector register."""
        return 64 if self._has("avx512f") else 32 if self._has("avx") else 16

    @functools.cached_property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 16 if self.is_x86 and not self._has("avx512f") else 32

    @functools.cached_property
    def usable(self) -> bool:
        """Whether it has the fused multiply-add and float16 conversions that kernels rely on."""
        if self.is_x86:
            return self._has("avx2") and self._has("fma") and self._has("f16c")
        return self.triple.startswith(("aarch64", "arm64"))


@functools.cache
def llvm() -> Any:
    """llvmlite's binding, loaded at first use."""
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def _processor() -> list[str]:
    """What tells this processor from others, where Linux says."""
    try:
        with open("/proc/cpuinfo") as file:
            lines = list(itertools.takewhile(str.strip, file))
    except OSError:
        return []
    return [line for line in lines if line.startswith(("model", "flags", "Features", "CPU part"))]


@functools.cache
def _detected() -> list[str]:
    """LLVM's triple, processor, features and version. It is asked once for each machine."""
    package: Any = importlib.util.find_spec("llvmlite")
    # An emulator may offer less than Linux lists, and NumPy asks the processor itself.
    offered = sys.modules["numpy._core._multiarray_umath"].__cpu_features__
    identity = _processor(), offered, package.origin, os.stat(package.origin).st_mtime_ns
    name = disk_cache.name_for("host", identity)
    if identity[0] and (known := disk_cache.load(name)):
        return known.decode().split("\n")
    binding = llvm()
    found = [binding.get_process_triple(), binding.get_host_cpu_name()]
    found += binding.get_host_cpu_features().flatten(), str(binding.llvm_version_info)
    disk_cache.save(name, "\n".join(found).encode())
    return found


def llvm_version() -> str:
    """The version of the LLVM that compiles kernels."""
    return _detected()[3]


@functools.cache
def host() -> Target:
    """This processor, held to AVX2 if the `cpu` setting says so."""
    target = Target(*_detected()[:3])
    if not settings.current.cpu:
        return target
    if settings.current.cpu != "avx2" or not (target.is_x86 and target.usable):
        raise ArgumentError("settings: NDENGINE_CPU can only be 'avx2', on a processor with AVX2.")
    return Target(target.triple, "x86-64-v3", "+avx,+avx2,+fma,+f16c")


@functools.cache
def cache_bytes(level: int) -> int:
    """The size of one core's second or third cache, where Linux tells; otherwise a modest guess."""
    try:
        text = Path(f"/sys/devices/system/cpu/cpu0/cache/index{level}/size").read_text()
        return int(text.strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return 512 << 10

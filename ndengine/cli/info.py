"""What `python -m ndengine info` says of this installation."""

from __future__ import annotations

import dataclasses
import os
import platform
import re
import tempfile
from importlib import metadata
from pathlib import Path

from threadpoolctl import threadpool_info

from ndengine import engine, settings
from ndengine._utils.text import aligned, printable
from ndengine._utils.version import VERSION
from ndengine.codegen import target
from ndengine.storage import disk_cache
from ndengine.storage.device import num_gpus

Rows = list[tuple[str, str]]

_LIBRARIES = "numpy", "scipy", "llvmlite", "ml_dtypes", "threadpoolctl", "cupy", "mpi4py"
#: CuPy has a distribution for each version of CUDA.
_BUILD = r"(_cuda\w+)?"


def _versions() -> Rows:
    found = {
        str(x.name).lower().replace("-", "_"): x for x in reversed(list(metadata.distributions()))
    }
    rows = [
        ("ndengine", f"{VERSION}, in {os.path.dirname(os.path.dirname(__file__))}"),
        ("Python", f"{platform.python_version()}, on {platform.platform()}"),
    ]
    for library in _LIBRARIES:
        matches = (x for name, x in found.items() if re.fullmatch(library + _BUILD, name))
        rows.append((library, next((x.version for x in matches), "not installed")))
    return [*rows, ("LLVM", ".".join(map(str, target.llvm().llvm_version_info)))]


def _devices() -> Rows:
    host = target.host()
    instructions = "NEON" if not host.is_x86 else "AVX-512" if host.vector_bytes == 64 else "AVX2"
    code = instructions if host.usable else "none for this processor, so NumPy does all the work"
    return [
        ("processor", f"{host.cpu}, {host.triple}"),
        ("generated code", code),
        ("GPUs", str(num_gpus())),
    ]


def _threads() -> Rows:
    engine.limit_blas()
    libraries = (x for x in threadpool_info() if x["user_api"] == "blas")
    return [
        ("budget", f"{engine.thread_budget()}, of {os.cpu_count()} CPUs"),
        *(
            ("BLAS", f"{x['num_threads']}, in {x['internal_api']} {x['version']}")
            for x in libraries
        ),
    ]


def _settings() -> Rows:
    values = dataclasses.asdict(settings.current)
    return [
        (name, "automatic" if name in ("threads", "cpu") and not value else str(value))
        for name, value in values.items()
    ]


def _size(entry: Path) -> int:
    try:
        return entry.stat().st_size
    except FileNotFoundError:  # another process has just renamed or removed it
        return 0


def _cache() -> Rows:
    rows = [("folder", str(settings.current.cache_dir))]
    try:
        folder = Path(disk_cache._folder())
        sizes = list(map(_size, folder.iterdir()))
    except OSError as error:
        return [*rows, ("usable", f"no, so each process compiles for itself: {error}")]
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        verdict = f"only for reading, so new kernels are not kept: {error.strerror}"
    else:
        verdict = "yes"
    size = f"{sum(sizes) / 1e6:.1f} MB"
    return [*rows, ("entries", str(len(sizes))), ("size", size), ("usable", verdict)]


def describe() -> str:
    """Versions, devices, threads, settings and the kernel cache."""
    sections = {
        "Versions": _versions, "Devices": _devices, "Threads": _threads, "Settings": _settings,
        "Kernel cache": _cache,
    }  # fmt: skip
    lines = []
    for title, rows in sections.items():
        lines += [title, *aligned([(name, printable(text)) for name, text in rows()])]
    return "\n".join(lines)

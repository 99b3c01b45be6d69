"""Turn generated IR into callable machine code, once for each description."""

from __future__ import annotations

import functools
import hashlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ndengine import settings
from ndengine._utils import hooks
from ndengine.codegen.llvm import builder, cache
from ndengine.codegen.target import Target, host, llvm

Generator = Callable[[str, Target], Sequence[builder.Function]]

#: How many modules this process has "compiled", and how many it has "loaded" from the disk cache.
counts: Counter[str] = Counter()

_lock = threading.RLock()
_symbols: dict[str, str] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def _new_machine(target: Target) -> Any:
    return (
        llvm()
        .Target.from_triple(target.triple)
        .create_target_machine(cpu=target.cpu, features=target.features, opt=2, jit=True)
    )


_machine = functools.cache(_new_machine)


@functools.cache
def _linker() -> Any:
    linker = llvm().create_mcjit_compiler(llvm().parse_assembly(""), _new_machine(host()))
    # Team threads run this code until the process ends, so Python must never free it.
    linker.close = linker._dispose = lambda: None
    return linker


@functools.cache
def _fingerprint() -> str:
    """Everything besides its description that decides a kernel's code.

    Every generator lies under `codegen`, which a test checks.
    """
    digest = hashlib.sha256(f"{llvm().llvm_version_info} {host()}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def compile_module(functions: Sequence[builder.Function], target: Target) -> bytes:
    """An object file for `target`."""
    binding, machine = llvm(), _machine(target)
    text = builder.module_text(functions)
    settings.report(3, lambda: text)
    with binding.parse_assembly(text) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        # The generators vectorise and hoist by themselves, so LLVM has only to tidy up.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        options = binding.create_pipeline_tuning_options(speed_level=1)
        passes.run(module, binding.create_pass_builder(machine, options))
        return bytes(machine.emit_object(module))


def address(description: str, generate: Generator, suffix: str = "") -> int:
    """The address of a function that `generate(name, target)` defines, called `name + suffix`.

    `description` must determine the code; `generate` runs only if neither cache has it.
    """
    with _lock:
        name = _symbols.get(description)
        if name is None:
            name = "k" + hashlib.sha256((_fingerprint() + description).encode()).hexdigest()[:40]
            with hooks.timed("compiling", "cache look-up"):
                code = cache.load(name)
            counts["compiled" if code is None else "loaded"] += 1
            if code is None:
                with hooks.timed("compiling", "LLVM"):
                    code = compile_module(generate(name, host()), host())
                cache.save(name, code)
            with hooks.timed("compiling", "linking"):
                _linker().add_object_file(llvm().ObjectFileRef.from_data(code))
                _linker().finalize_object()
            _symbols[description] = name
        return _address_of(name + suffix)


@functools.cache
def _address_of(symbol: str) -> int:
    return int(_linker().get_function_address(symbol))

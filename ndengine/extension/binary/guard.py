"""Call a C++ function so that an exception from it is caught, where ctypes would abort.

A guard is a generated function of one pointer, to 64-bit words: the target, then its arguments.
It returns the target's status, or `THREW` after passing the exception's text to `_note`.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from ndengine.codegen.target import llvm

THREW = -(1 << 40)
#: What a guard needs of the C++ runtime.
RUNTIME = "__gxx_personality_v0", "__cxa_begin_catch", "__cxa_end_catch", "_ZTISt9exception"

#: The text of the latest exception. The lock around all calls protects it.
thrown: list[str] = []
_modules: list[Any] = []


def _note(text: bytes | None) -> None:
    thrown[:] = ["not a std::exception" if text is None else text.decode(errors="replace")]


_NOTE = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_note)


def _source(kinds: str, prefix: str) -> str:
    loads, arguments = [], []
    for k, kind in enumerate("p" + kinds):
        loads += [
            f"%at{k} = getelementptr i64, ptr %words, i32 {k}",
            f"%w{k} = load i64, ptr %at{k}",
        ]
        cast, type_ = ("trunc", "i32") if kind == "i" else ("inttoptr", "ptr")
        loads.append(f"%a{k} = {cast} i64 %w{k} to {type_}")
        arguments.append(f"{type_} %a{k}")
    personality, begin, end, exception = (f"@{prefix}{name}" for name in RUNTIME)
    newline = "\n"
    # `what` follows the two destructors in the table of a std::exception's virtual functions.
    return f"""
        declare i32 {personality}(...)
        declare ptr {begin}(ptr)
        declare void {end}()
        declare void @{prefix}note(ptr)
        declare i32 @llvm.eh.typeid.for.p0(ptr)
        {exception} = external global ptr

        define i64 @guard(ptr %words) uwtable personality ptr {personality} {{
            {newline.join(loads)}
            %status = invoke i32 %a0({", ".join(arguments[1:])}) to label %done unwind label %caught
        done:
            %wide = sext i32 %status to i64
            ret i64 %wide
        caught:
            %pad = landingpad {{ ptr, i32 }} catch ptr {exception} catch ptr null
            %raw = extractvalue {{ ptr, i32 }} %pad, 0
            %clause = extractvalue {{ ptr, i32 }} %pad, 1
            %object = call ptr {begin}(ptr %raw)
            %wanted = call i32 @llvm.eh.typeid.for.p0(ptr {exception})
            %is_standard = icmp eq i32 %clause, %wanted
            br i1 %is_standard, label %standard, label %report
        standard:
            %table = load ptr, ptr %object
            %slot = getelementptr ptr, ptr %table, i32 2
            %what = load ptr, ptr %slot
            %said = call ptr %what(ptr %object)
            br label %report
        report:
            %text = phi ptr [%said, %standard], [null, %caught]
            call void @{prefix}note(ptr %text)
            call void {end}()
            ret i64 {THREW}
        }}
    """


@functools.cache
def guard(kinds: str, runtime: tuple[int, ...]) -> Callable[[int], int]:
    """The guard for arguments that are each an "i" (int) or a "p" (pointer).

    `runtime` has the addresses of `RUNTIME`, as the library sees them.
    """
    binding, prefix = llvm(), f"ndengine{len(_modules)}_"
    note = ctypes.cast(_NOTE, ctypes.c_void_p).value
    for name, address in zip((*RUNTIME, "note"), (*runtime, note), strict=True):
        binding.add_symbol(prefix + name, address)
    machine = binding.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    module = binding.create_mcjit_compiler(binding.parse_assembly(_source(kinds, prefix)), machine)
    module.finalize_object()
    module.close = module._dispose = lambda: None  # states are destroyed until the process ends
    _modules.append(module)
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(module.get_function_address("guard"))

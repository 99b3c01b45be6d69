"""Make real built-in functions of generated code, which reads Python's objects as they lie."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndengine.codegen.llvm import builder
from ndengine.codegen.llvm.builder import Reg

# Offsets in an object. A float's value, a tuple's length and an array's data pointer all follow the
# header. NumPy's C API reads the fields of an array inline, so their places are part of its ABI.
PAYLOAD = object.__basicsize__
_TYPE, _ITEMS = PAYLOAD - builder.WORD, tuple.__basicsize__
_NDIM, _SHAPE, _STRIDES = (PAYLOAD + k * builder.WORD for k in (1, 2, 3))
_METH_FASTCALL = 0x80


def type_of(thing: Reg) -> Reg:
    """The address of an object's type."""
    return thing.f.load("i64", thing, _TYPE)


def payload(thing: Reg) -> Reg:
    """An array's data pointer, a tuple's length, or a float's bits."""
    return thing.f.load("i64", thing, PAYLOAD)


def items(sequence: Reg) -> Reg:
    """The address of a tuple's items."""
    return sequence + _ITEMS


def list_items(sequence: Reg) -> Reg:
    """The address of a list's items."""
    return sequence.f.load("i64", sequence, PAYLOAD + builder.WORD)


def has_one_reference(thing: Reg) -> Reg:
    """Whether only one thing refers to an object."""
    return thing.f.load("i32", thing).equals(1)


def layout(array: Reg) -> tuple[Reg, Reg, Reg]:
    """An array's number of axes, and the addresses of its shape and of its strides."""
    f = array.f
    ndim = f.convert("sext", f.load("i32", array, _NDIM), "i64")
    return ndim, f.load("i64", array, _SHAPE), f.load("i64", array, _STRIDES)


class _Table(np.ndarray[Any, Any]):
    """Words, and the objects whose addresses are among them."""

    __slots__ = ("objects",)
    objects: Any


@functools.cache
def _definition(address: int) -> Any:
    label = ctypes.create_string_buffer(b"program")
    definition = (ctypes.c_int64 * 4)(ctypes.addressof(label), address, _METH_FASTCALL, 0)
    # Functions point at both of these until the interpreter is gone.
    ctypes.pythonapi["Py_IncRef"](ctypes.py_object((label, definition)))
    return definition


@functools.cache
def _new_function() -> Any:
    types = ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    return ctypes.PYFUNCTYPE(*types)(("PyCFunction_NewEx", ctypes.pythonapi))


@functools.cache
def array_makers() -> tuple[int, int]:
    """The addresses of `PyArray_NewFromDescr` and `PyArray_SetBaseObject`, from NumPy's C API."""
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_void_p)
    capsule = sys.modules["numpy._core._multiarray_umath"]._ARRAY_API
    table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    return table[94], table[282]


def function(address: int, words: Sequence[int] | Any, *objects: Any) -> Callable[..., Any]:
    """The METH_FASTCALL function at `address`, whose `self` is an array of `words`.

    It keeps `objects` alive.
    """
    table = np.asarray(words, np.int64).view(_Table)
    table.objects = objects
    return _new_function()(_definition(address), table, None)

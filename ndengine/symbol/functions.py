"""The functions of `sym` that are not simply one operator."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ndengine.errors import ArgumentError, DTypeError, MXNetError, blame
from ndengine.graph.infer.types import STORAGE_CODES
from ndengine.graph.json import codec
from ndengine.graph.vertex import Entry, Vertex
from ndengine.ops.classic import TYPE_CODES
from ndengine.storage import dtypes
from ndengine.symbol.building import is_number, scoped_notes
from ndengine.symbol.symbol import Symbol, classic_methods, group, operator_function


def var(
    name: str,
    attr: Mapping[str, str] | None = None,
    shape: Sequence[int] | None = None,
    lr_mult: float | None = None,
    wd_mult: float | None = None,
    dtype: Any = None,
    init: Any = None,
    stype: str | None = None,
    profiler_scope: str | None = None,
    **notes: Any,
) -> Symbol:
    """A named input. Its shape, dtype and storage type are hints for inference.

    Further keywords are notes, and must look like `__this__`.
    """
    if not isinstance(name, str):
        raise DTypeError(f"var: its name must be a string, not {name!r}.")
    if wrong := [key for key in notes if not (key.startswith("__") and key.endswith("__"))]:
        raise ArgumentError(f"var: it has no argument {wrong[0]!r}. A note looks like `__this__`.")
    if stype not in (None, *STORAGE_CODES):
        raise ArgumentError(f"var: stype must be one of {STORAGE_CODES}, not {stype!r}.")
    if dtype is not None:
        dtype = dtypes.as_dtype(dtype).name
        dtype = TYPE_CODES.index(dtype) if dtype in TYPE_CODES else dtype
    notes |= {
        "__shape__": tuple(map(operator.index, shape)) if isinstance(shape, Sequence) else shape,
        "__lr_mult__": lr_mult,
        "__wd_mult__": wd_mult,
        "__dtype__": dtype,
        "__init__": init if init is None or isinstance(init, str) else init.dumps(),
        "__storage_type__": stype and STORAGE_CODES.index(stype),
        "__profiler_scope__": profiler_scope,
    }
    texts = {key: str(value) for key, value in notes.items() if value is not None}
    return Symbol([Entry(Vertex(None, name, notes=scoped_notes(attr, on_op=False) | texts))])


def Group(symbols: Sequence[Symbol]) -> Symbol:
    """One symbol with the outputs of several."""
    return group(symbols)


def _read(source: str, text: str | bytes) -> Symbol:
    try:
        return Symbol(codec.loads(text))
    except MXNetError as error:
        raise blame(source, error) from None


def load_json(json_str: str) -> Symbol:
    """The symbol that `tojson` wrote, here or in any version of MXNet."""
    if not isinstance(json_str, str):
        raise DTypeError(f"load_json: expected a string, got {type(json_str).__name__}.")
    return _read("load_json", json_str)


def load(fname: str | os.PathLike[str]) -> Symbol:
    """The symbol in a JSON file."""
    try:
        with Path(fname).open("rb") as file:
            text = file.read(min(os.fstat(file.fileno()).st_size, codec.MAX_CHARACTERS) + 1)
    except OSError as error:
        raise blame(f"load: {fname}", error) from error
    return _read(f"load: {fname}", text)


def _call(operator_name: str, /, *inputs: Any, **attrs: Any) -> Symbol:
    return operator_function(operator_name, operator_name, Symbol)(*inputs, **attrs)


def zeros(shape: Any, dtype: Any = None, **kwargs: Any) -> Symbol:
    """An array of zeros. A size of 0 is inferred from the ops that use it."""
    return _call("_zeros", shape=shape, dtype=dtypes.as_dtype(dtype), **kwargs)


def ones(shape: Any, dtype: Any = None, **kwargs: Any) -> Symbol:
    """An array of ones."""
    return _call("_ones", shape=shape, dtype=dtypes.as_dtype(dtype), **kwargs)


def full(shape: Any, val: float, dtype: Any = None, **kwargs: Any) -> Symbol:
    """An array of one value."""
    return _call("_full", shape=shape, value=val, dtype=dtypes.as_dtype(dtype), **kwargs)


def eye(N: int, M: int = 0, k: int = 0, dtype: Any = None, **kwargs: Any) -> Symbol:
    """An N by M matrix with ones on diagonal k. With no M, it is square."""
    return _call("_eye", N=N, M=M, k=k, dtype=dtypes.as_dtype(dtype), **kwargs)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    infer_range: bool = False,
    name: str | None = None,
    dtype: Any = None,
) -> Symbol:
    """Evenly spaced values, each repeated."""
    attrs = {"start": start, "stop": stop, "step": step, "repeat": repeat, "name": name}
    return _call("_arange", infer_range=infer_range, dtype=dtypes.as_dtype(dtype), **attrs)


def linspace(
    start: float,
    stop: float,
    num: int,
    endpoint: bool = True,
    name: str | None = None,
    dtype: Any = None,
) -> Symbol:
    """`num` evenly spaced values."""
    attrs = {"start": start, "stop": stop, "num": num, "endpoint": endpoint, "name": name}
    return _call("_linspace", dtype=dtypes.as_dtype(dtype), **attrs)


def _of_two(name: str, on_numbers: Callable[[Any, Any], Any], *reflected: str) -> Any:
    forward, backward = classic_methods(f"_{name.title()}", f"_{name.title()}Scalar", *reflected)

    def function(left: Any, right: Any) -> Any:
        if is_number(left):
            return on_numbers(left, right) if is_number(right) else backward(right, left)
        return forward(left, right)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The elementwise {name} of two symbols or numbers."
    return function


maximum, minimum = _of_two("maximum", max), _of_two("minimum", min)
split_v2 = Symbol.split_v2
hypot = _of_two("hypot", lambda x, y: abs(complex(x, y)))
power = _of_two("power", operator.pow, "_RPowerScalar")

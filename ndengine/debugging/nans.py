"""Raise when an op gives a NaN that it was not given.

Inputs are looked at before the op runs, because an update or a gradient may overwrite them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ndengine._utils.hooks import NaNError, user_line
from ndengine.compiler.plan import Plan
from ndengine.compiler.program import UNNAMED, Program
from ndengine.debugging.lines import located
from ndengine.ops.families import Elementwise
from ndengine.storage import dtypes, gpu
from ndengine.storage.sparse import Sparse

_INPUTS_SHOWN = 6


def _values(buffer: Any) -> Any:
    """The stored values of any buffer, or a number, as a NumPy array."""
    if gpu.owner(buffer):
        return gpu.to_host(buffer)
    return np.asarray(buffer.data if isinstance(buffer, Sparse) else buffer)


def _nans(buffer: Any) -> Any:
    """Where a buffer or a number is NaN."""
    values = _values(buffer)
    inexact = values.dtype.kind != "O" and dtypes.rank(values.dtype) >= 2
    return values != values if inexact else np.False_


def _asks_for_nan(attr: Any) -> bool:
    if isinstance(attr, tuple):
        return any(map(_asks_for_nan, attr))
    return isinstance(attr, float | complex | np.inexact) and attr != attr


def _summary(buffer: Any) -> str:
    values = _values(buffer)
    if not hasattr(buffer, "shape"):
        return repr(buffer)
    text = f"{values.dtype} {buffer.shape}"
    if values.size and values.dtype.kind not in "Oc":
        with np.errstate(all="ignore"):
            least, most = (float(x.reduce(values, None)) for x in (np.fmin, np.fmax))
        text += f" from {least:g} to {most:g}"
    return text


class _Check:
    """One call of an op. An `elementwise` op is excused only where its inputs have NaNs."""

    def __init__(self, name: str, inputs: Sequence[Any], elementwise: bool = False) -> None:
        self.name = name
        elementwise = elementwise and not any(isinstance(x, Sparse) for x in inputs)
        given = (mask if elementwise else mask.any() for mask in map(_nans, inputs))
        self.excused = functools.reduce(np.logical_or, given, np.False_)
        # Infinities are the usual cause, so inputs that have one are never the ones left out.
        self.inputs = list(map(_summary, inputs))
        if len(inputs) > _INPUTS_SHOWN:
            self.inputs.sort(key=lambda text: "inf" not in text)
            self.inputs[_INPUTS_SHOWN:] = [f"{len(inputs) - _INPUTS_SHOWN} more"]

    def failure(self, results: Iterable[Any]) -> NaNError | None:
        """The error for the first result with a NaN of the op's own making."""
        for result in results:
            sparse = isinstance(result, Sparse)
            made = _nans(result) & ~(self.excused.any() if sparse else self.excused)
            if count := np.count_nonzero(made):
                first = tuple(map(int, np.unravel_index(made.argmax(), made.shape)))
                where = f", first at {first}" if bool(first) and (not sparse) else ""
                return NaNError(
                    f"{self.name}: it made NaN in {count} of {made.size} values of a result of"
                    f" shape {result.shape}{where}. Its inputs: {'; '.join(self.inputs) or 'none'}."
                )
        return None


def checked_program(program: Program, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, followed by the check."""
    name, reads = program.name, sorted(program.reads)
    plan = program if isinstance(program, Plan) else None
    # A program with no name is a part of some op's kernel, and that op is checked.
    if name == UNNAMED or (plan and (plan.is_view or _asks_for_nan(plan.call.attrs))):
        return run
    is_gradient, written = plan is None, plan.written if plan else []
    elementwise = plan is not None and isinstance(plan.call.op, Elementwise)

    def checked(*buffers: Any) -> Any:
        check = _Check(name, [buffers[k] for k in reads], elementwise)
        result = run(*buffers)
        outputs = result if isinstance(result, tuple | list) else [result]
        if error := check.failure([*outputs, *(buffers[k] for k in written)]):
            raise error if is_gradient else located(error, user_line())  # the tape has that line
        return result

    return checked

"""Expand an op's declaration into test cases, and run one."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndengine.errors import ArgumentError
from ndengine.imperative import invoke
from ndengine.ir.op import Attrs, Op
from ndengine.numpy import array, ndarray
from ndengine.ops.families import Elementwise
from ndengine.ops.samples import Draw, Sample
from ndengine.storage import random
from ndengine.storage.device import current_device
from ndengine.storage.dtypes import rank
from ndengine.storage.spec import Spec


@dataclass
class Case:
    """One sample of an op, with its floats in `dtype`."""

    op: Op
    label: str
    sample: Sample
    dtype: str
    strided: bool = False
    known: bool = False

    @property
    def attrs(self) -> Attrs:
        """The attributes. An op that places its result does so on the default device."""
        placed = {"device": current_device()} if "device" in self.op.attrs else {}
        return self.op.pack(**placed | self.sample.attrs)

    def __str__(self) -> str:
        return f"{self.op.name}-{self.label}-{self.dtype}" + ("-strided" if self.strided else "")

    def values(self) -> list[Any]:
        """The inputs, as NumPy arrays and Python scalars."""
        rng = np.random.default_rng(zlib.crc32(f"{self.op.name}{self.label}".encode()))

        def value(x: Any) -> Any:
            if isinstance(x, np.ndarray):
                return x.astype(self.dtype) if x.dtype == np.float64 else x.copy()
            if not isinstance(x, Draw):
                return x
            dtype = np.dtype(x.dtype or self.dtype)
            if rank(dtype) >= 2:
                return np.asarray(rng.uniform(x.low, x.high, x.shape)).astype(dtype)
            whole = rng.integers(math.ceil(x.low), math.ceil(x.high), x.shape)
            return np.asarray(whole).astype(dtype)

        return [value(x) for x in self.sample.inputs]

    def operands(self, values: Sequence[Any]) -> list[Any]:
        """The inputs as arrays. A strided one is a transposed view with a step of -2."""

        def operand(x: Any) -> Any:
            if not isinstance(x, np.ndarray):
                return x
            if not self.strided or not x.ndim:
                return array(x, dtype=x.dtype)
            spaced = np.repeat(x.T, 2, axis=0)[::-1]
            return array(spaced, dtype=x.dtype)[::-2].T

        return [operand(x) for x in values]

    def call(self, operands: Sequence[Any]) -> list[Any]:
        """The op's outputs, as a list."""
        random.seed(1)
        result = invoke(self.op, operands, self.attrs, ndarray)
        return result if isinstance(result, list) else [result]

    def run(self) -> list[Any]:
        """The outputs, then the inputs that the op changed, as NumPy arrays."""
        operands = self.operands(self.values())
        outputs = self.call(operands)
        changed = [operands[k - self.op.random] for k in self.op.mutated]
        return [x.asnumpy() for x in (*outputs, *changed)]


def _accepts(op: Elementwise, draws: Sequence[Draw], dtype: str) -> bool:
    try:
        op.dtypes([Spec((), np.dtype(d.dtype or dtype)) for d in draws])
    except TypeError:
        return False
    return True


def _require(condition: Any, op: Op, what: str) -> None:
    if not condition:
        raise ArgumentError(f"{op.name}: to be checked, it needs {what}.")


def _elementwise_cases(op: Elementwise) -> Iterator[Case]:
    draws = [op.samples] * len(op.inputs) if isinstance(op.samples, Draw) else op.samples

    def shaped(*shapes: tuple[int, ...]) -> Sample:
        sizes = [shapes[k % len(shapes)] for k in range(len(draws))]
        return Sample(*(Draw(s, d.low, d.high, d.dtype) for s, d in zip(sizes, draws, strict=True)))

    yield Case(op, "0d", shaped(()), "float32")
    yield Case(op, "empty", shaped((0, 3)), "float32")
    yield Case(op, "ragged", shaped((37,)), "float32")
    yield Case(op, "broadcast", shaped((3, 5), (3, 1), (5,)), "float64")
    yield Case(op, "matrix", shaped((3, 19)), "float32", strided=True)
    for dtype in ("float16", "int32"):
        if _accepts(op, draws, dtype):
            yield Case(op, "ragged", shaped((37,)), dtype)
    _require(op.known, op, "`known` values")
    points = [key if isinstance(key, tuple) else (key,) for key in op.known]
    columns = [np.array(column) for column in zip(*points, strict=True)]
    results = np.array(list(op.known.values()))
    for dtype in ("float32", "float64"):
        yield Case(op, "known", Sample(*columns, expect=lambda *_: results), dtype, known=True)


def cases_of(op: Op) -> Iterator[Case]:
    """The cases that the samples of an op come to."""
    _require(op.samples, op, "samples")
    _require(op.doc, op, "a docstring")
    if isinstance(op, Elementwise) and not isinstance(op.samples, list):
        yield from _elementwise_cases(op)
        return
    witnessed = any(sample.expect for sample in op.samples)
    _require(witnessed or op.random, op, "a sample with `expect`")
    for number, sample in enumerate(op.samples):
        yield from sample_cases(op, number, sample)


def sample_cases(op: Op, number: int, sample: Sample) -> Iterator[Case]:
    """A sample in float64 and in float32. The first sample's float32 inputs are strided."""
    yield Case(op, str(number), sample, "float64")
    if not sample.raises and sample.inputs:
        yield Case(op, str(number), sample, "float32", strided=number == 0)

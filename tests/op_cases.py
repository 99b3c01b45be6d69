"""Expand each registered op's declaration into test cases, and run one."""

import math
import zlib
from dataclasses import dataclass, field

import numpy as np

import ndengine as mx
from ndengine.imperative import invoke
from ndengine.ops.families import Elementwise
from ndengine.ops.node import registry
from ndengine.ops.samples import Draw, Sample
from ndengine.storage.dtypes import rank
from ndengine.storage.spec import Spec


@dataclass
class Case:
    op: object
    label: str
    sample: Sample
    dtype: str
    strided: bool = False
    known: bool = False
    attrs: tuple = field(init=False)

    def __post_init__(self):
        self.attrs = self.op.pack(**self.sample.attrs)

    def __str__(self):
        return f"{self.op.name}-{self.label}-{self.dtype}" + "-strided" * self.strided

    def values(self):
        """The inputs, as NumPy arrays and Python scalars."""
        rng = np.random.default_rng(zlib.crc32(f"{self.op.name}{self.label}".encode()))

        def value(x):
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

    def operands(self, values):
        """The inputs as arrays. A strided one is a transposed view with a step of -2."""

        def operand(x):
            if not isinstance(x, np.ndarray):
                return x
            if not self.strided or not x.ndim:
                return mx.np.array(x, dtype=x.dtype)
            spaced = np.repeat(x.T, 2, axis=0)[::-1]
            return mx.np.array(spaced, dtype=x.dtype)[::-2].T

        return [operand(x) for x in values]

    def call(self, operands):
        """The op's outputs, as a list."""
        mx.random.seed(1)
        result = invoke(self.op, operands, self.attrs, mx.np.ndarray)
        return result if isinstance(result, list) else [result]

    def run(self):
        """The outputs, then the inputs that the op changed, as NumPy arrays."""
        operands = self.operands(self.values())
        outputs = self.call(operands)
        changed = [operands[k - self.op.random] for k in self.op.mutated]
        return [x.asnumpy() for x in (*outputs, *changed)]


def _accepts(op, draws, dtype):
    try:
        op.dtypes([Spec((), np.dtype(d.dtype or dtype)) for d in draws])
    except TypeError:
        return False
    return True


def _elementwise_cases(op):
    draws = [op.samples] * len(op.inputs) if isinstance(op.samples, Draw) else op.samples

    def shaped(*shapes):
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
    assert op.known, f"{op.name} needs `known` values"
    points = [key if isinstance(key, tuple) else (key,) for key in op.known]
    columns = [np.array(column) for column in zip(*points, strict=True)]
    results = np.array(list(op.known.values()))
    for dtype in ("float32", "float64"):
        yield Case(op, "known", Sample(*columns, expect=lambda *_: results), dtype, known=True)


def cases_of(op):
    assert op.samples, f"{op.name} needs samples"
    assert op.doc, f"{op.name} needs a docstring"
    if isinstance(op, Elementwise) and not isinstance(op.samples, list):
        yield from _elementwise_cases(op)
        return
    witnessed = any(sample.expect for sample in op.samples)
    assert witnessed or op.random, f"{op.name} needs a sample with `expect`"
    for number, sample in enumerate(op.samples):
        yield Case(op, str(number), sample, "float64")
        if not sample.raises and sample.inputs:
            yield Case(op, str(number), sample, "float32", strided=number == 0)


def all_cases():
    # MXNet's names are translations onto these ops; test_classic.py compares each with MXNet.
    ops = [op for op in registry.values() if op.samples or not op.name.startswith("nd.")]
    return [case for op in ops for case in cases_of(op)]

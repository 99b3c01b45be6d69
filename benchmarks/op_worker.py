"""One library's side of every_op.py. It reads requests as JSON lines, and answers in kind."""

import contextlib
import functools
import json
import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from op_calls import Function, candidates

#: A tiny program has moved over to generated code after this many calls. Backward calls would take
#: too long to get there, so they are timed on the kernels that they start with.
_WARM_CALLS = 520
#: For tiny inputs, and for large ones.
_ROUND_SECONDS = 3e-4, 2e-3


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _detached(x: Any) -> Any:
    return x.detach() if hasattr(x, "detach") else x


class NumPy:
    """What differs between the libraries."""

    xp: Any = np

    def array(self, values: np.ndarray) -> Any:
        return values.copy()

    def attribute(self, value: Any) -> Any:
        return value

    def functions(self, name: str) -> Iterator[Function]:
        return candidates(name, self.xp)

    def wait(self, result: Any) -> None:
        pass

    def head(self, call: Callable[[], Any]) -> Any:
        """A gradient for the first result. It varies, or else softmax's would be zero."""
        first = np.asarray(_detached(_listed(call())[0]))
        if first.dtype.kind != "f":
            raise NotImplementedError
        return self.array(
            np.resize(np.array([1, 0.5, -1, 2, 0.25, 3, -2], first.dtype), first.shape)
        )

    def backward(self, call: Callable[[], Any], floats: list[Any]) -> Callable[[], Any]:
        """A function that runs `call` and gives the gradients of its first result."""
        raise NotImplementedError


class Torch(NumPy):
    def __init__(self) -> None:
        import torch

        self.xp = torch

    def array(self, values: np.ndarray) -> Any:
        return self.xp.tensor(values)

    def attribute(self, value: Any) -> Any:
        return getattr(self.xp, value.name) if isinstance(value, np.dtype) else value

    def functions(self, name: str) -> Iterator[Function]:
        return candidates(name, self.xp, self.xp.special, self.xp.nn.functional)

    def backward(self, call: Callable[[], Any], floats: list[Any]) -> Callable[[], Any]:
        for x in floats:
            x.requires_grad_()
        head, grad = self.head(call), self.xp.autograd.grad
        return lambda: grad(_listed(call())[0], floats, head)


class Ours(NumPy):
    def __init__(self) -> None:
        import ndengine
        from ndengine.imperative import invoke
        from ndengine.ir.op import registry

        self.mx, self.xp, self.invoke, self.registry = ndengine, ndengine.np, invoke, registry

    def array(self, values: np.ndarray) -> Any:
        return self.xp.array(values, dtype=values.dtype)

    def functions(self, name: str) -> Iterator[Function]:
        # npx has the few ops that NumPy lacks, and others of the same names that do other things.
        yield from candidates(name, self.xp, self.mx.npx)
        if op := self.registry.get(name):
            pack = functools.cache(op.pack)
            yield lambda *inputs, **attrs: self.invoke(op, inputs, pack(**attrs), self.xp.ndarray)

    def wait(self, result: Any) -> None:
        for x in _listed(result):
            if isinstance(x, self.xp.ndarray):
                x.wait_to_read()

    def backward(self, call: Callable[[], Any], floats: list[Any]) -> Callable[[], Any]:
        for x in floats:
            x.attach_grad()
        head, autograd = self.head(call), self.mx.autograd

        def step() -> Any:
            with autograd.record(train_mode=False):
                result = _listed(call())[0]
            return autograd.grad(result, floats, head)

        return step


def _witness(result: Any) -> list[list[float]]:
    """The size of each result, and some of its values."""
    arrays = [np.asarray(_detached(x)) for x in _listed(result)]
    return [[x.size, *np.real(x.flat[:: 1 + x.size // 23]).astype(float).tolist()] for x in arrays]


class Timer:
    """Builds one call at a time, and times it."""

    def __init__(self, library: NumPy) -> None:
        self.library = library

    def _operand(self, x: Any, layout: str) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        if layout == "contiguous" or not x.ndim:
            return self.library.array(x)
        if layout == "transposed" and x.ndim > 1:
            return self.library.array(np.ascontiguousarray(x.mT)).mT
        return self.library.array(np.repeat(x, 2, -1))[..., ::2]

    def build(self, name: str, file: str, layout: str, backward: bool, large: bool) -> Any:
        """Make the first call. None if this library has no function that accepts it."""
        library, self.large = self.library, large
        for function in library.functions(name):
            if not backward:  # a backward request follows its forward one
                self.values, attrs = pickle.loads(Path(file).read_bytes())
                self.attrs = {key: library.attribute(value) for key, value in attrs.items()}
                self.inputs = [self._operand(x, layout) for x in self.values]
            self.call: Callable[[], Any] = functools.partial(function, *self.inputs, **self.attrs)
            with contextlib.suppress(Exception):
                if backward:
                    kinds = [getattr(x, "dtype", None) == np.float32 for x in self.values]
                    floats = [x for x, wanted in zip(self.inputs, kinds, strict=True) if wanted]
                    self.call = library.backward(self.call, floats)
                start = time.perf_counter()
                library.wait(result := self.call())
                first, witness = time.perf_counter() - start, _witness(result)
                if not large:
                    self.time(_WARM_CALLS if isinstance(library, Ours) and not backward else 20)
                elif first < 0.02:  # a large program moves over within a few calls
                    self.time(4)
                each = self.time(1 if large else 5)
                self.calls = max(1 if large else 10, int(_ROUND_SECONDS[large] / each))
                return {"first": first, "witness": witness}
        return None

    def time(self, calls: int = 0) -> float:
        """Seconds for each call. Every large result is waited for, and the last tiny one."""
        call, wait, calls = self.call, self.library.wait, calls or self.calls
        if calls > 1:  # the process has just woken, with cold caches
            wait(call())
        start = time.perf_counter()
        for _ in range(calls - 1):
            if self.large:
                wait(call())
            else:
                call()
        wait(call())
        return (time.perf_counter() - start) / calls


def main() -> None:
    warnings.simplefilter("ignore")
    timer = Timer({"mx": Ours, "torch": Torch, "numpy": NumPy}[os.environ["BENCHMARK_PEER"]]())
    for line in sys.stdin:
        request = json.loads(line)
        print(json.dumps(timer.build(**request) if request else timer.time()), flush=True)


main()

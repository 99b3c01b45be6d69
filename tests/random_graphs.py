"""Random graphs, each with the values that NumPy gives, for finding the compiler's mistakes.

    python tests/random_graphs.py FIRST_SEED COUNT

Inputs are small whole numbers, so most sums are exact in any order and results must be equal. A
value that is not exact carries a bound on its error, and never reaches a discontinuous op.
Buffers lie against unreadable pages, so a kernel that strays ends the process.
"""

import contextlib
import ctypes
import faulthandler
import functools
import math
import mmap
import random
import sys
from dataclasses import dataclass
from unittest import mock

import ml_dtypes
import numpy as np
from scipy import special

import ndengine as mx
from ndengine.compiler.program import Program
from ndengine.graph.cached_op import CachedOp
from ndengine.imperative import invoke
from ndengine.ndarray import wrap
from ndengine.ops.indexing import stored, thaw
from ndengine.ops.node import Graph, placeholder, registry
from ndengine.storage import dtypes, pool
from ndengine.storage.spec import SCALARS, Spec

DTYPES = sorted(set(dtypes.SUPPORTED) - dtypes.COMPLEXES, key=str)
SMALL = (1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33)
#: Both sides of the limits in `tiling`, `loops`, `product_tiling` and `gemm`.
LARGE = (
    37, 47, 48, 49, 63, 64, 65, 127, 128, 129, 255, 256, 257, 300, 511, 513, 1023, 1025, 4095,
    4096, 4097, 16383, 16384, 16385, 33000, 66000,
)  # fmt: skip
MOST_ELEMENTS = 150_000


def guarded(shape, dtype, at_end=True):
    """An array that touches an unreadable page at its end, or at its start."""
    if sys.platform == "win32":
        return np.empty(shape, dtype)
    page, nbytes = mmap.PAGESIZE, math.prod(shape) * np.dtype(dtype).itemsize
    inner = -(-nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    memory[page : page + inner] = 0x55
    for start in (0, page + inner):
        address = ctypes.c_void_p(memory.ctypes.data + start)
        assert _libc().mprotect(address, ctypes.c_size_t(page), 0) == 0
    return np.ndarray(shape, dtype, memory, page + (inner - nbytes) * at_end)


@functools.cache
def _libc():
    return ctypes.CDLL(None)


@contextlib.contextmanager
def guarded_pool(at_end):
    """Generated kernels, whose outputs and temporaries are all guarded."""

    def allocator(shape, dtype):
        return functools.partial(guarded, shape, dtype, at_end)

    with (
        mock.patch.object(pool, "allocator", allocator),
        mock.patch("ndengine.codegen.runtime.MAX_STACK_BYTES", 0),
        mx.settings.override(kernels="generated"),
    ):
        yield


def laid_out(values, strides, at_end=True):
    """A guarded copy of `values` with these strides, in elements."""
    reaches = [max(size - 1, 0) * step for size, step in zip(values.shape, strides, strict=True)]
    memory = guarded((sum(map(abs, reaches)) + 1,), values.dtype, at_end)
    start = -sum(min(reach, 0) for reach in reaches) * values.itemsize
    steps = [step * values.itemsize for step in strides]
    array = np.ndarray(values.shape, values.dtype, memory, start, steps)
    array[...] = values
    return array


@dataclass(eq=False)
class Value:
    node: object
    array: object
    error: float = 0.0

    @property
    def is_float(self):
        return self.node.dtype in dtypes.FLOATS

    @property
    def wide(self):
        return np.asarray(self.array).astype(np.float64)

    @property
    def largest(self):
        return _largest(self.wide)

    @property
    def whole(self):
        return not self.error and np.array_equal(self.wide, np.rint(self.wide), equal_nan=True)


def _largest(array):
    return float(np.abs(array).max(initial=0, where=np.isfinite(array)))


class Unsuitable(Exception):
    """The step that was drawn has no single right answer, or is too large."""


def require(condition):
    if not condition:
        raise Unsuitable


class RandomGraph:
    """`steps` lead from `inputs` to `outputs` and `stores`."""

    def __init__(self, seed):
        self.rng, self.numbers = random.Random(seed), np.random.default_rng(seed)
        rng = self.rng
        self.dtype = rng.choice([dtypes.FLOAT32] * 20 + [dtypes.FLOAT64] * 8 + DTYPES)
        self.special, self.big = rng.random() < 0.15, rng.random() < 0.6
        self.inputs, self.values, self.steps = [], [], []
        self.values.append(self.new_input(self.shape()))
        kinds = [self.unary, self.binary, self.binary, self.reduce, self.view]
        kinds += rng.choices(
            [self.cast, self.select, self.reduce, self.view, self.rows, self.smooth, self.join,
             self.update, self.product, self.product, self.binary], k=6,
        )  # fmt: skip
        for _ in range(rng.choice([2, 4, 6, 10, 16])):
            with contextlib.suppress(Unsuitable), np.errstate(all="ignore"):
                rng.choice(kinds)(self.recent())
        self.outputs = [self.values[-1], *rng.choices(self.values, k=rng.choice([0, 1, 1, 2, 4]))]
        self.stores = {}
        for target in self.inputs if rng.random() < 0.4 else ():
            spec = target.node.spec
            fitting = [
                x for x in self.values if (x.node.shape, x.node.dtype) == (spec.shape, spec.dtype)
            ]
            if fitting and not spec.weak and not spec.overlapping and rng.random() < 0.7:
                self.stores[target] = rng.choice(fitting)
        if self.stores and rng.random() < 0.3:
            self.outputs = self.outputs[1:]

    # Choosing operands

    def size(self, others):
        sizes = LARGE if self.big and self.rng.random() < 0.6 else SMALL
        return self.rng.choice([n for n in sizes if n * others <= MOST_ELEMENTS] or [1])

    def shape(self):
        shape = []
        for _ in range(self.rng.choice([1, 2, 2, 2, 2, 3, 3, 4])):
            shape.append(self.size(math.prod(shape)) if self.rng.random() < 0.995 else 0)
        return tuple(self.rng.sample(shape, len(shape)))

    def strides(self, shape):
        rng, order = self.rng, list(range(len(shape)))[::-1]
        if rng.random() < 0.5:
            return None
        if rng.random() < 0.6:
            rng.shuffle(order)
        strides, step = [0] * len(shape), 1
        for axis in order:
            factor = rng.choice([1] * 10 + [-1, -1, 2, -2, 0])
            strides[axis] = step * factor
            step = step * (abs(factor) * shape[axis] or 1) + rng.choice([0, 0, 0, 3])
        return tuple(strides)

    def new_input(self, shape, dtype=None):
        require(math.prod(shape) <= 2 * MOST_ELEMENTS)
        dtype = dtype or (self.dtype if self.rng.random() < 0.93 else self.rng.choice(DTYPES))
        spec = Spec(shape, dtype, mx.cpu(), self.strides(shape))
        values = np.asarray(self.numbers.integers(-3 * (dtype.kind not in "ub"), 4, shape), float)
        if self.special and dtype in dtypes.FLOATS and values.size:
            values.flat[self.numbers.integers(0, values.size, 3)] = self.rng.choices(
                [np.nan, np.inf, -np.inf, -0.0], k=3
            )
        self.inputs.append(Value(placeholder(spec), laid_out(values.astype(dtype), spec.strides)))
        return self.inputs[-1]

    def recent(self):
        return self.values[-1] if self.rng.random() < 0.6 else self.rng.choice(self.values)

    def partner(self, shape, scalars=True):
        """A value that broadcasts with `shape`."""
        rng, roll = self.rng, self.rng.random()
        if roll < 0.15 and scalars:
            number = rng.choice([0, 1, 2, 3, 0.5, -1.0, 2.5])
            if rng.random() < 0.5:
                return number
            self.inputs.append(Value(placeholder(SCALARS[type(number)]), number))
            return self.inputs[-1]
        fitting = [x for x in self.values if _broadcasts(x.node.shape, shape)]
        if roll < 0.65 and fitting:
            return rng.choice(fitting)
        sizes = [n if rng.random() < 0.7 else 1 for n in shape]
        self.values.insert(0, self.new_input(tuple(sizes[rng.choice([0, 0, 0, 1]) :])))
        return self.values[0]

    def apply(self, name, operands, expect, error=0.0, exact=True, **attrs):
        """Add a step. `expect(dtype, *arrays)` gives its value, to within `error` and rounding."""
        op = registry[name]
        attrs = op.pack(**attrs)
        try:
            node = op.apply([getattr(x, "node", x) for x in operands], attrs)
        except TypeError:
            raise Unsuitable from None
        require(node.size <= 2 * MOST_ELEMENTS)
        array = expect(node.dtype, *(getattr(x, "array", x) for x in operands))
        value = Value(node, np.asarray(array).astype(node.dtype))
        assert value.array.shape == node.shape
        if error or not exact or any(getattr(x, "error", 0) for x in operands):
            require(value.is_float and not self.special and np.isfinite(value.wide).all())
            value.error = error + 8 * float(ml_dtypes.finfo(node.dtype).eps) * value.largest + 1e-30
            require(value.error < 0.05 * (1 + value.largest) and value.largest < 30_000)
        self.steps.append((op, operands, attrs, value))
        self.values.append(value)
        return value

    # The kinds of step

    def unary(self, x):
        name = self.rng.choice(["negative", "absolute", "relu", "copy", "sign", "floor", "square"])
        require(not x.error or name not in ("sign", "floor", "square"))
        function = (lambda a: np.where(a <= 0, 0, a)) if name == "relu" else getattr(np, name)
        self.apply(name, [x], lambda dtype, a: function(a), x.error)

    def binary(self, x):
        rng = self.rng
        y = self.partner(x.node.shape)
        operands = rng.sample([x, y], 2)
        name = rng.choice(
            ["add", "subtract", "multiply"] * 3
            + ["maximum", "minimum", "divide", "less", "equal", "bitwise_xor", "floor_divide"]
        )
        error = x.error + getattr(y, "error", 0)
        if name == "multiply":
            error *= 1 + max(x.largest, getattr(y, "largest", 3))
        require(not error or name in ("add", "subtract", "multiply", "maximum", "minimum"))
        if "divide" in name:  # the sign of a zero that came from a maximum or a sum is not fixed
            require(np.all(getattr(operands[1], "array", operands[1]) != 0))
        comparing = name in ("less", "equal")
        if comparing:
            require(all(v.whole and v.largest < 256 for v in operands if isinstance(v, Value)))

        def expect(dtype, *arrays):
            return getattr(np, name)(
                *(np.asarray(a).astype(float if comparing else dtype) for a in arrays)
            )

        self.apply(name, operands, expect, error)

    def select(self, x):
        condition, y = self.partner(x.node.shape, False), self.partner(x.node.shape)
        require(
            not condition.error
            and _broadcasts(condition.node.shape, np.shape(getattr(y, "array", y)))
        )
        self.apply(
            "where",
            [condition, x, y],
            lambda dtype, c, a, b: np.where(c != 0, a.astype(dtype), np.asarray(b).astype(dtype)),
            x.error + getattr(y, "error", 0),
        )

    def cast(self, x):
        dtype = self.rng.choice(DTYPES)
        if x.is_float and dtype.kind in "iu":
            require(
                ((x.wide >= np.iinfo(dtype).min) & (x.wide < min(np.iinfo(dtype).max, 2**30))).all()
            )
        self.apply("cast", [x], lambda dtype, a: a, x.error, dtype=dtype)

    def smooth(self, x):
        require(x.is_float and x.largest < 20)
        name, function, slope = self.rng.choice(
            [("tanh", np.tanh, 1), ("sin", np.sin, 1), ("exp", np.exp, math.exp(x.largest + 1))]
        )
        self.apply(name, [x], lambda *_: function(x.wide), slope * x.error, exact=False)

    def axes(self, x):
        rng, ndim = self.rng, x.node.ndim
        require(ndim)
        if rng.random() < 0.4:
            return (ndim - 1,)
        return tuple(sorted(rng.sample(range(ndim), rng.randint(1, ndim))))

    def sum_error(self, x, bound, whole):
        """The error of a float sum whose terms' magnitudes add up to `bound`."""
        info = ml_dtypes.finfo(dtypes.widened(x.node.dtype))
        return 0 if whole and bound * info.eps < 1 else 300 * float(info.eps) * bound + 1e-30

    def reduce(self, x, axes=None, keepdims=None):
        rng = self.rng
        name = rng.choice(["sum", "sum", "sum", "max", "max", "min", "mean", "any", "all", "prod"])
        options = {"axis": axes or self.axes(x), "keepdims": keepdims or rng.random() < 0.5}
        terms = math.prod(x.node.shape[k] for k in options["axis"])
        require(terms or name in ("sum", "any", "all", "prod"))
        array, error = x.wide if x.is_float else x.array, x.error
        if name in ("sum", "mean") and x.is_float:
            bound = _largest(np.abs(np.nan_to_num(array, posinf=0, neginf=0)).sum(**options))
            error = terms * error + self.sum_error(x, bound, x.whole)
            error /= terms if name == "mean" else 1
        elif name == "prod" and x.is_float:
            require(x.whole and (x.largest <= 1 or (terms < 9 and x.largest <= 3)))
        require(name != "mean" or x.largest < 1e6)
        result = getattr(np, name)(array, **options)
        return self.apply(name, [x], lambda *_: result, error, name != "mean", **options)

    def rows(self, x):
        """Use a reduction's result on its own operand, as normalisation does."""
        axes = self.axes(x)
        if self.rng.random() < 0.4:
            require(x.is_float and x.node.size and x.largest < 50)
            name = self.rng.choice(["softmax", "log_softmax"])
            result = getattr(special, name)(x.wide, axes[0])
            error = 4 * x.error + self.sum_error(x, 1 + x.largest / 9, False) / 4
            self.apply(name, [x], lambda *_: result, error, axis=axes[0])
            return
        for _ in range(self.rng.randint(1, 2)):
            folded = self.reduce(x, axes, True)
            x = self.apply(
                "subtract",
                [x, folded],
                lambda dtype, a, b: a.astype(dtype) - b.astype(dtype),
                x.error + folded.error,
            )

    def key(self, shape):
        def part(size):
            if size and self.rng.random() < 0.15:
                return self.rng.randrange(size)
            ends = [None, None, None, 1, -1, size // 2]
            step = self.rng.choice([None, None, None, -1, 2, -2, 3])
            return (*self.rng.choices(ends, k=2), step) if size > 2 else (None, None, step)

        key = tuple(map(part, shape))
        require(np.broadcast_to(0, shape)[thaw(key)].size or self.rng.random() < 0.05)
        return key

    def view(self, x):
        rng, shape = self.rng, x.node.shape
        name = rng.choice(["index", "index", "transpose", "transpose", "reshape", "broadcast_to"])
        if name == "index":
            attrs = {"key": self.key(shape)}
            result = x.array[thaw(attrs["key"])]
        elif name == "transpose":
            attrs = {"axes": tuple(rng.sample(range(len(shape)), len(shape)))}
            result = x.array.transpose(attrs["axes"])
        elif name == "reshape":
            cut = rng.randint(0, len(shape))
            merged = math.prod(shape[:cut]), math.prod(shape[cut:])
            attrs = {"shape": rng.choice([merged, shape[::-1], (*shape[:cut], 1, *shape[cut:])])}
            result = x.array.reshape(attrs["shape"])
        else:
            sizes = [rng.choice(SMALL) if n == 1 else n for n in shape]
            attrs = {"shape": (*[rng.choice(SMALL)] * rng.randint(0, 1), *sizes)}
            result = np.broadcast_to(x.array, attrs["shape"])
        self.apply(name, [x], lambda *_: result, x.error, **attrs)

    def join(self, x):
        rng, shape = self.rng, x.node.shape
        require(shape)
        axis = rng.randrange(len(shape))
        alike = [y for y in self.values if y.node.shape == shape]
        other = self.new_input((*shape[:axis], rng.choice(SMALL), *shape[axis + 1 :]))
        parts = rng.sample([x, other, rng.choice(alike)], rng.randint(2, 3))
        self.apply(
            "concatenate",
            parts,
            lambda dtype, *arrays: np.concatenate([a.astype(dtype) for a in arrays], axis),
            max(part.error for part in parts),
            axis=axis,
        )

    def update(self, x):
        key = self.key(x.node.shape)
        part = x.array[thaw(key)]
        if self.rng.random() < 0.4:  # from the array itself
            source = tuple(p if type(p) is tuple else 0 for p in key)
            y = self.apply("index", [x], lambda _, a: a[thaw(source)], x.error, key=source)
            if self.rng.random() < 0.5:
                self.unary(y)
            y = self.values[-1]
        else:
            y = self.partner(part.shape, False)
        require(np.broadcast_shapes(y.node.shape, part.shape) == part.shape)
        require(x.is_float or not y.is_float)

        def expect(dtype, a, b):
            result = a.copy()
            result[thaw(key)] = b.astype(dtype)
            return result

        self.apply("index_update", [x, y], expect, max(x.error, y.error), key=key)

    def product(self, x):
        rng, shape = self.rng, x.node.shape
        require(shape and x.node.dtype in dtypes.FLOATS)
        batch = tuple(rng.choice([n, n, 1]) for n in shape[:-2])[rng.choice([0, 0, 1, 2]) :]
        if len(shape) <= 2 and rng.random() < 0.15:
            batch = (rng.choice(SMALL),)
        left = rng.random() < 0.6 or len(shape) == 1
        inner = shape[-1] if left else shape[-2]
        outer = self.size(max(inner * math.prod(batch), x.node.size // max(inner, 1)))
        require(x.node.size * outer * math.prod(batch[len(shape[:-2]) :]) < 3e7)
        wanted = (*batch, inner, outer) if left else (*batch, outer, inner)
        alike = [y for y in self.values if y.node.ndim == 2 and y.node.shape[not left] == inner]
        y = (
            rng.choice(alike)
            if alike and rng.random() < 0.3
            else self.new_input(wanted, x.node.dtype)
        )
        require(
            y.node.dtype == x.node.dtype
            and x.node.size * y.node.size < 3e7 * inner * math.prod(batch)
        )
        a, b = (x, y) if left else (y, x)
        error = inner * (a.error * (b.largest + b.error) + b.error * a.largest)
        error += self.sum_error(x, inner * a.largest * b.largest, a.whole and b.whole)
        self.apply("matmul", [a, b], lambda *_: a.wide @ b.wide, error)
        for _ in range(rng.randint(0, 2)):
            rng.choice([self.unary, self.binary])(self.values[-1])

    # Running it

    def graph(self):
        stores = [(t.node, stored.body(t.node, x.node)) for t, x in self.stores.items()]
        return Graph([x.node for x in self.inputs], [x.node for x in self.outputs], stores)

    def buffers(self, at_end=True):
        return [
            x.array if x.node.spec.weak else laid_out(x.array, x.node.spec.strides, at_end)
            for x in self.inputs
        ]

    def check(self, how, outputs, inputs):
        pairs = [
            *zip(outputs, self.outputs, strict=True),
            *zip(inputs, (self.stores.get(x, x) for x in self.inputs), strict=True),
        ]
        for number, (got, want) in enumerate(pairs):
            got, label = np.asarray(got), f"{how}: value {number} of\n{self.graph()}"
            assert (got.shape, got.dtype) == (want.node.shape, want.node.dtype), label
            if want.is_float:
                got = got.astype(np.float64)
                right = (got == want.wide) | (abs(got - want.wide) <= want.error)
                right |= np.isnan(got) & np.isnan(want.wide)
            else:
                right = got == want.array
            if not right.all():
                place = tuple(np.argwhere(~right)[0].tolist())
                expected = np.asarray(want.array)[place]
                raise AssertionError(
                    f"{(~right).sum()} wrong; at {place}, {got[place]} and not {expected}. {label}"
                )

    def run_program(self, how, *, aliases, given, at_end=True):
        program, buffers = Program(self.graph(), aliases=aliases), self.buffers(at_end)
        outs = [guarded(x.node.shape, x.node.dtype, at_end) for x in self.outputs if given]
        outputs = program.run(*buffers, *outs)
        self.check(how, outs or outputs, buffers)
        for k, output in enumerate(outputs):
            others = [*buffers, *(x for j, x in enumerate(outputs) if j != k and not aliases)]
            assert not program.owned[k] or not any(np.may_share_memory(output, x) for x in others)
            assert Spec.of(output, None) is program.specs[k].on(None), how

    def run_on_arrays(self, how, wrapper):
        arrays = [
            buffer if x.node.spec.weak else wrap(mx.np.ndarray, buffer, x.node.spec)
            for x, buffer in zip(self.inputs, self.buffers(), strict=True)
        ]
        given = dict(zip(self.inputs, arrays, strict=True))

        def function():
            known = dict(given)
            for op, operands, attrs, value in self.steps:
                known[value] = invoke(op, [known.get(x, x) for x in operands], attrs)
            outputs = [known[x].copy() if self.stores else known[x] for x in self.outputs]
            for target, value in [(t, known[x].copy()) for t, x in self.stores.items()]:
                known[target][...] = value
            return outputs

        self.check(how, wrapper(function)(), arrays)


def _broadcasts(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))


def check_seed(seed):
    """Run one graph in several ways, and compare each with NumPy."""
    graph = RandomGraph(seed)
    aliases = seed % 3 == 0 and not graph.stores
    with np.errstate(all="ignore"):
        with mx.settings.override(kernels="reference"):
            graph.run_program("reference", aliases=aliases, given=seed % 3 == 1)
        with guarded_pool(at_end=seed % 2):
            graph.run_program("generated", aliases=aliases, given=seed % 3 == 1, at_end=seed % 2)
        with mx.settings.override(kernels="generated"):
            graph.run_on_arrays("cached op", CachedOp)


if __name__ == "__main__":
    faulthandler.enable()
    first, count = map(int, sys.argv[1:])
    failed = 0
    for seed in range(first, first + count):
        print("seed", seed, flush=True)
        try:
            check_seed(seed)
        except Exception as error:
            failed += 1
            sys.excepthook(type(error), error, error.__traceback__)
    sys.exit(failed > 0)

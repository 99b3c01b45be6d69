"""Random graphs, each with the values that NumPy gives, for finding the compiler's mistakes.

Inputs are small whole numbers, so most sums are exact in any order and results must be equal. A
value that is not exact carries a bound on its error, and never reaches a discontinuous op.
"""

import contextlib
import math
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from guard_pages import laid_out
from scipy import special

import ndengine as mx
from ndengine.ir.graph import Graph
from ndengine.ir.op import placeholder, registry
from ndengine.ops.array.indexing import stored, thaw
from ndengine.storage import dtypes
from ndengine.storage.spec import SCALARS, Spec

FLOATS = [np.dtype(kind) for kind in (ml_dtypes.bfloat16, "float16", "float32", "float64")]
DTYPES = [dtypes.BOOL, *sorted(dtypes.INTEGERS, key=str), *FLOATS]
SMALL = (1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 32, 33)
#: Both sides of the limits in `tiling`, `loops`, `product_tiling` and `gemm`.
LARGE = (
    37, 47, 48, 49, 63, 64, 65, 127, 128, 129, 255, 256, 257, 300, 511, 513, 1023, 1025, 4095,
    4096, 4097, 16383, 16384, 16385, 33000, 66000,
)  # fmt: skip
MOST_ELEMENTS = 150_000
KINKED = ("absolute", "relu", "maximum", "minimum", "max", "min")


@dataclass(eq=False)
class Value:
    node: object
    array: object
    error: float = 0.0

    @property
    def is_float(self):
        return self.node.dtype in FLOATS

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
        #: Some derivative jumps at a value that is not exact, so gradients cannot be compared.
        self.kinked = False
        kinds = [self.unary, self.binary, self.binary, self.reduce, self.view]
        kinds += rng.choices(
            [self.cast, self.select, self.reduce, self.view, self.rows, self.smooth, self.join,
             self.update, self.product, self.product, self.binary, self.recur], k=6,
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
        if self.special and dtype in FLOATS and values.size:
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
            self.kinked |= name in KINKED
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
        require(name != "floor_divide" or x.node.dtype != dtypes.BOOL)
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
        if self.rng.random() < 0.15:
            key = tuple((None, None, self.rng.choice([None, -1])) for _ in shape)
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
            y = self.rng.choice([x, y, y])
            if self.rng.random() < 0.3:
                self.unary(y)
                y = self.values[-1]
        else:
            y = self.partner(part.shape, False)
        require(_broadcasts(y.node.shape, part.shape))
        require(np.broadcast_shapes(y.node.shape, part.shape) == part.shape)
        require(x.is_float or not y.is_float)

        def expect(dtype, a, b):
            result = a.copy()
            result[thaw(key)] = b.astype(dtype)
            return result

        self.apply("index_update", [x, y], expect, max(x.error, y.error), key=key)

    def product(self, x):
        rng, shape = self.rng, x.node.shape
        require(shape and x.node.dtype in FLOATS)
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

    def recur(self, _):
        """An unrolled recurrent net, whose rows are now and then not independent."""
        rng, dtype = self.rng, self.dtype
        require(dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and not self.special)
        length, rows = rng.randint(2, 5), rng.choice([2, 11, 12, 13, 18, 32, 50])
        units, gates = rng.choice([5, 16, 18, 32, 64, 70]), rng.choice([1, 1, 2])
        shape, time_axis = [rows, gates * units], rng.randrange(2)
        shape.insert(time_axis, length + rng.randrange(2))
        sequence, bias = self.new_input(tuple(shape), dtype), self.new_input((shape[-1],), dtype)
        weight, state = (
            self.new_input((units, gates * units), dtype),
            self.new_input((rows, units), dtype),
        )
        self.values += [weight, state]

        def exact(name, *operands):
            return self.apply(name, operands, lambda _, *xs: getattr(np, name)(*xs))

        def part(x, *key):
            return self.apply("index", [x], lambda _, a: a[thaw(key)], key=key)

        whole, states = (None, None, None), []
        for t in range(length):
            now = part(sequence, *[whole] * time_axis, t)
            state = exact("add", exact("add", exact("matmul", state, weight), bias), now)
            if gates == 2:
                first, second = (part(state, whole, (k, k + units, None)) for k in (0, units))
                state = exact("subtract", first, second)
            match rng.randrange(14):
                case 0:
                    state = exact("add", state, part(state, (None, None, -1)))
                case 1:
                    state = exact("add", state, part(state, rng.randrange(rows)))
                case 2:
                    ends = [part(state, (1, None, None)), part(state, (0, 1, None))]
                    state = self.apply("concatenate", ends, lambda _, *xs: np.concatenate(xs))
                case 3 | 4:
                    options = {"axis": rng.randrange(2), "keepdims": True}
                    top = self.apply("max", [state], lambda _, a, o=options: a.max(**o), **options)
                    state = exact("subtract", state, top)
                case 5 if rows == units:
                    state = exact("add", state, self.apply("transpose", [state], lambda _, a: a.T))
            state = exact("maximum", exact("minimum", state, 9), -9)
            states.append(state)
        name, axis = rng.choice(["concatenate", "stack"]), rng.randrange(2)
        self.apply(name, states, lambda _, *xs: getattr(np, name)(xs, axis), axis=axis)

    def graph(self):
        stores = [(t.node, stored.body(t.node, x.node)) for t, x in self.stores.items()]
        return Graph([x.node for x in self.inputs], [x.node for x in self.outputs], stores)


def _broadcasts(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))

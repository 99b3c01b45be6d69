"""The generated elementary functions, against NumPy and SciPy at a higher precision."""

import functools
import itertools

import numpy as np
import pytest
import scipy.special

from ndengine.codegen import scalar
from ndengine.codegen.cpu import entry, runtime
from ndengine.codegen.cpu.loops import Access, Loop
from ndengine.codegen.llvm import jit
from ndengine.codegen.target import Target, host
from ndengine.ir.op import registry

pytestmark = pytest.mark.skipif(not host().usable, reason="this processor runs no generated code")
each_dtype = pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)

MAX_ULP = {
    "exp": 2, "expm1": 2.5, "log": 2, "log1p": 2, "tanh": 3, "erf": 2.5, "sin": 2.5, "cos": 2.5,
    "power": 1.5, "exp2": 1.5, "log10": 1, "cbrt": 1, "atan2": 2.5, "hypot": 1.5, "fmod": 0,
}  # fmt: skip
BINARY = ["power", "atan2", "hypot", "fmod"]
UNARY = [name for name in MAX_ULP if name not in BINARY]
COUNT = 20_000


def make_loop(function, dtype, arity):
    result = function(*(scalar.operand(k, dtype) for k in range(arity)))
    return Loop([Access.UNIT] * (arity + 1), [(arity, result)])


def run(function, *arrays):
    dtype, size, operands = arrays[0].dtype, arrays[0].size, len(arrays) + 1
    call = runtime.TileCall(
        make_loop(function, dtype, len(arrays)).address(),
        [runtime.Pointer(k) for k in range(operands)],
        [0, dtype.itemsize] * operands,
    )
    step = runtime.Step([], 1, size, 1, size, False, [call])
    program = entry.bind(
        [step], lambda k: (runtime.FIRST_ARGUMENT_SLOT + k, 0), 0, long_running=False
    )
    out = np.empty(size, dtype)
    program(*map(np.ascontiguousarray, arrays), out)
    return out


def long_erf(x):
    """SciPy has no long double erf. This series has only positive terms, so nothing cancels."""
    x = np.clip(x, -6.5, 6.5)
    square, total = x * x, np.ones_like(x)
    for k in range(140, 0, -1):
        total = 1 + total * square / (k + 0.5)
    return x * total * np.exp(-square) / np.sqrt(np.arctan(x.dtype.type(1)))


def reference(name, *arrays):
    single = arrays[0].dtype == np.float32
    if not single and np.finfo(np.longdouble).nmant <= 52:
        pytest.skip("long double is no more precise than float64 here")
    erf = scipy.special.erf if single else long_erf
    function = erf if name == "erf" else getattr(np, name)
    return function(*(a.astype(np.float64 if single else np.longdouble) for a in arrays))


def ulp_errors(got, exact):
    """Infinite where a NaN, an infinity or a sign is wrong."""
    info, rounded = np.finfo(got.dtype), exact.astype(got.dtype)
    exponent = np.frexp(np.maximum(abs(exact), info.smallest_normal))[1]
    errors = np.ldexp(abs(got - exact), info.nmant + 1 - exponent)
    errors = np.where(np.isfinite(got) & np.isfinite(rounded), errors, np.inf)
    errors[np.isinf(rounded) & (got == rounded)] = 0
    errors[np.signbit(got) != np.signbit(rounded)] = np.inf
    errors[np.isnan(got) & np.isnan(rounded)] = 0
    return errors


def check(name, *arrays):
    got, exact = run(getattr(scalar, name), *arrays), reference(name, *arrays)
    errors = ulp_errors(got, exact)
    k = errors.argmax()
    assert errors[k] <= MAX_ULP[name], (
        f"{name}{tuple(a[k] for a in arrays)} gave {got[k]!r}, not {exact[k]!r}"
    )


def random_bits(rng, dtype):
    values = np.frombuffer(rng.bytes(COUNT * dtype.itemsize), dtype)
    return np.where(np.isnan(values), np.nan, values)  # signalling NaNs have no agreed behaviour


def with_neighbours(values, dtype):
    bits = np.array(values, dtype).view(f"i{dtype.itemsize}")
    return (bits[:, None] + np.arange(-4, 5, dtype=bits.dtype)).ravel().view(dtype)


def special_values(dtype):
    info = np.finfo(dtype)
    odd = 2.0 ** (info.nmant + 1) - 1
    sizes = [0, info.smallest_subnormal, info.smallest_normal, 0.5, 1 - info.epsneg, 1]
    sizes += [1 + info.eps, 2, 2.5, 3, odd / 2, odd, odd + 1, 1e9, info.max, np.inf, np.nan]
    return np.array([*sizes, *(-size for size in sizes)], dtype)


@pytest.fixture(autouse=True)
def _quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@each_dtype
@pytest.mark.parametrize("name", UNARY)
def test_accuracy(name, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    spans = [0.01, 1, 7, 25, 1.5 * np.log(info.max)]
    parts = [random_bits(rng, dtype), *(rng.uniform(-span, span, COUNT) for span in spans)]
    parts.append(1 + rng.uniform(-0.5, 0.5, COUNT))
    parts.append(2 ** rng.uniform(-60, 60, COUNT))
    parts.append(info.smallest_normal * rng.uniform(-4, 4, COUNT // 10))
    edges = [info.max, info.smallest_normal, info.smallest_subnormal]
    parts.append(with_neighbours([*np.log(edges), -1, 1], dtype))
    check(name, np.concatenate(parts, dtype=dtype))


@each_dtype
@pytest.mark.parametrize("name", UNARY)
def test_special_values(name, dtype):
    check(name, special_values(dtype))
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype)
    expected = (scipy.special.erf if name == "erf" else getattr(np, name))(x)
    np.testing.assert_array_equal(run(getattr(scalar, name), x), expected)


@each_dtype
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_by_one(name, dtype):
    assert abs(run(getattr(scalar, name), np.linspace(-25, 25, 200_001, dtype=dtype))).max() <= 1


@each_dtype
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_near_multiples_of_half_pi(name, dtype):
    turns = np.rint(2 ** np.random.default_rng(1).uniform(0, 45, COUNT // 4))
    check(name, with_neighbours(turns * (np.pi / 2), dtype))


@each_dtype
def test_power_accuracy(dtype):
    rng, info = np.random.default_rng(2), np.finfo(dtype)
    check("power", random_bits(rng, dtype), random_bits(rng, dtype))
    negative = rng.uniform(-10, 0, COUNT).astype(dtype)
    check("power", negative, rng.integers(-50, 50, COUNT).astype(dtype))
    near_one = 1 + rng.uniform(-1, 1, COUNT) * 2 ** rng.uniform(-info.nmant, 0, COUNT)
    for base in (abs(random_bits(rng, dtype)), rng.uniform(0.5, 2, COUNT), near_one):
        # These exponents spread the results from underflow to overflow.
        y = rng.uniform(-1.2, 1.1, COUNT) * np.log(info.max) / np.log(base)
        check("power", base.astype(dtype), y.astype(dtype))


def pairs(dtype):
    rng = np.random.default_rng(3)
    special = np.array(list(itertools.product(special_values(dtype), repeat=2))).T
    divisor = rng.uniform(-3, 3, COUNT)
    parts = [
        special,
        [random_bits(rng, dtype), random_bits(rng, dtype)],
        rng.uniform(-9, 9, (2, COUNT)),
        [divisor * rng.integers(-(10**6), 10**6, COUNT), divisor],  # quotients near whole numbers
        rng.uniform(-1, 1, (2, COUNT)) * np.finfo(dtype).smallest_normal,
    ]
    return np.concatenate(parts, 1, dtype=dtype)


@each_dtype
@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two(name, dtype):
    check(name, *pairs(dtype))


@each_dtype
@pytest.mark.parametrize("name", ["floor_divide", "remainder", "nextafter"])
def test_exact_ops_have_the_bits_of_numpy(name, dtype):
    x, y = pairs(dtype)
    got = run(functools.partial(registry[name].scalar, scalar), x, y)
    assert not ulp_errors(got, getattr(np, name)(x, y)).any()


@each_dtype
@pytest.mark.parametrize("name", ["arcsin", "arccos"])
def test_inverse_sine_and_cosine(name, dtype):
    x = np.concatenate([np.linspace(-1, 1, COUNT), special_values(dtype)], dtype=dtype)
    got = run(functools.partial(registry[name].scalar, scalar), x)
    assert ulp_errors(got, reference(name, x)).max() <= 3


@each_dtype
def test_whole_logarithms_and_roots_are_exact(dtype):
    n = np.arange(11, dtype=dtype)
    np.testing.assert_array_equal(run(scalar.log10, (10 ** np.arange(11)).astype(dtype)), n)
    np.testing.assert_array_equal(run(scalar.exp2, n - 5), np.ldexp(1, np.arange(-5, 6)))
    n = np.arange(-250, 250, dtype=dtype)
    np.testing.assert_array_equal(run(scalar.cbrt, n * n * n), n)


@each_dtype
def test_power_is_exact_for_whole_results(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-300, 301) for y in range(54) if abs(x**y) <= limit]
    cases += [(x * x, 0.5, x) for x in range(4096)]
    x, y, expected = np.array(cases, dtype).T
    np.testing.assert_array_equal(run(scalar.power, x, y), expected)


def test_rarely_shares_values_with_what_follows():
    def function(x):
        square = x * x
        return scalar.rarely(x > 40, square, x) + square

    x = np.arange(50, dtype=np.float32)
    np.testing.assert_array_equal(run(function, x), np.where(x > 40, x * x, x) + x * x)


def test_the_measure_of_error():
    exact = np.array([1, 1, 0, 0, np.inf, np.nan, 1])
    got = np.array([1, 1 + 2**-21, 2**-149, -0.0, np.inf, np.nan, np.nan], np.float32)
    assert ulp_errors(got, exact).tolist() == [0, 4, 1, np.inf, 0, 0, np.inf]


@each_dtype
@pytest.mark.parametrize(
    "target",
    [
        Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
        Target("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx,+avx2,+fma,+f16c"),
    ],
    ids=["neon", "avx2"],
)
def test_compiles_for_other_processors(target, dtype):
    def everything(x):
        return scalar.power(x, functools.reduce(lambda y, f: getattr(scalar, f)(y), UNARY, x))

    assert jit.compile_module(make_loop(everything, dtype, 1).generate("kernel", target), target)

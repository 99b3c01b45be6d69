"""Elementary functions of float32 and float64, built from the operations in `scalar`.

Each is within 3 ulp over the whole range of its dtype, subnormals included, and gives C99's results
for NaN, infinities and signed zeros. Nothing branches, except that `sin`, `cos` and `fmod` hand a
vector that holds a huge argument to the C library.

Each function reduces its argument to a short interval, where a minimax polynomial P takes over.
benchmarks/fit_polynomials.py prints the coefficients, lowest power first. With z = r^2:

    exp       exp(r)      = 1 + r P(r)                    |r| <= ln 2
    expm1     expm1(r)    = r + z P(r)                    |r| <= ln 2 / 2
    log       2 atanh(r)  = 2 r + r z P(z)                |r| <= (sqrt 2 - 1) / (sqrt 2 + 1)
    long_log  2 atanh(r)  = 2 r + r z (2 / 3 + z P(z))    the same
    erf       -ln erfc(r) = r + r P(r)                    0 <= r <= erf_limit
    sin       sin(r)      = r + r z P(z)                  |r| <= 1.01 pi / 4
    cos       cos(r)      = 1 + z P(z)                    the same
    atan      atan(r)     = r + r z P(z)                  0 <= r <= 1
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ndengine.codegen import scalar as s
from ndengine.codegen.scalar import Expr, fma, where
from ndengine.storage.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType

_Floats = tuple[float, ...]


@dataclass(frozen=True)
class _Table:
    """What differs between the dtypes."""

    integer: DType
    fraction_bits: int
    bias: int
    # From these on, tanh and erf round to 1.
    tanh_limit: float
    erf_limit: float
    # Up to this, `half_pi` has enough bits and the reduced angle stays inside its interval.
    angle_limit: float
    # Constants as sums of floats, the largest first.
    ln2: _Floats
    log10_e: _Floats
    two_thirds: _Floats
    half_pi: _Floats
    # Polynomials.
    exp: _Floats
    expm1: _Floats
    log: _Floats
    long_log: _Floats
    erf: _Floats
    sin: _Floats
    cos: _Floats
    atan: _Floats

    @property
    def exp_limit(self) -> float:
        """The logarithm of 4^bias, which is far beyond overflow."""
        return 2 * self.bias * math.log(2)


_SINGLE = _Table(
    integer=INT32,
    fraction_bits=23,
    bias=127,
    tanh_limit=10.0,
    erf_limit=4.0,
    angle_limit=2.0**17,
    ln2=(0.6931472, -1.9046542e-09),
    log10_e=(0.4342945, -1.010305e-08),
    two_thirds=(0.6666667, -1.9868216e-08),
    half_pi=(1.5707964, -4.371139e-08, -1.7151245e-15),
    exp=(  # error 0.097 eps
        1.0, 0.5000005, 0.16666572,
        0.04166056, 0.008337042, 0.001411447,
        0.0001955227,
    ),
    expm1=(  # error 0.11 eps
        0.49999997, 0.16666543, 0.0416672,
        0.0083665205, 0.0013882518,
    ),
    log=(  # error 0.0068 eps
        0.66666776, 0.39977533, 0.29872,
    ),
    long_log=(  # error 7.1e-05 eps
        0.40000153, 0.28547123, 0.2341882,
    ),
    erf=(  # error 0.3 eps
        0.12837921, 0.63661647, 0.10281441,
        -0.019321723, 0.00020572732, 0.0012517377,
        -0.0003809972, 4.0707422e-05,
    ),
    sin=(  # error 0.034 eps
        -0.16666654, 0.008332113, -0.00019508741,
    ),
    cos=(  # error 0.00059 eps
        -0.5, 0.041666616, -0.001388659,
        2.4375067e-05,
    ),
    atan=(  # error 0.14 eps
        -0.33333153, 0.19993773, -0.1421106,
        0.10666025, -0.07552257, 0.043212365,
        -0.016368236, 0.0029207685,
    ),
)  # fmt: skip
_DOUBLE = _Table(
    integer=INT64,
    fraction_bits=52,
    bias=1023,
    tanh_limit=20.0,
    erf_limit=6.0,
    angle_limit=2.0**40,
    ln2=(0.6931471805599453, 2.3190468138462996e-17),
    log10_e=(0.4342944819032518, 1.098319650216765e-17),
    two_thirds=(0.6666666666666666, 3.700743415417188e-17),
    half_pi=(1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
    exp=(  # error 0.04 eps
        0.9999999999999999, 0.499999999999999, 0.16666666666667157,
        0.041666666666709554, 0.008333333333247608, 0.0013888888882936368,
        0.00019841269903015665, 2.480159107809517e-05, 2.7557298347453875e-06,
        2.7556113531718425e-07, 2.505527366777116e-08, 2.1065340061011032e-09,
        1.5926909674685786e-10,
    ),
    expm1=(  # error 0.0012 eps
        0.5, 0.16666666666666677, 0.04166666666666651,
        0.00833333333332169, 0.0013888888888962377, 0.00019841269885968775,
        2.4801587172524193e-05, 2.7557244371778678e-06, 2.7557402659124797e-07,
        2.510897959515939e-08, 2.087532340434691e-09,
    ),
    log=(  # error 0.0056 eps
        0.6666666666666734, 0.39999999999413965, 0.2857142874256129,
        0.22222198553916228, 0.18183565399028034, 0.15314021353175536,
        0.14796258652536134,
    ),
    long_log=(  # error 5e-05 eps
        0.40000000000002256, 0.2857142857009842, 0.22222222520131876,
        0.18181784348516988, 0.15386758202583056, 0.1325679713351122,
        0.13196522951428835,
    ),
    erf=(  # error 0.097 eps
        0.12837916709551256, 0.6366197723675909, 0.10277260330131527,
        -0.019128446993091144, -0.00020919485396101229, 0.001696207670109769,
        -0.0005901324311641272, 2.590450265531709e-05, 6.442046607228998e-05,
        -2.957565828709898e-05, 3.169659758126071e-06, 3.1329755867565686e-06,
        -2.0372012785648654e-06, 5.70642584698008e-07, -1.1714624655936566e-08,
        -6.573032977343723e-08, 3.4583580626475016e-08, -1.0772957778557491e-08,
        2.3604208506642842e-09, -3.760541497874513e-10, 4.301561446276729e-11,
        -3.364146342533517e-12, 1.614757995277235e-13, -3.591905708116171e-15,
    ),
    sin=(  # error 0.019 eps
        -0.16666666666666627, 0.00833333333332094, -0.00019841269828619072,
        2.7557313276082526e-06, -2.505069248249173e-08, 1.5892962072862957e-10,
    ),
    cos=(  # error 0.00021 eps
        -0.5, 0.04166666666666644, -0.0013888888888859143,
        2.4801587282625422e-05, -2.755731273716385e-07, 2.087553395313375e-09,
        -1.1350903171724197e-11,
    ),
    atan=(  # error 0.021 eps
        -0.3333333333333307, 0.1999999999995147, -0.14285714282575665,
        0.11111111007041134, -0.09090907003236601, 0.07692279841967431,
        -0.06666404078181432, 0.058805279311847224, -0.05253519050149127,
        0.04722323844619395, -0.04219183090168355, 0.0366419928617888,
        -0.029903985338659917, 0.02198500600690397, -0.01390070136924527,
        0.007196601740922783, -0.0028849685544594457, 0.0008313393527883665,
        -0.00015216462270524906, 1.3225448915220177e-05,
    ),
)  # fmt: skip
_TABLES = {FLOAT32: _SINGLE, FLOAT64: _DOUBLE}


def polynomial(x: Expr, coefficients: _Floats) -> Expr:
    """Its value at `x`, given the coefficients from the lowest power up."""
    total = s.const(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _at_most(x: Expr, limit: float) -> Expr:
    """Like `s.minimum`, it keeps NaN, but in this form it is one instruction on x86."""
    return where(x > limit, limit, x)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return _at_most(where(x < low, low, x), high)


def _nearest_multiple(x: Expr, step: float, offset: int) -> tuple[Expr, Expr]:
    """The whole number n nearest to x / step, and an integer whose low bits are n + offset."""
    t = _TABLES[x.dtype]
    # Floats of this size are one apart, so the addition does the rounding.
    shifter = 1.5 * 2.0**t.fraction_bits + offset
    shifted = fma(x, 1 / step, shifter)
    return shifted - shifter, s.bitcast(shifted, t.integer)


def _power_of_two(biased: Expr, dtype: DType) -> Expr:
    """2^(biased - bias), from the low bits of an integer. It is 0.0 where they are all zero."""
    return s.bitcast(biased << _TABLES[dtype].fraction_bits, dtype)


def _subtract_multiple(x: Expr, n: Expr, parts: _Floats) -> Expr:
    for part in parts:
        x = fma(n, -part, x)
    return x


# Exponentials


def exp(x: Expr) -> Expr:
    """e^x, as e^r 2^n 2^n."""
    t = _TABLES[x.dtype]
    # Scaling twice reaches both the subnormals and infinity. At the lower limit the scale is
    # exactly zero, so a masked logit causes no underflow, which is slow on some processors.
    x = _clamp(x, -t.exp_limit, t.exp_limit)
    n, biased = _nearest_multiple(x, math.log(4), t.bias)
    r = _subtract_multiple(x, n, tuple(2 * part for part in t.ln2))
    scale = _power_of_two(biased, x.dtype)
    return fma(r, polynomial(r, t.exp), 1) * scale * scale


def _scaled_expm1(x: Expr, ln2: _Floats, exponent: int = 0) -> Expr:
    """(e^x - 1) 2^exponent, provided that e^x 2^exponent is well inside the normal range."""
    t = _TABLES[x.dtype]
    n, biased = _nearest_multiple(x, math.log(2), t.bias + exponent)
    r = _subtract_multiple(x, n, ln2)
    scale = _power_of_two(biased, x.dtype)
    return fma(fma(r * r, polynomial(r, t.expm1), r), scale, scale - 2.0**exponent)


def expm1(x: Expr) -> Expr:
    """e^x - 1."""
    t = _TABLES[x.dtype]
    # Half of the result is found first, because 2^n overflows a little before e^x does.
    half = _scaled_expm1(_clamp(x, -64, (t.bias + 1.25) * math.log(2)), t.ln2, -1)
    return where(s.abs(x) < 2.0 ** -(t.fraction_bits + 1), x, half + half)


def tanh(x: Expr) -> Expr:
    """The hyperbolic tangent, as expm1(2x) / (expm1(2x) + 2)."""
    t = _TABLES[x.dtype]
    a = _at_most(s.abs(x), t.tanh_limit)
    # One part of ln 2 is enough: the function flattens faster than the reduction's error grows.
    grown = _scaled_expm1(a + a, t.ln2[:1])
    return s.copysign(grown / (grown + 2), x)


def erf(x: Expr) -> Expr:
    """The error function, as -expm1(ln erfc(x)): one formula that suits both ends of the range."""
    t = _TABLES[x.dtype]
    a = _at_most(s.abs(x), t.erf_limit)
    log_erfc = -fma(a, polynomial(a, t.erf), a)
    return s.copysign(_scaled_expm1(log_erfc, t.ln2[:1]), x)


# Logarithms


def _split_normal(x: Expr) -> tuple[Expr, Expr]:
    """An integer n and a float f such that x = 2^n (1 + f) and 1 / sqrt 2 <= 1 + f < sqrt 2."""
    t = _TABLES[x.dtype]
    bits = s.bitcast(x, t.integer)
    lowest = np.array(math.sqrt(0.5), x.dtype).view(t.integer).item()
    n = (bits - lowest) >> t.fraction_bits
    return n, s.bitcast(bits - (n << t.fraction_bits), x.dtype) - 1


def _to_float(n: Expr, dtype: DType) -> Expr:
    """Convert a small integer. AVX2 has no vector conversion from 64 bits."""
    return s.cast(s.cast(n, INT32), dtype)


def _split(x: Expr) -> tuple[Expr, Expr]:
    """Like `_split_normal`, but x may be subnormal and n is a float."""
    t = _TABLES[x.dtype]
    subnormal = x < 2.0 ** (1 - t.bias)
    exponent, f = _split_normal(where(subnormal, x * 2.0**t.fraction_bits, x))
    n = _to_float(exponent, x.dtype)
    return where(subnormal, n - t.fraction_bits, n), f


def _log_of_parts(n: Expr, f: Expr) -> Expr:
    """ln(2^n (1 + f)), using ln(1 + f) = 2 atanh(r) for r = f / (2 + f)."""
    t = _TABLES[f.dtype]
    r = f / (f + 2)
    z = r * r
    # Since 2r = f - rf, the leading term can be f, which carries no error from the division.
    return fma(n, t.ln2[0], fma(r, fma(z, polynomial(z, t.log), -f), f))


def _with_log_limits(x: Expr, result: Expr) -> Expr:
    """`result` where x is positive and finite, and ln x elsewhere."""
    not_positive = where(x == 0, s.const(-math.inf, x.dtype), math.nan)
    return where(x <= 0, not_positive, where(x < math.inf, result, x))


def log(x: Expr) -> Expr:
    """The natural logarithm."""
    return _with_log_limits(x, _log_of_parts(*_split(x)))


def log1p(x: Expr) -> Expr:
    """ln(1 + x)."""
    t = _TABLES[x.dtype]
    total = x + 1
    lost = x - (total - 1)
    n, f = _split_normal(total)
    # 2^-n can be out of range, but nothing was lost that matters by then.
    f = where(n < t.bias, fma(lost, _power_of_two(t.bias - n, x.dtype), f), f)
    return where(x == 0, x, _with_log_limits(total, _log_of_parts(_to_float(n, x.dtype), f)))


# Sine and cosine


def _reduced_angle(x: Expr, quarter_turns: int) -> tuple[Expr, Expr, Expr]:
    """The quadrant of x + quarter_turns pi / 2, and the sine and cosine of what is left."""
    t = _TABLES[x.dtype]
    n, quadrant = _nearest_multiple(x, math.pi / 2, quarter_turns)
    r = _subtract_multiple(x, n, t.half_pi)
    z = r * r
    return quadrant, fma(r * z, polynomial(z, t.sin), r), fma(z, polynomial(z, t.cos), 1)


def _shifted_sin(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns pi / 2), for |x| up to `angle_limit`."""
    quadrant, sine, cosine = _reduced_angle(x, quarter_turns)
    value = where((quadrant & 1) == 0, sine, cosine)
    return where((quadrant & 2) == 0, value, -value)


def sin(x: Expr) -> Expr:
    """The sine."""
    huge = s.abs(x) > _TABLES[x.dtype].angle_limit
    return s.rarely(huge, s.c_sin(x), where(x == 0, x, _shifted_sin(x, 0)))


def cos(x: Expr) -> Expr:
    """The cosine."""
    huge = s.abs(x) > _TABLES[x.dtype].angle_limit
    return s.rarely(huge, s.c_cos(x), _shifted_sin(x, 1))


def tan(x: Expr) -> Expr:
    """The tangent, as the quotient of a sine and a cosine that share one reduction."""
    huge = s.abs(x) > _TABLES[x.dtype].angle_limit
    quadrant, sine, cosine = _reduced_angle(x, 0)
    even = (quadrant & 1) == 0
    quotient = where(even, sine, -cosine) / where(even, cosine, sine)
    return s.rarely(huge, s.c_sin(x) / s.c_cos(x), where(x == 0, x, quotient))


def atan2(y: Expr, x: Expr) -> Expr:
    """The angle of the point (x, y), from that of a point in the first octant."""
    t, across, up = _TABLES[x.dtype], s.abs(x), s.abs(y)
    steep = up > across
    small, large = where(steep, across, up), where(steep, up, across)
    # The quotient is NaN at the origin, and where both are infinite.
    r = where(small == large, s.cast(small > 0, x.dtype), small / large)
    z = r * r
    angle = fma(r * z, polynomial(z, t.atan), r)
    angle = where(steep, t.half_pi[0] - (angle - t.half_pi[1]), angle)
    mirrored = 2 * t.half_pi[0] - (angle - 2 * t.half_pi[1])
    return s.copysign(where(s.copysign(1, x) < 0, mirrored, angle), y)


# Remainders and lengths


def fmod(x: Expr, y: Expr) -> Expr:
    """What is left of x after dividing by y and rounding toward zero. It is exact."""
    a, b = s.abs(x), s.abs(y)
    quotient = s.trunc(a / b)
    rest = fma(-quotient, b, a)  # the division may have rounded up to the next whole number
    usual = (quotient < 2.0 ** _TABLES[x.dtype].fraction_bits) & (b < math.inf)
    return s.rarely(~usual, s.c_fmod(x, y), s.copysign(where(rest < 0, rest + b, rest), x))


def hypot(x: Expr, y: Expr) -> Expr:
    """sqrt(x^2 + y^2). Both are first scaled so that the squares neither overflow nor vanish."""
    a, b, bias = s.abs(x), s.abs(y), _TABLES[x.dtype].bias
    large, far, shift = where(a > b, a, b), 2.0 ** (bias // 3), 2.0 ** (bias * 3 // 4)
    down = where(large > far, 1 / shift, where(large < 1 / far, shift, s.const(1, x.dtype)))
    up = where(large > far, shift, where(large < 1 / far, 1 / shift, s.const(1, x.dtype)))
    length = s.sqrt(fma(a * down, a * down, (b * down) * (b * down))) * up
    return where((a == math.inf) | (b == math.inf), math.inf, length)


# Powers. The error of y ln x is magnified by its size, so it is kept as a sum of two floats.


def _exact_sum(large: Expr, small: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and what rounding lost. `large` must be the larger in size, or zero."""
    total = large + small
    return total, (large - total) + small


def _exact_product(a: Expr, b: Expr | float) -> tuple[Expr, Expr]:
    """The rounded product and what rounding lost."""
    product = a * b
    return product, fma(a, b, -product)


def _long_log(x: Expr) -> tuple[Expr, Expr]:
    """ln x as a sum of two floats, for positive finite x."""
    t = _TABLES[x.dtype]
    n, f = _split(x)
    r = f / (f + 2)
    linear = r + r
    # What the division left over, times the derivative of the result with respect to it.
    linear_low = fma(-r, f, f - linear) / (r + 1)
    z, z_low = _exact_product(r, r)
    cube, cube_low = _exact_product(z, r)
    cubic, cubic_low = _exact_product(cube, t.two_thirds[0])
    cubic_low = fma(fma(z_low, r, cube_low), t.two_thirds[0], cubic_low)
    whole, whole_low = _exact_product(n, t.ln2[0])
    high, first_lost = _exact_sum(whole, linear)
    high, second_lost = _exact_sum(high, cubic)
    low = fma(n, t.ln2[1], whole_low) + (linear_low + cubic_low) + (first_lost + second_lost)
    rest = fma(z, polynomial(z, t.long_log), t.two_thirds[1])
    return _exact_sum(high, fma(cube, rest, low))


def _long_exp(high: Expr, low: Expr) -> Expr:
    """e^(high + low). Only the last rounding is large, so that 3^2 comes out as exactly 9."""
    t, dtype = _TABLES[high.dtype], high.dtype
    low = where(s.abs(high) < t.exp_limit, low, 0)
    high = _clamp(high, -t.exp_limit, t.exp_limit)
    n, biased = _nearest_multiple(high, math.log(2), 2 * t.bias)
    r, r_low = _exact_sum(fma(n, -t.ln2[0], high), fma(n, -t.ln2[1], low))
    head, lost = _exact_sum(s.const(1, dtype), r)
    value = head + fma(r * r, polynomial(r, t.expm1), fma(r_low, head, lost))
    half = biased >> 1
    return value * _power_of_two(half, dtype) * _power_of_two(biased - half, dtype)


def exp2(x: Expr) -> Expr:
    """2^x, which is exact for whole x."""
    t = _TABLES[x.dtype]
    high, low = _exact_product(x, t.ln2[0])
    return _long_exp(high, fma(x, t.ln2[1], low))


def log10(x: Expr) -> Expr:
    """The logarithm to base 10. It is rounded only once, so that of 1000 is exactly 3."""
    ten, (high, low) = _TABLES[x.dtype].log10_e, _long_log(x)
    return _with_log_limits(x, fma(high, ten[0], fma(high, ten[1], low * ten[0])))


def cbrt(x: Expr) -> Expr:
    """The real cube root, by Newton's method on its inverse, which needs no division."""
    t, size = _TABLES[x.dtype], s.abs(x)
    subnormal, shift = size < 2.0 ** (1 - t.bias), t.fraction_bits // 3 + 1
    a = where(subnormal, size * 8.0**shift, size)
    # The bits of a float are nearly linear in its logarithm, so this estimate is within 4%.
    third = s.bitcast(a, t.integer) >> 2
    for places in (2, 4, 8, 16):
        third += third >> places
    inverse = s.bitcast(int((t.bias - 0.05) * 4 / 3 * 2**t.fraction_bits) - third, x.dtype)
    for _ in range(2 if x.dtype == FLOAT32 else 3):
        inverse *= fma(a * inverse * (inverse * inverse), -1 / 3, 4 / 3)
    square = inverse * inverse
    root = a * square
    root = fma(fma(root * root, root, -a), square * (-1 / 3), root)
    root = where(subnormal, root * 0.5**shift, root)
    return where((size > 0) & (size < math.inf), s.copysign(root, x), x)


def power(x: Expr, y: Expr) -> Expr:
    """x^y, with the special cases of C's `pow`."""
    a = s.abs(x)
    log_high, log_low = _long_log(a)
    high, low = _exact_product(y, _with_log_limits(a, log_high))
    size = where((a == 1) | (y == 0), 1, _long_exp(high, fma(y, log_low, low)))
    whole = s.rint(y) == y
    half = y * 0.5
    odd = whole & (s.rint(half) != half)
    undefined = (x < 0) & (a < math.inf) & ~whole
    return where(undefined, math.nan, where(odd, s.copysign(size, x), size))

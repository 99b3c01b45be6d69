"""Whatever Python computes from Dims holds for all the values that pass the guards."""

import copy
import itertools
import math
import operator
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ndengine.codegen.cpu import entry, matcher
from ndengine.codegen.target import host
from ndengine.compiler.pycode import PyCode
from ndengine.compiler.signature import Signature
from ndengine.storage import dims
from ndengine.storage.dims import Dim, Tracker


def _counted(name):
    return lambda a, b: int(getattr(operator, name)(a, b))


FUNCTIONS = {
    **{name: getattr(operator, name) for name in "add sub mul floordiv mod".split()},
    **{name: _counted(name) for name in "lt le gt ge eq ne".split()},
    "min": min,
    "max": max,
    "least": dims.least,
    "most": dims.most,
    "below": dims.below,
    "select": lambda a, b: dims.select(dims.below(a, 5), b, a),
    "rounded up": dims.rounded_up,
    "ceiling": lambda a, b: -(-a // b),
    "ratio": lambda a, b: math.ceil(a / b),
    "scaled": lambda a, b: math.floor(a * 0.3 + b),
    "compared ratio": lambda a, b: int(a / 4 < b) + 2 * (a * 0.5 == b) + 4 * (a >= 4.5),
    "distance": lambda a, b: abs(a - b),
    "square": lambda a, b: dims.least(a, 99) ** 2 - b,
    "truth": lambda a, b: a or b,
    "pinned": lambda a, b: int(a) + b,
    "proved": lambda a, b: int(not dims.surely_at_most(a, b) or a <= b),
    "same": lambda a, b: int(not dims.is_same(a, b) or dims.hint(a) == dims.hint(b)),
}
#: Each step applies a function to two earlier values. The first ones are symbols and constants.
STEPS = st.lists(
    st.tuples(st.sampled_from([*FUNCTIONS, *[*FUNCTIONS][:5] * 2]), *[st.integers(0, 6)] * 2),
    min_size=1,
    max_size=6,
)
CONSTANTS = st.tuples(st.integers(-5, 9), st.integers(1, 4))
SYMBOLS = st.tuples(*[st.integers(2, 12)] * 3)


def computed(steps, constants, symbols):
    values = [*constants, *symbols]
    for name, a, b in steps:
        try:
            values.append(FUNCTIONS[name](*(values[~k % len(values)] for k in (a, b))))
        except ZeroDivisionError:
            values.append(0)
    return tuple(values)


def check_expressions(steps, constants, symbols):
    signature = Signature(Tracker())
    with signature.tracking():
        results = computed(steps, constants, signature.nested(symbols))
        guards, code = signature.guards(), PyCode()
        code.add(f"return {code.value(results)}")
    function = code.function("sizes")
    native = entry.native_matcher([(guards, None)]) if host().usable else None
    assert guards.sizes(matcher.measures_of([symbols])) is not None
    for others in itertools.product(*({1, 2, n - 1, n, n + 1, 2 * n, 31} for n in symbols)):
        sizes = guards.sizes(matcher.measures_of([others]))
        fit = None if sizes is None else (None, *sizes)
        assert native is None or native(others) == fit
        if fit:
            assert function(fit) == computed(steps, constants, others)


@settings(max_examples=150)
@given(STEPS, CONSTANTS, SYMBOLS)
def test_expressions_hold_wherever_their_guards_do(steps, constants, symbols):
    check_expressions(steps, constants, symbols)


@pytest.fixture
def n():
    tracker = Tracker()
    with tracker.tracking():
        yield tracker.symbol(7)


def test_arithmetic_and_the_guardless_choices_record_nothing(n):
    m = n.tracker.symbol(5)
    assert (n + 1) * m is m * n + m and n * m // m is n and dims.is_same(4 * n % 2, 0)
    dims.select(dims.below(n, m), dims.least(n, 6), dims.most(m, n // 2))
    assert n > 1 and n != 0 and n < math.inf and not n > math.nan
    assert [(x.low, x.high) for x in n.tracker.guarded.values()] == [(2, math.inf)] * 2


USES = [
    int, float, hash, str, range, math.sqrt, np.sqrt, np.array, copy.copy, pickle.dumps, round,
    lambda n: f"{n:03}", lambda n: [0] * n, lambda n: "abcdefgh"[n], lambda n: n**-0.5,
    lambda n: 2**n, lambda n: pow(n, 2, 5), lambda n: n & 3, lambda n: n * 1j,
    lambda n: np.float32(0.1) * n, lambda n: n / np.float32(3), lambda n: n * np.int8(2),
    lambda n: np.ones(2, "float32") * n, lambda n: n.bit_length(), lambda n: n == 7 + 0j,
]  # fmt: skip


@pytest.mark.parametrize("use", USES)
def test_what_needs_the_number_pins_it_and_gives_what_an_int_would(n, use):
    found = use(n)
    assert not dims.varies(n) and type(found) is not Dim
    assert repr(found) == repr(use(7)) or pickle.loads(found) == 7


def test_after_its_plan_a_dim_is_its_value():
    tracker = Tracker()
    with tracker.tracking():
        n = tracker.symbol(7) * 2
    assert (n + 1, n < 20, n == 14, int(n), isinstance(n, int)) == (15, True, True, 14, True)
    assert type(n + 1) is int and dims.varies(n)

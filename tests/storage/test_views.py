"""The layouts of views are NumPy's, whether their sizes are numbers or symbols."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from ndengine.errors import MXNetError
from ndengine.ir.op import freeze_key
from ndengine.storage import dims, views
from ndengine.storage.spec import Spec

SIZES = st.integers(0, 6)
BOUNDS = st.none() | st.integers(-8, 8)
SLICES = st.builds(slice, BOUNDS, BOUNDS, st.none() | st.integers(-3, 3))
KEYS = st.lists(SLICES | st.integers(-6, 6) | st.sampled_from([None, ...]), max_size=4).map(tuple)


@st.composite
def strided(draw):
    """A view whose elements are their own places in memory."""
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6))
    x = np.arange(math.prod(shape)).reshape(shape)
    steps = (slice(None, None, draw(st.sampled_from([1, 1, 1, -1, 2]))) for _ in shape)
    return x[(*steps, ...)].transpose(draw(st.permutations(range(len(shape)))))


def with_symbols(function, x, argument):
    """The layout when each size, stride and number over 1 is a symbol."""
    tracker, spec = dims.Tracker(), Spec.of(x, None)

    def symbolic(n):
        if type(n) is tuple:
            return tuple(map(symbolic, n))
        return n // abs(n) * tracker.symbol(abs(n)) if type(n) is int and abs(n) > 1 else n

    with tracker.tracking():
        spec = Spec(symbolic(spec.shape), spec.dtype, None, symbolic(spec.strides))
        return dims.mapped(function(spec, symbolic(argument)), dims.hint)


def check(function, x, argument, in_numpy):
    try:
        expected = in_numpy()
    except (IndexError, ValueError) as error:
        for run in (
            lambda: function(Spec.of(x, None), argument),
            lambda: with_symbols(function, x, argument),
        ):
            with pytest.raises(MXNetError) as caught:
                run()
            assert isinstance(caught.value, type(error))
        return
    for shape, strides, offset in (
        function(Spec.of(x, None), argument),
        with_symbols(function, x, argument),
    ):
        assert shape == expected.shape
        if expected.size:
            assert (strides is not None) == np.shares_memory(x, expected)
        if expected.size and strides is not None:
            moves = sum(k * step for k, step in zip(np.indices(shape), strides, strict=True))
            assert np.array_equal(x.flat[0] + offset + moves, expected)


@settings(max_examples=150)
@given(strided(), KEYS)
def test_basic_indexing(x, key):
    check(views.indexed, x, freeze_key(key), lambda: x[key if ... in key else (*key, ...)])


@settings(max_examples=150)
@given(strided(), st.data())
def test_reshaping_is_a_view_just_when_numpys_is(x, data):
    sizes, rest = [], x.size
    for _ in range(data.draw(st.integers(0, 3))):
        sizes.append(data.draw(st.sampled_from([n for n in range(1, 37) if rest % n == 0])))
        rest //= sizes[-1]
    sizes.insert(
        data.draw(st.integers(0, len(sizes))), data.draw(st.sampled_from([rest, rest, -1, 5]))
    )
    check(views.reshaped, x, tuple(sizes), lambda: x.reshape(sizes))


@given(strided(), st.lists(SIZES, max_size=2), st.data())
def test_broadcasting(x, leading, data):
    shape = (
        *leading,
        *(data.draw(SIZES if n == 1 else st.sampled_from([n, n, n, 4])) for n in x.shape),
    )
    check(views.broadcast, x, shape, lambda: np.broadcast_to(x, shape))


@given(st.integers(0, 9), SLICES.filter(lambda part: part.step != 0))
def test_a_slice_chooses_what_it_does_of_a_range(size, part):
    first, count, step = views.sliced(size, part.start, part.stop, part.step)
    assert range(first, first + count * step, step) == range(size)[part]

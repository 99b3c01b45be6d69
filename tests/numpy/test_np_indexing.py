"""Reading and writing through any index does what NumPy does, and has the matching gradient."""

import numpy
import pytest
from helpers import assert_close, leaf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import ndengine as mx
from ndengine import np

many = settings(max_examples=200)


@st.composite
def indexed(draw):
    """Distinct values, and an index for them that mixes every kind of part."""
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    count, parts, axis = draw(st.integers(1, 3)), [], 0
    while draw(st.integers(0, 5)):
        kind = draw(
            st.sampled_from(["int", "slice", "slice", "new", "dots", "array", "array", "mask"])
        )
        if kind == "new":
            parts.append(None)
        elif kind == "dots" and not any(part is ... for part in parts):
            parts.append(...)
            axis += draw(st.integers(0, len(shape) - axis))
        elif kind == "mask":
            width = draw(st.integers(0, min(2, len(shape) - axis)))
            parts.append(draw(arrays.arrays(bool, shape[axis : axis + width])))
            axis += width
        elif axis < len(shape):
            size, axis = shape[axis], axis + 1
            if kind == "slice" or not size:
                parts.append(draw(st.slices(size)))
            else:
                positions = st.integers(-size, size - 1)
                shapes = st.sampled_from([(), (count,), (2, 1), (0,)])
                dtype = st.sampled_from(["int64", "int8"])
                parts.append(
                    draw(
                        positions
                        if kind == "int"
                        else arrays.arrays(dtype, shapes, elements=positions)
                    )
                )
    key = parts[0] if len(parts) == 1 and draw(st.booleans()) else tuple(parts)
    return numpy.arange(numpy.prod(shape), dtype="float32").reshape(shape), key


def respelled(key, form):
    """The same index with its arrays as NumPy's, as lists, or as ours."""
    if isinstance(key, tuple):
        return tuple(respelled(part, form) for part in key)
    if not isinstance(key, numpy.ndarray) or form == "numpy":
        return key
    return np.array(key) if form == "ours" else key.tolist() if key.size else key


forms = st.sampled_from(["numpy", "list", "ours"])


@many
@given(indexed(), forms, st.booleans())
def test_reading(case, form, recording):
    values, key = case
    x, ours = leaf(values), respelled(key, form)
    try:
        expected = values[key]
    except IndexError:
        with pytest.raises(IndexError):
            x[ours].wait_to_read()
        return
    with mx.autograd.record() if recording else mx.autograd.pause():
        y = x[ours]
    assert_close(y, expected)
    if numpy.ndim(expected):
        assert np.shares_memory(x, y) == numpy.shares_memory(values, expected) or form == "list"
    if recording:
        y.backward()
        counts = numpy.bincount(numpy.ravel(expected).astype(int), minlength=values.size)
        assert_close(x.grad, counts.reshape(values.shape))


@many
@given(indexed(), forms, st.booleans(), st.integers(0, 3))
def test_writing(case, form, recording, dropped):
    values, key = case
    try:
        shape = numpy.shape(values[key])[dropped:]
    except IndexError:
        return
    new = values.size + numpy.arange(numpy.prod(shape), dtype="float32").reshape(shape)
    x, v, expected = leaf(values), leaf(new), values.copy()
    expected[key] = new
    with mx.autograd.record() if recording else mx.autograd.pause():
        y = x * 1
        y[respelled(key, form)] = v
    assert_close(y, expected)
    if recording:
        y.backward()
        counts = numpy.bincount(expected.ravel().astype(int), minlength=values.size + new.size)
        assert_close(x.grad.ravel(), counts[: values.size])
        assert_close(v.grad.ravel(), counts[values.size :])


@pytest.mark.parametrize(
    "key",
    [
        3,
        [0, 3],
        (0, numpy.array([-5])),
        (..., [4]),
        (0, 0, 0),
        (..., ...),
        [True],
        "a",
        1.0,
        [0.5],
        2**70,
    ],
    ids=repr,
)
def test_a_bad_index_raises_at_the_call(key):
    x = np.zeros((3, 4))
    with pytest.raises(IndexError, match=r"^index: "):
        x[key]
    with pytest.raises(IndexError, match=r"^index: "):
        x[key] = 1
    assert not x.any()


def test_float_and_unsigned_arrays_index():
    x = np.arange(4) * 10
    assert x[np.array([3, 1])].tolist() == x[np.array([3, 1], "uint64")].tolist() == [30, 10]
    assert x[np.array(1, "int32") :].tolist() == [10, 20, 30]


def test_views_share_writes():
    x = np.zeros((2, 3))
    x[1][::2] += 1
    x.T[1] = 5
    x[x > 4] *= 2
    assert x.tolist() == [[0, 10, 0], [1, 10, 1]]


def test_unstack_and_broadcast_arrays_give_views():
    x = mx.np.zeros((2, 3))
    columns, (wide, _) = mx.np.unstack(x, axis=1), mx.np.broadcast_arrays(x, mx.np.ones((4, 1, 1)))
    columns[1][...] = 5
    assert x.tolist() == wide[3].tolist() == x.real.tolist() == [[0, 5, 0]] * 2
    assert mx.np.real(x) is x

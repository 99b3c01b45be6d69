"""Indexing that nothing records goes straight to NumPy, and has to keep every rule all the same."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ndengine as mx
from ndengine import np

bounds = st.none() | st.integers(-7, 7)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, -1, -2]))
parts = st.integers(-6, 5) | slices


@given(st.tuples(parts, parts), st.tuples(parts, parts))
def test_a_source_that_overlaps_is_read_before_anything_is_written(target, source):
    expected = numpy.arange(36.0).reshape(6, 6)
    x = np.asarray(expected)
    try:
        expected[target] = expected[source].copy()
    except ValueError:
        with pytest.raises(ValueError):
            x[target] = x[source]
    else:
        x[target] = x[source]
    assert x.tolist() == expected.tolist()


def test_a_column_takes_a_row_of_the_same_matrix():
    x = np.arange(9).reshape(3, 3)
    x[:, 2] = x[0]
    assert x[:, 2].tolist() == [0, 1, 2]


def test_an_array_indexes_itself():
    x = np.asarray([1, 2, 0])
    x[x] = np.asarray([7, 8, 9])
    assert x.tolist() == [9, 7, 8]


@pytest.mark.parametrize("turns", [1, 700])
def test_elements_are_copies_and_updates_reach_the_array(turns):
    x, expected = np.ones((2, 3), "float64"), numpy.ones((2, 3))
    first = x[0, 1]
    for a in x, expected:
        for _ in range(turns):
            a[0, 1] += a[0, numpy.int64(0)] * numpy.float64(0.5)
            a[1, 2] = numpy.float32(2) * a[0, 1] - 1
    assert x.tolist() == expected.tolist() and first.item() == 1


def test_a_write_is_seen_by_the_tape():
    x, w = np.ones(3), np.ones(3)
    w.attach_grad()
    with mx.autograd.record():
        y = (x * w).sum()
    x[1] = 5
    with pytest.raises(mx.MXNetError, match="changed in place"):
        y.backward()


def test_a_write_comes_after_the_lazy_ops_that_read_it():
    x = np.ones(1 << 20)
    y = x + 1
    x[5] = 7.0
    assert (y[5].item(), x[5].item()) == (2, 7)


@pytest.mark.parametrize("value", [1.0, np.ones(())])
def test_a_broadcast_view_refuses_a_write(value):
    with pytest.raises(mx.MXNetError, match="broadcast"):
        np.broadcast_to(np.ones(3), (2, 3))[:, 0] = value


@pytest.mark.parametrize("key", [3, (0, 0), [0, 3], np.asarray([5])], ids=str)
def test_a_bad_index_changes_nothing(key):
    x = np.ones(3)
    with pytest.raises(IndexError):
        x[key] = 0.0
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("wrong", [40, -41])
def test_generated_code_checks_rows(wrong):
    table, rows = np.arange(40 * 8).reshape(40, 8), numpy.array([3, -1, 3])
    table.attach_grad()
    with mx.settings.override(kernels="generated"), mx.autograd.record():
        chosen = table[np.asarray(rows)]
        chosen.backward()
        with pytest.raises(IndexError, match=f"index {wrong} is out of bounds"):
            table[np.asarray([0, wrong])].wait_to_read()
    assert chosen.tolist() == table.asnumpy()[rows].tolist()
    assert table.grad[:, 0].tolist() == numpy.bincount(rows % 40).tolist()


def test_the_class_makes_an_array():
    x = np.ndarray((2, 3), dtype="int32")
    assert (type(x), x.shape, x.dtype) == (np.ndarray, (2, 3), numpy.int32)

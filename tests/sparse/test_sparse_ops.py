"""Every op gives its dense result for any mix of storage types, in well-formed arrays."""

import itertools
import warnings
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from guard_pages import guarded_pool
from helpers import assert_close, on_workers
from hypothesis import given
from hypothesis import strategies as st
from op_cases import all_cases

import ndengine as mx
from ndengine import nd
from ndengine.codegen.target import host
from ndengine.compiler import program, sparse_update
from ndengine.imperative import invoke_into
from ndengine.ir.op import OpReq, StorageFallbackWarning

pytestmark = pytest.mark.filterwarnings("ignore::ndengine.ir.op.StorageFallbackWarning")
STYPES = ("default", "csr", "row_sparse")


def well_formed(x):
    """The values of x. If it is sparse, its indices are checked as a stranger's would be."""
    if x.stype != "default":
        x.wait_to_read()
        assert x._data.problem(full=True) is None
        assert (x._data.dtype, x._data.shape) == (x.dtype, x.shape)
    return x.asnumpy()


def _has_matrix(case):
    plain = case.dtype == "float64" and not case.known and not case.sample.raises
    return plain and any(np.ndim(x) == 2 for x in case.values())


@pytest.mark.parametrize(
    "case", list({c.op: c for c in all_cases() if _has_matrix(c)}.values()), ids=str
)
def test_every_op_takes_sparse_operands_and_destinations(case):
    values = case.values()
    with mx.settings.override(kernels="reference"):
        dense = case.operands(values)
        expected = [x.asnumpy() for x in case.call(dense)]
        for turn, req in enumerate((OpReq.kWriteTo, OpReq.kAddTo)):

            def stored(x, k, turn=turn):
                return x.tostype(STYPES[1 + (k + turn) % 2]) if getattr(x, "ndim", 0) == 2 else x

            operands = [stored(x, k) for k, x in enumerate(case.operands(values))]
            results = case.call(operands)
            for got, want in zip(results, expected, strict=True):
                assert_close(well_formed(got), want)
            for k in (k - case.op.random for k in case.op.mutated):
                assert_close(well_formed(operands[k]), dense[k].asnumpy())

            operands = [stored(x, k) for k, x in enumerate(case.operands(values))]
            outs = [stored(mx.np.ones(x.shape, x.dtype, device=x.device), 0) for x in results]
            mx.random.seed(1)
            invoke_into(case.op, operands, case.attrs, outs, req)
            for got, want in zip(outs, expected, strict=True):
                assert_close(well_formed(got), want + np.ones_like(want) if turn else want)


@st.composite
def matrices(draw, shape, special=False):
    """Mostly zeros, whole rows of them too; sometimes nothing else."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    values = rng.integers(-4, 5, shape) / 2
    if special:
        values[rng.random(shape) < 0.1] = rng.choice([np.inf, np.nan])
    values[rng.random(shape) >= draw(st.sampled_from([0, 0.3, 1]))] = 0
    values[rng.random(shape[:1]) < 0.3] = 0
    return values.astype(draw(st.sampled_from(["float32", "float64"])))


sizes = st.integers(0, 5)
stypes = st.sampled_from(STYPES)


def array(values, stype):
    return nd.array(values, dtype=values.dtype).tostype(stype)


BINARY = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "maximum": nd.maximum,
    "add_n": lambda a, b: nd.add_n(a, b, a),
    "concat": lambda a, b: nd.concat(a, b, dim=0),
    "where": lambda a, b: nd.where(a, b, 2 * b),
    "scale": lambda a, b: (a * 3 / -2) * b.sum(axis=0, keepdims=True),
    "by zero": lambda a, b: a / 0,
    "unary": lambda a, b: nd.sqrt(abs(-nd.sin(a))).astype("float64"),
    "clip": lambda a, b: nd.clip(a, -1, 0.5) + nd.clip(b, 1, 2),
    "sums": lambda a, b: a.sum(axis=0, keepdims=True) + b.sum(axis=1, keepdims=True) + a.norm(),
    "slices": lambda a, b: a[1:4, 1:3] + b[::-1][1:4, 1:3],
}


@pytest.mark.parametrize("name", BINARY)
@given(st.data(), sizes, sizes, stypes, stypes, stypes, st.sampled_from(["new", "write", "add"]))
def test_any_mix_of_storage_gives_the_dense_result(name, data, m, n, left, right, target, req):
    a, b = (data.draw(matrices((m, n), special=True)) for _ in "ab")
    want = BINARY[name](array(a, "default"), array(b, "default")).asnumpy()
    got = BINARY[name](array(a, left), array(b, right))
    if req != "new":
        start = data.draw(matrices(want.shape)).astype(want.dtype)
        out = array(start, target)
        if req == "add":
            out += got
            with np.errstate(invalid="ignore"):
                want = start + want
        else:
            out[:] = got
        assert out.stype == target
        got = out
    assert_close(well_formed(got), want, 1e-5)


@given(
    st.data(),
    sizes,
    sizes,
    st.sampled_from([1, 3, 70]),
    stypes,
    stypes,
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, *STYPES]),
    st.sampled_from(["reference", "generated"]),
)
def test_products_and_their_gradients(data, m, k, n, left, right, flip_a, flip_b, result, kernels):
    a = data.draw(matrices((k, m) if flip_a else (m, k)))
    b = data.draw(matrices((n, k) if flip_b else (k, n))).astype(a.dtype)
    head, answers = data.draw(matrices((m, n))).astype(a.dtype), []
    for stype_a, stype_b in (("default", "default"), (left, right)):
        x, y = array(a, stype_a), array(b, stype_b)
        x.attach_grad(stype=data.draw(stypes))
        y.attach_grad(stype=data.draw(stypes))
        with on_workers(kernels=kernels), mx.autograd.record():
            z = nd.dot(x, y, transpose_a=flip_a, transpose_b=flip_b, forward_stype=result)
            z.backward(array(head, "default"))
        answers.append([well_formed(v) for v in (z, x.grad, y.grad)])
    assert_close(answers[0][0], (a.T if flip_a else a) @ (b.T if flip_b else b))
    for got, want in zip(answers[1], answers[0], strict=True):
        assert_close(got, want)


def test_a_large_product_runs_on_several_threads():
    rng = np.random.default_rng(0)
    a = rng.random((700, 900), "float32") * (rng.random((700, 900)) < 0.05)
    x = array(a, "csr")
    for width in ((), (1,), (33,)):
        b, c = (rng.random((size, *width), "float32") for size in (900, 700))
        assert_close(nd.dot(x, nd.array(b)), a @ b)
        fresh = array(a, "csr")
        first, again = (well_formed(nd.dot(fresh, nd.array(c), transpose_a=True)) for _ in "12")
        assert_close(first, a.T @ c)
        assert (first == again).all()


SPARSE_KERNELS = {
    "csr": [
        lambda x: x + x, lambda x: x - x, lambda x: x * x, lambda x: x * 2, lambda x: x / 2,
        lambda x: x * nd.ones((3, 1)), lambda x: nd.add_n(x, x, x), nd.tanh, nd.relu,
        nd.zeros_like, lambda x: x[1:], lambda x: nd.slice(x, begin=(0, 1), end=(2, 9)),
        lambda x: nd.take(x, nd.array([2, 2, 0])), lambda x: nd.concat(x, x, dim=0),
        lambda x: nd.clip(x, -1, 1), lambda x: x.astype("float64"), lambda x: x.copyto(mx.cpu(1)),
    ],
    "row_sparse": [
        lambda x: x + x, lambda x: x * x, lambda x: -x / 3, nd.square, nd.zeros_like,
        lambda x: x.retain(nd.array([1])), lambda x: nd.clip(x, -1, 1),
    ],
}  # fmt: skip


def huge(stype):
    """An array that has no room in memory as a dense one."""
    if stype == "csr":
        return nd.sparse.csr_matrix(([1, 2], [1, 10**12], [0, 1, 1, 2]), shape=(3, 10**13))
    return nd.sparse.row_sparse_array(([[1], [2]], [1, 10**12]), shape=(10**13, 1))


@pytest.mark.parametrize("stype", STYPES[1:])
def test_sparse_kernels_never_make_a_dense_copy(stype):
    x = huge(stype)
    for function in SPARSE_KERNELS[stype]:
        y = function(x)
        assert y.stype == stype
        y.check_format()
    assert nd.sum(x).asscalar() == 3
    assert_close(nd.mean(x) * x.size, [3])
    assert_close(nd.norm(x), [5**0.5])
    assert nd._internal._square_sum(x).asscalar() == 5


@pytest.mark.parametrize("width", [1, 19])
@pytest.mark.parametrize("cols", [70, 1500, 2049, 100_000, 3_000_000])
def test_a_transposed_product_is_the_same_on_first_and_later_use(cols, width):
    rng = np.random.default_rng(cols)
    places = rng.integers(0, 100, 2000), np.append(rng.integers(0, cols, 1999), cols - 1)
    matrix = scipy.sparse.csr_matrix((rng.integers(1, 5, 2000), places), (100, cols), "float32")
    dense, used = rng.integers(-3, 4, (100, width)).astype("float32"), np.unique(places[1])
    ours = nd.sparse.csr_matrix(matrix)
    for _ in range(2):
        result = nd.dot(ours, nd.array(dense), transpose_a=True)
        assert result.indices.asnumpy().tolist() == used.tolist()
        np.testing.assert_array_equal(result.data.asnumpy(), matrix[:, used].T @ dense)


def test_a_fallback_too_large_for_memory_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"exp has no sparse kernel.* would take [\d.]+ GiB"):
        nd.exp(huge("csr"))


def test_a_fallback_warns_once_for_each_op_and_storage(monkeypatch):
    monkeypatch.setattr(program, "_warned", set())
    with warnings.catch_warnings(record=True) as caught, mx.settings.override():
        warnings.simplefilter("always", StorageFallbackWarning)
        for stype, rows in itertools.product(STYPES, (2, 3)):
            assert_close(nd.exp(nd.zeros((rows, 2), stype=stype)), np.ones((rows, 2)))
    messages = [str(warning.message) for warning in caught]
    assert len(messages) == 2
    assert all("nd.exp" in text for text in messages)
    assert "(csr)" in messages[0] and "(row_sparse)" in messages[1]


@pytest.mark.parametrize("name", ["sgd", "nag", "adam", "adagrad", "ftrl", "rmsprop"])
@pytest.mark.parametrize(("count", "width"), [(300, 19), (2100, 64)])
def test_lazy_updates_of_many_rows_match_the_reference_kernels(name, count, width):
    def trained():
        rng = np.random.default_rng(0)
        weight = mx.nd.array(rng.standard_normal((3000, width)))
        optimizer = mx.optimizer.create(name, wd=0.1, clip_gradient=1.5, lazy_update=True)
        updater = mx.optimizer.get_updater(optimizer)
        for _ in range(2):
            rows = np.sort(rng.permutation(2999)[:count])
            values = rng.standard_normal((count, width)).astype("float32")
            updater(0, mx.nd.sparse.row_sparse_array((values, rows), shape=weight.shape), weight)
        return weight.asnumpy()

    with mx.settings.override(kernels="reference"):
        expected = trained()
    with (
        guarded_pool(at_end=True),
        mock.patch.object(sparse_update, "_build", wraps=sparse_update._build) as build,
    ):
        assert_close(trained(), expected)
    assert build.called == host().usable

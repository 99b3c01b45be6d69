"""Making sparse arrays, checking their format, and training with sparse gradients."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from helpers import assert_close, on_workers

import ndengine as mx
from ndengine import autograd, gluon, nd
from ndengine.nd import sparse
from ndengine.ndarray import storage_of
from ndengine.storage import pool

pytestmark = pytest.mark.filterwarnings("error::ndengine.ir.op.StorageFallbackWarning")
DENSE = np.array([[0, 1, 0], [0, 0, 0], [2, 0, 3]], "float32")


@pytest.mark.parametrize(
    "make",
    [
        lambda: sparse.csr_matrix(([1, 2, 3], [1, 0, 2], [0, 1, 1, 3])),
        lambda: sparse.csr_matrix(
            (nd.array([1, 2, 3]), nd.array([1, 0, 2]), nd.array([0, 1, 1, 3]))
        ),
        lambda: sparse.csr_matrix(([1, 1, 2, 2], ([2, 0, 2, 2], [2, 1, 0, 2]))),
        lambda: sparse.csr_matrix(DENSE.tolist()),
        lambda: sparse.csr_matrix(nd.array(DENSE)),
        lambda: sparse.csr_matrix(scipy.sparse.coo_array(DENSE)),
        lambda: sparse.array(
            scipy.sparse.csr_matrix((np.float32([1, 1, 2, 2]), [1, 2, 0, 2], [0, 1, 1, 4]))
        ),
        lambda: nd.array(scipy.sparse.csc_matrix(DENSE)),
        lambda: sparse.row_sparse_array(DENSE).tostype("csr"),
        lambda: pickle.loads(pickle.dumps(sparse.csr_matrix(DENSE))),
        lambda: copy.deepcopy(sparse.csr_matrix(DENSE)),
        lambda: mx.np.array(DENSE).tostype("csr"),
    ],
)
def test_each_way_to_make_a_csr_matrix(make):
    x = make()
    assert (type(x), x.dtype, x.shape) == (sparse.CSRNDArray, np.float32, (3, 3))
    assert [part.tolist() for part in (x.data, x.indices, x.indptr)] == [
        [1, 2, 3],
        [1, 0, 2],
        [0, 1, 1, 3],
    ]
    assert x.indices.dtype == x.indptr.dtype == np.int64
    assert (x.asscipy().toarray() == DENSE).all()
    assert type(x.tostype("default")) is nd.NDArray


def test_row_sparse_arrays():
    x = sparse.row_sparse_array((DENSE[[0, 2]], [0, 2]))
    for y in (x, sparse.csr_matrix(DENSE).tostype("row_sparse"), pickle.loads(pickle.dumps(x))):
        assert (type(y), y.indices.tolist()) == (sparse.RowSparseNDArray, [0, 2])
        assert_close(y, DENSE)
    assert_close(sparse.retain(x, nd.array([2, 1])), DENSE * [[0], [0], [1]])
    assert repr(x) == "\n<RowSparseNDArray 3x3 @cpu(0)>"
    empty = sparse.row_sparse_array((4, 2, 5), dtype="float16")
    assert (empty.data.shape, empty.dtype, empty.asnumpy().any()) == ((0, 2, 5), np.float16, False)


def test_rows_of_a_csr_matrix_and_assignment():
    x = sparse.csr_matrix(DENSE)
    assert_close(x[-1], DENSE[2:])
    assert_close(x[nd.array([2, 0])], DENSE[[2, 0]])
    kept = x.copy()
    x[:] = 2 * DENSE
    assert (x.stype, x.data.tolist(), kept.data.tolist()) == ("csr", [2, 4, 6], [1, 2, 3])
    x[:] = 0
    assert x.data.size == 0
    with pytest.raises(NotImplementedError, match="as a whole"):
        x[0] = 1
    with pytest.raises(IndexError, match="row 3"):
        x[3]


@pytest.mark.parametrize(
    ("parts", "quick", "message"),
    [
        (([1, 2], [0, 1], [0, 2]), True, "indptr must have 3 elements"),
        (([1, 2], [0], [0, 1, 2]), True, "one length"),
        (([1, 2], [0, 1], [1, 1, 2]), True, "from 0 to 2"),
        (([1, 2], [0, 1], [0, 3, 2]), False, r"indptr\[2\] is 2 after 3"),
        (([1, 2], [0, 3], [0, 1, 2]), False, r"indices\[1\] is 3, in row 1"),
        (([1, 2], [-1, 0], [0, 1, 2]), False, r"indices\[0\] is -1, in row 0"),
        (([[1, 2, 3]], [0, 1]), True, r"data of shape \(2, 3\)"),
        (([[1, 2, 3]] * 2, [1, 1]), False, "sorted and distinct"),
        (([[1, 2, 3]], [2]), False, r"lie in \[0, 2\)"),
    ],
)
def test_a_malformed_array_is_refused_at_first_use(parts, quick, message):
    x = (sparse.csr_matrix if len(parts) == 3 else sparse.row_sparse_array)(parts, shape=(2, 3))
    if not quick:
        x.check_format(full_check=False)
    uses = [
        lambda: x.check_format(full_check=not quick),
        x.asnumpy,
        lambda: (x * 2).asnumpy(),
        lambda: x.copy().asnumpy(),
        lambda: nd.dot(nd.ones((2, 2)).tostype("csr"), x.tostype("row_sparse")).asnumpy(),
    ]
    for use in uses:
        with pytest.raises(mx.MXNetError, match=message):
            use()


def test_bad_components():
    with pytest.raises(TypeError, match=r"whole numbers, but one is 0\.5"):
        sparse.csr_matrix(([1], [0.5], [0, 1]), shape=(1, 2))
    with pytest.raises(ValueError, match="cannot have csr storage"):
        nd.ones((2, 2, 2)).tostype("csr")
    with pytest.raises(ValueError, match="not 'coo'"):
        sparse.zeros("coo", (2, 2))


def test_sparse_ops_go_through_the_engine():
    with on_workers():
        x, release = nd.array(DENSE), []
        mx.engine.push_async(release.append, writes=[storage_of(x)])
        y = x.tostype("csr") * 2
        assert not y._var.readable
        while not release:
            pass
        release[0]()
        assert y.data.tolist() == [2, 4, 6]


@pytest.mark.parametrize("grad_req", ["write", "add"])
@pytest.mark.parametrize("hybridize", [False, True])
def test_an_embedding_has_a_row_sparse_gradient(hybridize, grad_req):
    class TwoLookups(gluon.HybridBlock):
        def __init__(self, sparse_grad):
            super().__init__()
            self.table = gluon.nn.Embedding(50, 20, sparse_grad=sparse_grad)

        def forward(self, left, right):
            return (self.table(left) * self.table(right) ** 2).sum()

    grads = []
    for sparse_grad in (False, True):
        mx.random.seed(0)
        net = TwoLookups(sparse_grad)
        net.initialize(mx.init.Normal(1))
        net.setattr("grad_req", grad_req)
        net.hybridize(hybridize)
        for shift in (0, 1):
            with autograd.record():
                loss = net(mx.np.array([[3, 7], [3, 9]]) + shift, mx.np.array([[40, 3], [41, 41]]))
            loss.backward()
        grads.append(net.table.weight.grad())
    assert_close(grads[1], grads[0].asnumpy())
    rows = [3, 4, 8, 10, 40, 41] + [7, 9] * (grad_req == "add")
    assert (grads[1].stype, grads[1].indices.tolist()) == ("row_sparse", sorted(rows))
    net.zero_grad()
    assert net.table.weight.grad().indices.size == 0


def test_sparse_and_dense_gradients_add_up():
    w = nd.ones((4, 2))
    w.attach_grad()
    with autograd.record():
        rows = nd.Embedding(nd.array([1, 1]), w, input_dim=4, output_dim=2, sparse_grad=True)
        loss = rows.sum() + (3 * w).sum()
    loss.backward()
    assert_close(w.grad, [[3, 3], [5, 5], [3, 3], [3, 3]])


OPTIMIZERS = [("sgd", {}), ("sgd", {"momentum": 0.8}), ("adam", {}), ("adagrad", {}), ("ftrl", {})]


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_a_lazy_update_is_the_dense_one_on_the_gradients_rows(name, options, lazy, stype):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(12, 3)).astype("float32") * (np.arange(12) % 3 > 0)[:, None]
    pair = []
    for weight in (nd.array(start).tostype(stype), nd.array(start)):
        optimizer = mx.optimizer.create(
            name, learning_rate=0.1, wd=0.1, lazy_update=lazy, **options
        )
        pair.append((optimizer, weight, optimizer.create_state(0, weight)))
    (ours, weight, state), (dense, model, model_state) = pair
    arrays = mx.optimizer.base.leaves([model, model_state])
    for rows in ([0, 5], [], list(range(1, 12)), [5]):
        grad = np.zeros_like(start)
        grad[rows] = rng.normal(size=(len(rows), 3))
        before, skipped = [x.asnumpy() for x in arrays], np.setdiff1d(range(12), rows)
        ours.update(0, weight, nd.array(grad).tostype("row_sparse"), state)
        dense.update(0, model, nd.array(grad), model_state)
        for x, old in zip(arrays, before, strict=True) if lazy else ():
            x[skipped] = old[skipped]
        for got, want in zip(mx.optimizer.base.leaves([weight, state]), arrays, strict=True):
            assert_close(got, want.asnumpy())
    assert weight.stype == stype


def test_a_lazy_update_without_out_leaves_the_weight_alone():
    w, grad = nd.ones((3, 2)), sparse.row_sparse_array(([[1, 2]], [1]), shape=(3, 2))
    assert_close(nd.sgd_update(w, grad, lr=1, wd=1), [[1, 1], [-1, -2], [1, 1]])
    assert_close(w, np.ones((3, 2)))
    nd.sgd_update(w, grad, lr=1, wd=1, lazy_update=False, out=w)
    assert_close(w, [[0, 0], [-1, -2], [0, 0]])


@pytest.mark.parametrize("hybridize", [False, True])
def test_a_sparse_step_allocates_nothing_of_the_tables_size(hybridize):
    net = gluon.nn.Embedding(200_000, 8, sparse_grad=True)
    net.initialize(mx.init.One())
    net.hybridize(hybridize)
    trainer = gluon.Trainer(net.collect_params(), "adam", {"lazy_update": True})
    for step in range(3):
        mx.npx.waitall()
        pool.reset_peak()
        before = pool.usage()["live"]
        with autograd.record():
            loss = net(mx.np.array([5, 199_999, step])).sum()
        loss.backward()
        trainer.step(1)
    mx.npx.waitall()
    assert pool.usage()["peak"] - before < 1 << 20
    changed = np.flatnonzero((net.weight.data().asnumpy() != 1).any(axis=1))
    assert changed.tolist() == [0, 1, 2, 5, 199_999]


def test_a_row_sparse_parameter():
    weight = gluon.Parameter(shape=(3, 3), stype="row_sparse", grad_stype="row_sparse")
    weight.initialize(mx.init.Constant(nd.array(DENSE)))
    with autograd.record():
        y = nd.dot(sparse.csr_matrix([[0, 0, 2]]), weight.data())
    y.backward()
    gluon.Trainer([weight], "sgd", {"learning_rate": 1, "lazy_update": True}).step(1)
    assert_close(weight.row_sparse_data(nd.array([2])), [[0, 0, 0], [0, 0, 0], [0, -2, 1]])


def test_symbols_know_their_storage_types():
    x, w = mx.sym.var("x", stype="csr"), mx.sym.var("w")
    net = mx.sym.Group(
        [x * 2, mx.sym.dot(x, w, transpose_a=True), mx.sym.cast_storage(w, stype="csr")]
    )
    assert net.infer_storage_type()[1] == ["csr", "row_sparse", "csr"]
    outputs = net.eval(x=sparse.csr_matrix(DENSE), w=nd.ones((3, 2)))
    assert [y.stype for y in outputs] == ["csr", "row_sparse", "csr"]
    assert_close(outputs[1], DENSE.T @ np.ones((3, 2)))


def test_the_classic_adagrad_update():
    w, history = nd.ones((2, 2)), nd.sparse.zeros("row_sparse", (2, 2))
    grad = sparse.row_sparse_array(([[3, -4]], [1]), shape=(2, 2))
    sparse.adagrad_update(w, grad, history, lr=0.5, epsilon=0, out=w)
    assert_close(w, [[1, 1], [0.5, 1.5]])
    assert (history.indices.tolist(), history.data.tolist()) == ([1], [[9, 16]])

"""Rules about values, failures and seeds that hold for every op of a kind."""

import pickle

import numpy as np
import pytest
from helpers import assert_close, each

import ndengine as mx
from ndengine import autograd, gluon, nd, npx

pytestmark = pytest.mark.filterwarnings("ignore::ndengine.ir.op.StorageFallbackWarning")


@each(
    {
        "mean": (lambda x: x.mean(axis=0), 300),
        "average": (lambda x: mx.np.average(x, 0, weights=x), 300),
        "nanmean": (lambda x: mx.np.nanmean(x), 300),
        "sum": (lambda x: (x / 300).sum(axis=0), 5000),
        "cumsum": (lambda x: mx.np.cumsum(x / 300, axis=0)[-1], 5000),
        "std": (lambda x: mx.np.std(x * mx.np.array([1, -1], dtype="float16")), 300),
        "var": (lambda x: mx.np.var(x, axis=0), 0),
        "norm": (lambda x: mx.np.linalg.norm(x), 30000),
        "product": (lambda x: (x.T / 300) @ (x / 300), 5000),
        "einsum": (lambda x: mx.np.einsum("ij->j", x / 300), 5000),
        "trace": (lambda x: mx.np.trace(mx.np.broadcast_to(x[:, :1] / 300, (5000, 5000))), 5000),
        "softmax": (lambda x: npx.softmax(x, axis=0) * 5000, 1),
        "layer_norm": (lambda x: npx.layer_norm(x.T, x[:, 0], x[:, 0]), 300),
        "nd.mean": (lambda x: nd.mean(x, axis=0), 300),
        "nd.norm": (lambda x: nd.norm(x), 30000),
        "nd.moments": (lambda x: nd.moments(x, axes=0)[0], 300),
        "nd.L2Normalization": (lambda x: nd.L2Normalization(x.reshape(1, -1)), 0.01),
        "nd.Pooling": (lambda x: nd.Pooling(x.reshape(1, 1, 100, 100), (100, 100), "avg"), 300),
        "nd.csr mean": (lambda x: nd.mean(x.tostype("csr"), axis=0), 300),
        "nd.csr dot": (lambda x: nd.dot((x / 300).tostype("csr"), x / 300, True), 5000),
        "nd.row_sparse sum": (lambda x: nd.sum((x / 300).tostype("row_sparse"), axis=0), 5000),
        "nd.row_sparse norm": (lambda x: nd.norm(x.tostype("row_sparse")), 30000),
    }
)
def test_float16_accumulates_widely(form, space, entry):
    function, expected = entry
    found = form(function)(space.full((5000, 2), 300, dtype="float16")).asnumpy()
    assert found.dtype == "float16"
    np.testing.assert_allclose(found, expected, rtol=2e-3)


@each(
    {
        "broadcast": lambda w: w + mx.np.zeros((5000, 1), "float16"),
        "index": lambda w: w[mx.np.zeros(5000, "int64")],
        "embedding": lambda w: npx.embedding(mx.np.zeros(5000), w),
        "repeat": lambda w: mx.np.repeat(w, 5000, 0),
        "nd.take": lambda w: nd.take(w, nd.zeros(5000)),
        "nd.Embedding": lambda w: nd.Embedding(nd.zeros(5000), w, 1, 1, sparse_grad=True),
    }
)
def test_a_float16_gradient_accumulates_widely(form, space, entry):
    w = space.ones((1, 1), dtype="float16")
    w.attach_grad()
    with autograd.record():
        y = form(entry)(w)
    y.backward()
    assert w.grad.item() == 5000


BIG = 2**53 + 1


def _assigned(x, key):
    x = x.copy()
    x[key] = BIG
    return x


@each(
    {
        "subtract": lambda x: BIG - (x - x),
        "multiply": lambda x: (x - x + 1) * BIG,
        "floor_divide": lambda x: (x + 1) * 3 // 3,
        "remainder": lambda x: (x + BIG + 2) % (BIG + 1),
        "compare": lambda x: x + (x < BIG) * (x != BIG),
        "maximum": lambda x: mx.np.maximum(x, BIG),
        "clip": lambda x: mx.np.clip(x, BIG, BIG + 2),
        "where": lambda x: mx.np.where(x > 0, BIG, x),
        "full_like": lambda x: mx.np.full_like(x, BIG),
        "arange": lambda x: mx.np.arange(BIG, BIG + 1, dtype="int64") + 0 * x,
        "pad": lambda x: mx.np.pad(x, 1, constant_values=BIG)[0, 0],
        "sum": lambda x: mx.np.concatenate([x[0], x[0] * 0 + 1]).sum(),
        "product": lambda x: (x + 1) @ (x * 0 + 1),
        "round": lambda x: mx.np.floor(mx.np.round(abs(x + 1))),
        "mask": lambda x: _assigned(x, x > 0),
        "positions": lambda x: _assigned(x, [0]),
        "nd.add": lambda x: x - x + BIG,
        "nd.divide": lambda x: (x + 1) * 3 / 3,
        "nd.compare": lambda x: x + (x < BIG) * (x != BIG),
        "nd.maximum": lambda x: nd.maximum(x, BIG),
        "nd.clip": lambda x: nd.clip(x + 1, 0, 2**60),
        "nd.full": lambda x: nd.full(1, BIG, dtype="int64") + 0 * x,
        "nd.assign": lambda x: _assigned(x, 0),
        "nd.csr multiply": lambda x: (x - x + 1).tostype("csr") * BIG,
        "nd.csr sum": lambda x: nd.sum((x + 1).tostype("csr"), axis=0),
        "nd.csr dot": lambda x: nd.dot((x + 1).tostype("csr"), x * 0 + 1),
    }
)
def test_a_large_integer_is_never_rounded(form, space, entry):
    assert form(entry)(space.array([[BIG - 1]], dtype="int64")).asnumpy().item() == BIG


FAILURES = {
    "index": lambda x, bad: x[bad],
    "take": lambda x, bad: mx.np.take(x, bad),
    "take_along_axis": lambda x, bad: mx.np.take_along_axis(x, bad[:, None], 1),
    "embedding": lambda x, bad: npx.embedding(bad, x),
    "inv": lambda x, bad: mx.np.linalg.inv(x),
    "cholesky": lambda x, bad: mx.np.linalg.cholesky(-x),
    "normal": lambda x, bad: mx.np.random.normal(x, -x),
    "nd.index": lambda x, bad: x[bad],
    "nd.gather_nd": lambda x, bad: nd.gather_nd(x, bad.reshape(1, 2)),
    "nd.scatter_nd": lambda x, bad: nd.scatter_nd(x, bad.reshape(1, 2), (2, 2)),
    "nd.SequenceLast": lambda x, bad: nd.SequenceLast(x, bad, use_sequence_length=True),
    "nd.potrf": lambda x, bad: nd.linalg.potrf(-x),
    "nd.gamma": lambda x, bad: nd.random.gamma(-x, x),
    "nd.csr": lambda x, bad: nd.dot(nd.sparse.csr_matrix(([1], [9], [0, 1]), shape=(1, 2)), x),
    "nd.row_sparse": lambda x, bad: x + nd.sparse.row_sparse_array(([[1, 1]], [9]), shape=(2, 2)),
    "nd.sparse table": lambda x, bad: nd.Embedding(bad, x.tostype("row_sparse"), 2, 2),
}


@each(FAILURES)
def test_a_dropped_failure_is_reported_once_and_spoils_nothing_else(form, space, entry):
    x, bad = space.ones((2, 2)), space.array([0, 9], dtype="int64")
    with pytest.raises(mx.MXNetError):
        form(lambda x, bad: entry(x, bad) * 2 + 1)(x, bad)
        npx.waitall()
    assert (x + mx.np.random.uniform(size=2) // 1).tolist() == [[1, 1]] * 2
    npx.waitall()


@pytest.mark.parametrize(
    "reading",
    [
        lambda m: m.asnumpy(),
        lambda m: m.asscipy(),
        lambda m: m.copy(),
        lambda m: m.astype("float64"),
        lambda m: m * 2,
        lambda m: m + m,
        lambda m: m[1:],
        lambda m: nd.sum(m, axis=0),
        lambda m: nd.norm(m),
        lambda m: nd.square(m),
        lambda m: nd.concat(m, m, dim=0),
        lambda m: nd.dot(m, nd.ones((2, 2000)), transpose_a=True),
        lambda m: nd.dot(nd.ones((2000, 2)), m),
        lambda m: nd.sgd_update(nd.ones((2, 2)), m, lr=1),
        lambda m: nd.sparse.retain(m, nd.array([1])),
        lambda m: pickle.loads(pickle.dumps(m)) * 1,
    ],
)
@pytest.mark.parametrize(
    ("stype", "indices"),
    [
        *((stype, bad) for stype in ("csr", "row_sparse") for bad in ([0, 2**40], [-1, 0], [2, 0])),
        ("row_sparse", [1, 1]),
    ],
    ids=str,
)
def test_no_op_computes_with_malformed_sparse_indices(stype, indices, reading):
    if stype == "csr":
        m = nd.sparse.csr_matrix(([1, 2], indices, [0, 0, 2]), shape=(2, 2))
    else:
        m = nd.sparse.row_sparse_array((np.ones((2, 2)), indices), shape=(2, 2))
    with pytest.raises((mx.MXNetError, AttributeError)):
        reading(m)
        npx.waitall()


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a + b,
        lambda a, b: a - a,
        lambda a, b: a * b,
        lambda a, b: a * 0,
        lambda a, b: a * b.tostype("default"),
        lambda a, b: nd.maximum(a, -b),
        lambda a, b: nd.add_n(a, b, -a),
        lambda a, b: nd.concat(a, b, dim=0),
    ],
)
@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
def test_a_sparse_result_is_well_formed(form, stype, function):
    left = np.array([[2, 0, 5], [0, 0, 0], [0, 3, 0]])
    for right in (left[::-1, ::-1], left == 0, left * 0):
        dense = [nd.array(x, dtype="float32") for x in (left, right)]
        result = form(function)(*(x.tostype(stype) for x in dense))
        assert result.stype == stype
        assert result._data.problem(full=True) is None
        assert_close(result, function(*dense))


@pytest.mark.parametrize("name", sorted(set(mx.optimizer.Optimizer.opt_registry) - {"test"}))
def test_a_row_sparse_gradient_updates_as_a_dense_one_does(name):
    results = []
    for stype in ("default", "row_sparse"):
        mx.random.seed(0)
        decay = {} if name == "groupadagrad" else {"wd": 0.2}
        update = mx.optimizer.get_updater(mx.optimizer.create(name, learning_rate=0.1, **decay))
        weight = nd.arange(1, 9).reshape(4, 2)
        for rows in ([0, 3], [], [1, 3]):
            grad = np.zeros((4, 2))
            grad[rows] = 2, -1
            update(0, nd.array(grad).tostype(stype), weight)
        results.append(weight)
    assert_close(*results)


ODD_ARRAYS = [
    np.array(True),
    np.zeros((0,), "int8"),
    np.zeros((2, 0), "float16"),
    np.array([2**64 - 1], "uint64"),
    np.array([-0.0, np.nan, np.inf, 5e-324]),
]


@pytest.mark.parametrize("save, load", [(nd.save, nd.load), (npx.savez, npx.load)])
def test_files_keep_odd_arrays_and_views(tmp_path, save, load):
    arrays = {f"a{k}": mx.np.array(x, dtype=x.dtype) for k, x in enumerate(ODD_ARRAYS)}
    arrays["view"] = mx.np.arange(6).reshape(2, 3).T[::-1]
    arrays["broadcast"] = mx.np.broadcast_to(mx.np.arange(2), (3, 2))
    arrays["csr"] = nd.sparse.zeros("csr", (0, 3), dtype="float64")
    arrays["rows"] = nd.sparse.zeros("row_sparse", (3, 2), dtype="int64")
    path = str(tmp_path / "arrays.npz")
    save(path, arrays) if save is nd.save else save(path, **arrays)
    for loaded in (load(path), pickle.loads(pickle.dumps(arrays))):
        assert list(loaded) == list(arrays)
        for got, want in zip(loaded.values(), arrays.values(), strict=True):
            assert (got.shape, got.dtype, got.stype) == (want.shape, want.dtype, want.stype)
            assert got.asnumpy().tobytes() == want.asnumpy().tobytes()


def _initial(init):
    layer = gluon.nn.Dense(4, in_units=4)
    layer.initialize(init)
    return layer.weight.data()


def _in_training(layer, hybridize=False):
    layer.initialize()
    layer.hybridize(hybridize)
    with autograd.train_mode():
        return layer(mx.np.ones((4, 4, 4)))


def _image(transform):
    return transform(mx.np.arange(300).reshape(10, 10, 3))


RANDOM_CHOICES = {
    "nd.shuffle": lambda: nd.shuffle(nd.arange(20)),
    "nd.randint": lambda: nd.random.randint(0, 99, (9,), ctx=mx.cpu(1)),
    "choice": lambda: mx.np.random.choice(99, 9, replace=False),
    "orthogonal": lambda: _initial(mx.init.Orthogonal()),
    "msra": lambda: _initial(mx.init.MSRAPrelu()),
    "dropout": lambda: _in_training(gluon.nn.Dropout(0.5)),
    "hybridized dropout": lambda: _in_training(gluon.nn.Dropout(0.5), True),
    "lstm": lambda: _in_training(gluon.rnn.LSTM(4, 2, dropout=0.5)),
    "sampler": lambda: mx.np.array(list(gluon.data.RandomSampler(20))),
    "iterator": lambda: next(mx.io.NDArrayIter(np.arange(20), None, 20, shuffle=True)).data[0],
    "crop": lambda: _image(gluon.data.vision.transforms.RandomResizedCrop(4)),
    "jitter": lambda: _image(gluon.data.vision.transforms.RandomColorJitter(0.5, 0.5, 0.5, 0.1)),
}


@pytest.mark.parametrize("name", RANDOM_CHOICES)
def test_one_seed_fixes_a_random_choice_on_either_engine(name):
    def draw(seed, engine):
        with mx.settings.override(engine=engine):
            mx.random.seed(seed)
            return RANDOM_CHOICES[name]().tolist()

    assert draw(5, "threaded") == draw(5, "sync") != draw(6, "threaded")


@pytest.mark.parametrize("space", [mx.np, nd], ids=["np", "nd"])
@pytest.mark.parametrize("after", ["nothing", "backward", "two passes", "second order", "dropped"])
def test_running_statistics_move_once_whatever_follows_the_forward_pass(form, space, after):
    layer = gluon.nn.BatchNorm(momentum=0.5, in_channels=1)
    layer.initialize()
    x, net = space.array([[2.0], [6.0]]), form(lambda x: layer(x * 1) ** 3)
    x.attach_grad()
    for expected in (2, 3):
        with autograd.record():
            y = net(x)
            if after == "second order":
                autograd.grad(y, x, create_graph=True)[0].backward()
        for _ in range({"backward": 1, "two passes": 2}.get(after, 0)):
            y.backward(retain_graph=True)
        if after != "dropped":
            y.wait_to_read()
        del y
        net(x * 9)
        assert layer.running_mean.data().tolist() == [expected]


@each(
    {
        "len": lambda x: x.sum() / len(x),
        "size": lambda x: x.sum() / x.size,
        "loop": lambda x: sum(row / x.shape[0] for row in x),
        "arange": lambda x: x[mx.np.arange(x.shape[0], dtype="int64")].mean(),
        "nd.reshape": lambda x: x.reshape(x.shape[0]).mean(),
        "nd.shape_array": lambda x: x.sum() / nd.shape_array(x)[0],
        "nd.csr": lambda x: nd.sum(x.tostype("csr")) / x.shape[0],
    }
)
def test_no_size_is_frozen(form, space, entry):
    mean = form(entry)
    for length in (2, 4, 1, 2):
        assert mean(space.arange(length).reshape(length, 1)).item() == (length - 1) / 2

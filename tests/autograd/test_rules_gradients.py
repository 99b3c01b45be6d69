"""Rules about gradients that hold for every op of a kind, and however the op is run."""

import contextlib

import numpy as np
import pytest
from helpers import assert_close, each

import ndengine as mx
from ndengine import autograd, gluon, nd, npx
from ndengine.errors import AutogradError

pytestmark = pytest.mark.filterwarnings("ignore::ndengine.ir.op.StorageFallbackWarning")
inf, nan = np.inf, np.nan


def marked(space, values, req="write", stype=None):
    x = space.array(values, dtype="float32")
    x.attach_grad(req, stype)
    return x


def gradient(function, x, head=None):
    with autograd.record():
        y = function(x)
    y.backward(None if head is None else mx.np.array(head).reshape(y.shape))
    return x.grad.asnumpy()


def _through_numpy(x):
    np.asarray(x, copy=False)[...] = 50


OVERWRITES = {
    "assign": lambda x: x.__setitem__(slice(None), 50),
    "add": lambda x: x.__iadd__(50),
    "view": lambda x: x.reshape(-1)[1:].__imul__(50),
    "detached": lambda x: x.detach().__iadd__(50),
    "out": lambda x: mx.np.exp(x, out=x),
    "mask": lambda x: x.__setitem__(x > 0, 50),
    "positions": lambda x: x.__setitem__([0, 1], 50),
    "shuffle": lambda x: (mx.random.seed(3), mx.np.random.shuffle(x)),
    "numpy": _through_numpy,
    "nd.copyto": lambda x: nd.ones((3,)).copyto(x),
    "nd.random": lambda x: nd.random.uniform(50, 60, out=x),
    "nd.sgd_update": lambda x: nd.sgd_update(x, nd.ones((3,)), lr=50, out=x),
    "nd.optimizer": lambda x: mx.optimizer.SGD(50).update([0], [x], [nd.ones((3,))], [None]),
}


@each(OVERWRITES)
@pytest.mark.parametrize("victim", ["data", "weight", "result"])
def test_no_overwrite_gives_a_wrong_gradient(form, space, entry, victim):
    w, data = marked(space, [0, 1, 2]), space.array([1.0, 2.0, 0.5])
    with autograd.record():
        result = form(lambda w, data: mx.np.exp(w * w * data))(w, data)
    entry({"data": data, "weight": w, "result": result}[victim])
    try:
        result.backward()
    except AutogradError as error:
        assert "changed in place" in str(error)
    else:
        assert_close(w.grad, [0, 4 * np.exp(2), 2 * np.exp(2)])


def test_overwriting_a_recorded_sparse_operand_gives_no_wrong_gradient(form):
    w, data = marked(nd, [[1], [1]]), nd.array([[0, 2], [3, 0]]).tostype("csr")
    with autograd.record():
        y = form(nd.dot)(data, w)
    data *= 50
    with contextlib.suppress(AutogradError):
        y.backward()
        assert w.grad.tolist() == [[3], [2]]


ROWS = [2, 0, 2, 2]
SELECTIONS = {
    "index": lambda x, rows: x[rows],
    "list": lambda x, rows: x[ROWS],
    "negative": lambda x, rows: x[[-1, 0, 2, -1]],
    "pairs": lambda x, rows: x[rows, rows * 0],
    "take": lambda x, rows: mx.np.take(x, rows, axis=0),
    "take_along_axis": lambda x, rows: mx.np.take_along_axis(x, rows[:, None], 0),
    "embedding": lambda x, rows: npx.embedding(rows, x),
    "nd.index": lambda x, rows: x[rows],
    "nd.take": lambda x, rows: nd.take(x, rows),
    "nd.gather_nd": lambda x, rows: nd.gather_nd(x, rows.reshape(1, -1)),
    "nd.Embedding": lambda x, rows: nd.Embedding(rows, x, 3, 1, sparse_grad=True),
    "nd.dot": lambda x, rows: nd.dot(nd.one_hot(rows, 3).tostype("csr"), x),
}


@each(SELECTIONS)
@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_every_selection_and_every_pass_is_added_once(form, space, entry, stype):
    x, rows = marked(space, np.ones((3, 1)), "add", stype), space.array(ROWS, dtype="int64")
    thrice = form(lambda x: entry(x, rows) + entry(x, rows) + entry(x, rows))
    for passes in (1, 2):
        found = gradient(thrice, x, [1, 2, 4, 8])
        assert found.ravel().tolist() == [6 * passes, 0, 39 * passes]


@each(
    {
        "max": lambda x: x.max(),
        "min": lambda x: -(-x).min(axis=0),
        "nanmax": lambda x: mx.np.nanmax(x),
        "maximum": lambda x: mx.np.maximum(mx.np.maximum(x[0], x[1]), mx.np.maximum(x[2], x[3])),
        "fmax": lambda x: mx.np.fmax(x[0], x[1]),
        "itself": lambda x: mx.np.minimum(x[0], x[0]),
        "ptp": lambda x: mx.np.ptp(x) + x[2],
        "median": lambda x: mx.np.median(x),
        "sort": lambda x: mx.np.sort(x)[-1],
        "norm": lambda x: mx.np.linalg.norm(x, inf),
        "nd.max": lambda x: nd.max(x),
        "nd.topk": lambda x: nd.topk(x, ret_typ="value"),
        "nd.Pooling": lambda x: nd.Pooling(x.reshape(1, 1, 2, 2), kernel=(2, 2)),
        "nd.global": lambda x: nd.Pooling(x.reshape(1, 1, 2, 2), global_pool=True),
        "nd.csr": lambda x: nd.maximum(*[x[:1].reshape(1, 1).tostype("csr")] * 2),
    }
)
def test_tied_elements_share_one_gradient(form, space, entry):
    found = gradient(form(entry), marked(space, [7, 7, 1, 7]), 6.0)
    assert found.min() >= 0 and found[2] == 0 and found.sum() == pytest.approx(6)


@each(
    {
        "power 0": (lambda x: x**0, 0),
        "power 1": (lambda x: x**1.0, 1),
        "power 7": (lambda x: x**7, 0),
        "powers": (lambda x: x[:, None] ** mx.np.arange(4), 1),
        "exponent": (lambda x: mx.np.zeros(2) ** (x + 2), 0),
        "norm": (lambda x: mx.np.linalg.norm(x), 0),
        "norm 3": (lambda x: mx.np.linalg.norm(x, 3), 0),
        "frobenius": (lambda x: mx.np.linalg.norm(x[None], "fro"), 0),
        "hypot": (lambda x: mx.np.hypot(x, x), 0),
        "std": (lambda x: mx.np.std(x), 0),
        "abs": (lambda x: abs(x), 0),
        "prod": (lambda x: mx.np.prod(x + mx.np.array([0, 3])), [3, 0]),
        "cumprod": (lambda x: mx.np.cumprod(x + mx.np.array([0, 3])), [4, 0]),
        "sinc": (lambda x: mx.np.sinc(x), 0),
        "det": (lambda x: mx.np.linalg.det(mx.np.diag(x + mx.np.array([0, 3]))), [3, 0]),
        "saturated sigmoid": (lambda x: npx.sigmoid(x + mx.np.array([-200, 200])), 0),
        "saturated softplus": (lambda x: npx.activation(x + 200, "softrelu"), 1),
        "saturated elu": (lambda x: npx.leaky_relu(x + 200, act_type="elu"), 1),
        "logaddexp": (lambda x: mx.np.logaddexp(x, -inf), 1),
        "masked logits": (lambda x: npx.log_softmax(x + mx.np.array([0, -inf]))[0], 0),
        "nd.power": (lambda x: nd.power(x, 0) + nd.broadcast_power(x, nd.ones(1)), 1),
        "nd.norm": (lambda x: nd.norm(x), 0),
        "nd.hypot": (lambda x: nd.broadcast_hypot(x, x), 0),
        "nd.prod": (lambda x: nd.prod(x), 0),
        "nd.sparse norm": (lambda x: nd.norm(x.reshape(1, 2).tostype("csr")), 0),
        "nd.cosine loss": (
            lambda x: gluon.loss.CosineEmbeddingLoss()(*[x.reshape(1, 2)] * 2, nd.ones(1)),
            0,
        ),
    }
)
def test_a_gradient_at_zero_is_not_nan(form, space, entry):
    function, expected = entry
    assert_close(gradient(form(function), marked(space, [0, 0])), np.broadcast_to(expected, 2))


def _assigned(x, keep):
    y = x * 1
    y[~keep] = 9
    return y


@each(
    {
        "where": lambda x, keep: mx.np.where(keep, x, 9),
        "otherwise": lambda x, keep: mx.np.where(~keep, 9, x),
        "select": lambda x, keep: mx.np.select([keep], [x], 9),
        "assign": _assigned,
        "nan_to_num": lambda x, keep: mx.np.nan_to_num(x, nan=9, posinf=9),
        "fmin": lambda x, keep: mx.np.fmin(x, 9),
        "triu": lambda x, keep: mx.np.triu(x[None, ::-1], 2)[0, ::-1] + 9 * ~keep,
        "nd.where": lambda x, keep: nd.where(keep, x, nd.full(4, 9)),
        "nd.SequenceMask": lambda x, keep: nd.SequenceMask(
            x.reshape(4, 1), nd.array([2]), use_sequence_length=True, value=9
        ).reshape(4),
    }
)
def test_what_is_not_chosen_passes_neither_value_nor_gradient(form, space, entry):
    keep = space.array([1, 1, 0, 0], dtype="bool")
    x, function = marked(space, [1, 4, nan, inf]), form(lambda x: entry(x, keep))
    assert function(x).tolist() == [1, 4, 9, 9]
    assert gradient(function, x, [2, 3, nan, inf]).tolist() == [2, 3, 0, 0]


@each(
    {
        "sin": (mx.np.sin, lambda x: -np.sin(x)),
        "power": (lambda x: x**3, lambda x: 6 * x),
        "quotient": (lambda x: 1 / x, lambda x: 2 / x**3),
        "product": (lambda x: mx.np.diag(x) @ x, lambda x: 2),
        "nd.sqrt": (nd.sqrt, lambda x: -(x**-1.5) / 4),
        "nd.tanh": (nd.tanh, lambda x: -2 * np.tanh(x) / np.cosh(x) ** 2),
        "nd.relu": (nd.relu, lambda x: 0),
        "nd.sparse": (lambda x: nd.square(x.tostype("row_sparse")), lambda x: 2),
    }
)
def test_a_second_derivative_is_linear_in_both_head_gradients(form, space, entry):
    (function, curvature), points = entry, np.array([0.25, 1.5, 3])
    x, first, second = marked(space, points), np.array([2, -3, 0.5]), np.array([5, 0.25, -1])
    with autograd.record():
        (slope,) = autograd.grad(form(function)(x), x, space.array(first), create_graph=True)
    slope.backward(space.array(second))
    assert_close(x.grad, first * second * curvature(points))


@pytest.mark.parametrize("kernels", ["reference", "generated"])
def test_an_inverse_root_cubed_agrees_with_power_at_the_ends(kernels):
    # Pairwise forces put an infinite distance on the diagonal.
    values = np.array([0, 4, inf, -inf], "float32")
    with mx.settings.override(kernels=kernels):
        slopes = gradient(lambda x: x**-1.5, marked(mx.np, values))
        assert slopes.tolist() == [-inf, -1.5 / 32, 0, 0]
        assert (mx.np.array([-0.0, *values]) ** -1.5).tolist() == [inf, inf, 0.125, 0, 0]
        assert (mx.np.array([4096], dtype="float16") ** -1.5).item() == 2.0**-18
        assert_close(mx.np.array([-4], dtype="complex64") ** -1.5, [0.125j])

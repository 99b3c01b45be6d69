"""Trainers and optimizers."""

import numpy as np
import pytest
from helpers import assert_close, plans_made

import ndengine as mx
from ndengine import autograd, gluon, optimizer
from ndengine.gluon import nn

START = np.array([1.0, -2.0, 0.5])


def weight(values=START, **settings):
    parameter = gluon.Parameter(shape=len(values), init=mx.init.Constant(values), **settings)
    parameter.initialize()
    return parameter


def descend(trainer, parameters, steps=1, **options):
    """Minimise half the sum of squares, whose gradient is the weight itself."""
    for _ in range(steps):
        with autograd.record():
            losses = [p.data() * p.data() / 2 for p in parameters if p.grad_req != "null"]
        autograd.backward(losses)
        trainer.step(1, **options)


@pytest.mark.parametrize(
    ("name", "ours", "peer", "theirs"),
    [
        ("sgd", {"momentum": 0.9}, "SGD", {"momentum": 0.9}),
        ("nag", {}, "SGD", {"momentum": 0.9, "nesterov": True}),
        ("adam", {"epsilon": 0}, "Adam", {"eps": 0}),
        ("adamax", {"epsilon": 0}, "Adamax", {"eps": 0}),
        ("nadam", {}, "NAdam", {}),
        ("adagrad", {}, "Adagrad", {"eps": 1e-6}),
        ("adadelta", {}, "Adadelta", {}),
        ("rmsprop", {}, "RMSprop", {"alpha": 0.9}),
    ],
)
def test_optimizers_agree_with_pytorch(name, ours, peer, theirs):
    torch = pytest.importorskip("torch", reason="PyTorch is the witness")
    mine = [weight(dtype="float64"), weight(dtype="float64")]
    descend(gluon.Trainer(mine, name, {"learning_rate": 0.1, "wd": 0.2, **ours}), mine, 5)
    other = torch.tensor(START, requires_grad=True)
    rule = getattr(torch.optim, peer)([other], lr=0.1, weight_decay=0.2, **theirs)
    for _ in range(5):
        other.grad = other.detach().clone()
        rule.step()
    assert_close(mine[1].data(), other.detach().numpy(), 1e-6)


def test_a_prepared_step_follows_every_change():
    a, b = weight(), weight()
    trainer = gluon.Trainer([a, b], "sgd", {"learning_rate": 0.5})
    expected = np.array([START, START])

    def check(*factors):
        expected[...] *= np.array(factors)[:, None]
        descend(trainer, [a, b], 1)
        assert_close(mx.np.stack([a.data(), b.data()]), expected)

    check(0.5, 0.5)
    trainer.set_learning_rate(0.25)
    with plans_made() as made:
        check(0.75, 0.75)
    assert "sgd_update" not in made
    b.lr_mult = 2
    check(0.75, 0.5)
    trainer.optimizer.wd, b.wd_mult = 1.0, 0
    check(0.5, 0.5)
    a.grad_req = "null"
    check(1, 0.5)
    a.grad_req = "write"
    a.initialize(force_reinit=True)
    expected[0] = START
    check(0.5, 0.5)
    trainer.optimizer.clip_gradient = 0.0
    check(0.75, 1)


def test_a_schedule_sets_the_rate():
    w, schedule = weight(), mx.lr_scheduler.FactorScheduler(1, 0.5, base_lr=0.5)
    trainer = gluon.Trainer([w], "sgd", {"lr_scheduler": schedule})
    descend(trainer, [w], 3)
    assert_close(w.data(), START * 0.5 * 0.75 * 0.875)
    assert trainer.learning_rate == 0.125
    with pytest.raises(ValueError, match="scheduler"):
        trainer.set_learning_rate(1)


def test_stale_gradients():
    used, spare = weight(), weight()
    trainer = gluon.Trainer({"used": used, "spare": spare}, "sgd", {"learning_rate": 0.5})
    descend(trainer, [used, spare], 2)
    with pytest.raises(mx.MXNetError, match=r"\['spare'\]"):
        descend(trainer, [used])
    assert_close(used.data(), START / 4)
    trainer.step(1, ignore_stale_grad=True)
    assert_close(used.data(), START / 8)
    assert_close(spare.data(), START / 4)


def test_master_weights_keep_small_steps():
    for multi_precision, result in (False, 1), (True, 0.9999**20):
        w = weight(np.ones(3), dtype="float16")
        settings = {"learning_rate": 1e-4, "multi_precision": multi_precision}
        descend(gluon.Trainer([w], "sgd", settings), [w], 20)
        assert_close(w.data(), np.full(3, result), 2e-4)


def test_state_follows_the_dtype_of_the_weight():
    w = weight()
    trainer = gluon.Trainer([w], "adam")
    descend(trainer, [w])
    w.cast("float64")
    descend(trainer, [w])
    assert [x.dtype for x in trainer._updater.states[0]] == ["float64"] * 2
    assert_close(w.data(), START - 0.002 * np.sign(START), 1e-6)


class Halving(optimizer.Optimizer):
    def create_state(self, index, weight):
        return mx.np.zeros_like(weight)

    def step(self, indices, weights, grads, states):
        for index, weight, grad, state in zip(indices, weights, grads, states, strict=True):
            self._update_count(index)
            state[:] = grad * self.rescale_grad
            weight -= self._get_lr(index) * state


@optimizer.register
class OldHalving(optimizer.Optimizer):
    def update(self, index, weight, grad, state):
        self._update_count(index)
        weight[:] -= self._get_lr(index) * grad


class DoubledSGD(optimizer.SGD):
    def update(self, indices, weights, grads, states):
        super().update(indices, weights, [2 * grad for grad in grads], states)

    def _get_lr(self, index):
        return super()._get_lr(index) / 2


@pytest.mark.parametrize("kind", [Halving, OldHalving, DoubledSGD])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_optimizers_written_by_users(kind, dtype):
    w = weight(lr_mult=2, dtype=dtype)
    rule = kind(learning_rate=0.25, multi_precision=True)
    descend(gluon.Trainer([w], rule), [w], 2)
    assert_close(w.data(), START / 4)
    assert rule.num_update == 2


def test_an_updater_on_plain_arrays():
    rule = optimizer.create("SGD", learning_rate=1, momentum=0.5, param_idx2name={0: "w"})
    rule.set_lr_mult({"w": 0.5})
    update, w = optimizer.get_updater(rule), mx.nd.zeros(1)
    for _ in range(2):
        update(0, mx.nd.ones(1), w)
    assert w.asscalar() == -1.25


@pytest.mark.parametrize("hybridize", [False, True])
@pytest.mark.parametrize("in_two_halves", [False, True])
def test_several_devices_train_like_one(hybridize, in_two_halves):
    def trained(devices):
        net = nn.Dense(2)
        net.initialize(mx.init.Constant(0.1), devices)
        net.hybridize(hybridize)
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"momentum": 0.5})
        for _ in range(3):
            parts = gluon.utils.split_and_load(np.eye(5, 3), devices, even_split=False)
            with autograd.record():
                losses = [(net(x) - 1) ** 2 for x in parts]
            autograd.backward(losses)
            if in_two_halves:
                trainer.allreduce_grads()
            (trainer.update if in_two_halves else trainer.step)(5)
        return net.weight.list_data()

    (single,) = trained([mx.cpu()])
    copies = trained([mx.cpu(1), mx.cpu(2)])
    assert [x.device for x in copies] == [mx.cpu(1), mx.cpu(2)]
    for values in copies:
        assert_close(values, single.asnumpy())


@pytest.mark.parametrize("check_isfinite", [False, True])
def test_clip_global_norm(check_isfinite):
    arrays = [mx.np.array([3.0]), mx.np.array([[4.0]], device=mx.cpu(1))]
    for max_norm in (10, 1):
        assert float(gluon.utils.clip_global_norm(arrays, max_norm, check_isfinite)) == 5
    assert_close(arrays[0], [0.6])
    assert_close(arrays[1], [[0.8]])


@pytest.mark.parametrize("check_isfinite", [False, True])
def test_clip_global_norm_of_gradients_whose_squares_overflow(check_isfinite):
    arrays = [mx.np.array([3e25]), mx.nd.array([[4e25]]).tostype("row_sparse")]
    assert float(gluon.utils.clip_global_norm(arrays, 1, check_isfinite)) == pytest.approx(5e25)
    assert_close(arrays[0], [0.6])
    assert_close(arrays[1], [[0.8]])


def test_bad_arguments():
    with pytest.raises(ValueError, match="no optimizer called 'adm'"):
        gluon.Trainer([], "adm")
    with pytest.raises(TypeError, match="momentun"):
        gluon.Trainer([], "sgd", {"momentun": 0.9})
    with pytest.raises(NotImplementedError, match="dist_sync"):
        gluon.Trainer([], "sgd", kvstore="dist_sync")
    with pytest.raises(ValueError, match="even_split"):
        gluon.utils.split_data(mx.np.ones(5), 2)

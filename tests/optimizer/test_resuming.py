"""Training that is stopped and resumed gives the same bits as training straight through."""

import io
import json
import pickle

import numpy as np
import pytest
from exported_nets import chain
from places import DATA

import ndengine as mx
from ndengine import gluon
from ndengine.errors import FormatError, ParameterMismatch
from ndengine.gluon import nn

X = mx.np.array(np.random.default_rng(0).normal(size=(5, 3)))


class Averaging(mx.optimizer.Optimizer):
    def create_state(self, index, weight):
        return {"steps": 0, "sums": [weight * 0, None]}

    def update(self, index, weight, grad, state):
        state["steps"] += 1
        state["sums"][0] += grad
        weight -= self.lr * state["sums"][0] / state["steps"]


def start(optimizer, dtype="float32", width=2, **options):
    net = chain(nn.Dense(width), nn.BatchNorm(), nn.Dropout(0.2))
    net.initialize()
    net.cast(dtype)
    optimizer = Averaging() if optimizer == "custom" else mx.optimizer.create(optimizer, **options)
    return net, gluon.Trainer(net.collect_params(), optimizer)


def train(net, trainer, steps):
    for step in steps:
        mx.random.seed(step)
        with mx.autograd.record():
            loss = (net(X.astype(net[0].weight.dtype)) - 1) ** 2
        loss.backward()
        trainer.step(5)
        if step == 1 and trainer.optimizer.lr_scheduler is None:
            trainer.set_learning_rate(0.03)
    return [p.data().tolist() for p in net.collect_params().values()]


NAMES = "sgd nag signum adam adamw adamax nadam adabelief adagrad adadelta rmsprop ftrl lamb custom"
CASES = [
    (name, {}) for name in NAMES.split() if name in ("custom", *mx.optimizer.Optimizer.opt_registry)
]
CASES += [
    ("sgd", {"momentum": 0.9, "wd": 0.1, "dtype": "float16", "multi_precision": True}),
    ("adam", {"lr_scheduler": mx.lr_scheduler.FactorScheduler(2, 0.5), "learning_rate": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_resuming(tmp_path, name, options):
    with mx.settings.override(kernels="reference"):
        net, trainer = start(name, **options)
        train(net, trainer, range(3))
        net.save_parameters(tmp_path / "params")
        trainer.save_states(tmp_path / "states")
        straight = train(net, trainer, range(3, 6))
        for net, trainer in (net, trainer), start(name, **options):  # noqa: B020
            trainer.load_states(tmp_path / "states")
            net.load_parameters(tmp_path / "params")
            assert train(net, trainer, range(3, 6)) == straight


def test_states_of_another_trainer_change_nothing(tmp_path):
    net, trainer = start("adam")
    train(net, trainer, range(2))
    trainer.save_states(tmp_path / "states")
    other = start("sgd", width=3, lr_scheduler=mx.lr_scheduler.FactorScheduler(2))[1]
    pattern = r"(?s)was Adam, but is SGD.*but is FactorScheduler.*shape \(2, 3\)"
    with pytest.raises(ParameterMismatch, match=pattern):
        other.load_states(tmp_path / "states")
    assert other.optimizer.num_update == 0 and not other._updater.states


def states_file(description, **arrays):
    text = np.frombuffer(json.dumps(description).encode(), "uint8")
    np.savez(file := io.BytesIO(), ndengine_optimizer_states=text, **arrays)
    return io.BytesIO(file.getvalue())


def test_version_1_keeps_its_meaning():
    description = json.loads((DATA / "trainer-states-1.json").read_text())
    mean, square = np.float32([0.5]), np.float32([4])
    weight = gluon.Parameter(shape=1, init="zeros")
    weight.initialize()
    trainer = gluon.Trainer([weight], "adam", {"lr_scheduler": mx.lr_scheduler.FactorScheduler(99)})
    trainer.load_states(states_file(description, state0=mean, state1=square))
    with mx.autograd.record():
        y = 2 * weight.data()
    y.backward()
    trainer.step(1)
    mean, square, rate = 0.5 * mean + 0.5 * 2, 0.75 * square + 0.25 * 4, 0.5 * 0.1
    step = rate * mean / (1 - 0.5**4) / np.sqrt(square / (1 - 0.75**4))
    np.testing.assert_allclose(weight.data().asnumpy(), -step, rtol=1e-6)
    trainer.save_states(file := io.BytesIO())
    file.seek(0)
    written = json.loads(np.load(file)["ndengine_optimizer_states"].tobytes())
    assert written["weights"] == [description["weights"][0] | {"updates": 4}]
    for role in "optimizer", "scheduler":
        assert written[role]["settings"].keys() >= description[role]["settings"].keys()


@pytest.mark.parametrize(
    ("file", "kind", "cause"),
    [
        (io.BytesIO(pickle.dumps({}, 2)), FormatError, "pickle"),
        (states_file({"version": 2}), NotImplementedError, "later version"),
        (states_file({"version": 1}), FormatError, "damaged"),
        (states_file([]), FormatError, "damaged"),
    ],
)
def test_wrong_files(file, kind, cause):
    with pytest.raises(kind, match=f"^load_states: .*{cause}"):
        start("sgd")[1].load_states(file)


def test_an_updater_gives_its_states_as_bytes():
    updaters = [mx.optimizer.get_updater(mx.optimizer.SGD(momentum=0.5)) for _ in range(2)]
    updaters[0]("w", mx.nd.ones(1), mx.nd.zeros(1))
    updaters[1].set_states(updaters[0].get_states())
    updaters[1]("w", mx.nd.zeros(1), weight := mx.nd.zeros(1))
    assert weight.item() == pytest.approx(-0.05)


def test_resuming_with_sparse_gradients(tmp_path):
    def begin():
        net = nn.Embedding(5, 2, sparse_grad=True)
        net.initialize()
        return net, gluon.Trainer(net.collect_params(), "adam", {"lazy_update": True})

    def step(net, trainer, rows):
        with mx.autograd.record():
            loss = net(mx.np.array(rows)) ** 2
        loss.backward()
        trainer.step(1)
        return net.weight.data().tolist()

    first, second = begin(), begin()
    step(*first, [0, 3])
    first[0].save_parameters(tmp_path / "params")
    first[1].save_states(tmp_path / "states")
    second[0].load_parameters(tmp_path / "params")
    second[1].load_states(tmp_path / "states")
    assert step(*second, [3, 4]) == step(*first, [3, 4])

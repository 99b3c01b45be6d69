"""Files that a released ndengine saved open whole today.

Each folder of `tests/data/released` is named for the commit that saved it.
`python test_released_files.py FOLDER` saves a new set with the ndengine that is installed.
"""

import pickle
import sys
from pathlib import Path

import numpy
import pytest

import ndengine as mx
from ndengine import autograd, gluon, nd, np, npx

TOKENS = numpy.arange(12).reshape(3, 4) % 7
VALUES = numpy.arange(6, dtype="float32").reshape(2, 3)
releases = pytest.mark.parametrize(
    "folder", sorted((Path(__file__).parents[1] / "data/released").iterdir()), ids=lambda p: p.name
)


def network():
    net = gluon.nn.HybridSequential()
    net.add(
        gluon.nn.Embedding(7, 5),
        gluon.rnn.LSTM(6, layout="NTC"),
        gluon.nn.Conv1D(3, 3),
        gluon.nn.BatchNorm(),
    )
    net.add(gluon.nn.Dense(2))
    net.hybridize()
    return net


def train(net, trainer):
    with autograd.record():
        loss = (net(np.asarray(TOKENS)) - 1) ** 2
    loss.backward()
    trainer.step(3)
    return net(np.asarray(TOKENS)).asnumpy()


def save(folder):
    mx.random.seed(0)
    net = network()
    net.initialize(mx.init.Xavier())
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 0.01, "epsilon": 1e-3})
    outputs = [train(net, trainer) for _ in range(3)]
    net.save_parameters(str(folder / "net.params"))
    net.save_parameters(str(folder / "net.safetensors"))
    trainer.save_states(str(folder / "net.states"))
    net.export(str(folder / "exported"))
    (folder / "net.pickle").write_bytes(pickle.dumps(net))
    numpy.savez(folder / "expected.npz", saved=outputs[-1], resumed=train(net, trainer))
    arrays = {
        "dense": nd.array(VALUES),
        "csr": nd.array(VALUES).tostype("csr"),
        "np": np.array(VALUES, "bfloat16"),
    }
    nd.save(str(folder / "arrays.params"), arrays)
    symbol = mx.sym.np.cumprod(mx.sym.var("x").as_np_ndarray() + 1, axis=1)
    symbol.save(str(folder / "own-op-symbol.json"))
    (folder / "things.pickle").write_bytes(pickle.dumps((arrays, symbol, mx.cpu(1))))


def gives(net, folder):
    numpy.testing.assert_allclose(
        net(np.asarray(TOKENS)).asnumpy(), numpy.load(folder / "expected.npz")["saved"], 1e-4
    )


@releases
@pytest.mark.parametrize("name", ["net.params", "net.safetensors"])
def test_training_resumes(folder, name):
    net = network()
    net.load_parameters(str(folder / name))
    gives(net, folder)
    trainer = gluon.Trainer(net.collect_params(), "adam")
    trainer.load_states(str(folder / "net.states"))
    numpy.testing.assert_allclose(
        train(net, trainer), numpy.load(folder / "expected.npz")["resumed"], 1e-3
    )


@releases
def test_exported_and_pickled_networks(folder):
    files = str(folder / "exported-symbol.json"), ["data"], str(folder / "exported-0000.params")
    gives(gluon.SymbolBlock.imports(*files), folder)
    gives(pickle.loads((folder / "net.pickle").read_bytes()), folder)


@releases
def test_arrays_and_symbols(folder):
    pickled, symbol, device = pickle.loads((folder / "things.pickle").read_bytes())
    assert device == mx.cpu(1)
    for arrays in pickled, npx.load(str(folder / "arrays.params")):
        assert arrays["csr"].stype == "csr" and str(arrays["np"].dtype) == "bfloat16"
        assert all((x.asnumpy() == VALUES).all() for x in arrays.values())
    for each in symbol, mx.sym.load(str(folder / "own-op-symbol.json")):
        assert (
            each.eval(x=np.array(VALUES))[0].asnumpy().tolist() == (VALUES + 1).cumprod(1).tolist()
        )


if __name__ == "__main__":
    save(Path(sys.argv[1]))

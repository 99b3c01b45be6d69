"""Files that real MXNet wrote, in a checkout that has ../shared/mxnet-files beside it."""

import json

import numpy as np
import pytest
from places import SHARED

import ndengine as mx

FOLDER = SHARED / "mxnet-files"
ABSENT = "there is no ../shared/mxnet-files folder"


def entries(*kinds):
    if not FOLDER.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=ABSENT))]
    listed = json.loads((FOLDER / "manifest.json").read_text())["entries"]
    return [pytest.param(x, id=x["id"]) for x in listed if x["kind"] in kinds]


def assert_near(actual, expected):
    assert actual.shape == expected.shape
    assert abs(actual.asnumpy() - expected).max() <= 1e-4 * abs(expected).max()


def check_arrays(found, entry):
    expected = np.load(FOLDER / entry["expected"])
    if entry["container"] == "dict":
        assert sorted(found) == sorted(x["name"] for x in entry["arrays"])
        found = [found[x["name"]] for x in entry["arrays"]]
    assert type(found) is list
    for x, about in zip(found, entry["arrays"], strict=True):
        assert [x.dtype.name, list(x.shape), x.stype] == [
            about[k] for k in ("dtype", "shape", "stype")
        ]
        values = expected[about["key"]]
        assert x.asnumpy().astype(values.dtype).tobytes() == values.tobytes()
        for part in ("data", "indices", "indptr"):
            if (key := f"{about['key']}_{part}") in expected:
                np.testing.assert_array_equal(getattr(x, part).asnumpy(), expected[key])


@pytest.mark.parametrize("entry", entries("arrays"))
def test_arrays_are_exact(entry, tmp_path):
    path = FOLDER / entry["path"]
    check_arrays(mx.nd.load_frombuffer(path.read_bytes()), entry)
    found = mx.npx.load(path)
    check_arrays([found] if entry["container"] == "single" else found, entry)
    with mx.np_shape(entry["np_shape"]):
        mx.nd.save(tmp_path / "again", mx.nd.load(path))
    check_arrays(mx.nd.load(tmp_path / "again"), entry)
    if (
        entry.get("writer") == "nd.save"
        and "stale" not in entry["id"]
        and "upstream" not in entry["id"]
    ):
        assert (tmp_path / "again").read_bytes() == path.read_bytes()


def check_block(block, entry):
    expected = np.load(FOLDER / entry["expected"])
    inputs = [mx.np.array(expected[x["key"]], x["dtype"]) for x in entry["inputs"]]
    keys = [x.get("grad_key") for x in entry["inputs"]]
    for x in inputs:
        x.attach_grad()
    with (mx.autograd.record if any(keys) else mx.autograd.pause)(train_mode=False):
        outputs = block(*inputs)
        outputs = outputs if isinstance(outputs, list) else [outputs]
        total = sum((y * y).sum() for y in outputs)
    for y, key in zip(outputs, entry["outputs"], strict=True):
        assert_near(y, expected[key])
    if any(keys):
        total.backward(train_mode=False)
        for x, key in zip(inputs, keys, strict=True):
            assert_near(x.grad, expected[key])


@pytest.mark.parametrize("entry", entries("model", "public_model"))
def test_models_as_blocks(entry):
    names = [x["name"] for x in entry["inputs"]]
    block = mx.gluon.SymbolBlock.imports(FOLDER / entry["symbol"], names, FOLDER / entry["params"])
    check_block(block, entry)


@pytest.mark.parametrize("entry", entries("model", "public_model"))
def test_models_bound(entry):
    expected = np.load(FOLDER / entry["expected"])
    prefix, _, epoch = entry["params"].removesuffix(".params").rpartition("-")
    symbol, args, states = mx.model.load_checkpoint(FOLDER / prefix, int(epoch))
    args |= {x["name"]: mx.nd.array(expected[x["key"]], dtype=x["dtype"]) for x in entry["inputs"]}
    keys = {x["name"]: x["grad_key"] for x in entry["inputs"] if x.get("grad_key")}
    grads = {name: mx.nd.zeros_like(args[name]) for name in keys}
    executor = symbol.bind(mx.cpu(), args, grads, aux_states=states)
    outputs = executor.forward()
    for y, key in zip(outputs, entry["outputs"], strict=True):
        assert_near(y, expected[key])
    if keys:
        executor.backward([2 * y for y in outputs], is_train=False)
        for name, key in keys.items():
            assert_near(grads[name], expected[key])


@pytest.mark.parametrize("version", ["1.9.1", "2.0.0b1"])
@pytest.mark.skipif(not FOLDER.exists(), reason=ABSENT)
def test_recurrent_parameters_of_both_versions(version):
    class Net(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.gru = mx.gluon.rnn.GRU(10, num_layers=2)
            self.out = mx.gluon.nn.Dense(expected["output_0"].shape[-1], flatten=False)

        def forward(self, x, state):
            y, (state,) = self.gru(x, [state])
            return self.out(y), state

    folder = FOLDER / "models" / f"mxnet-{version}" / "gru"
    expected = np.load(folder / "expected.npz")
    net = Net()
    net.load_parameters(folder / "gru.gluon.params")
    outputs = net(*(mx.np.array(expected[f"input_data{k}"]) for k in range(2)))
    for k, y in enumerate(outputs):
        assert_near(y, expected[f"output_{k}"])

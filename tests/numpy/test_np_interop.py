"""Arrays going to and coming from other libraries."""

import copy
import io
import pickle

import numpy
import pytest
from helpers import assert_close, leaf, on_workers

import ndengine as mx
from ndengine import np


def test_numpy_functions_stay_on_the_tape():
    x = leaf([1, 2, 3])
    with mx.autograd.record():
        y = numpy.sum(numpy.ones(3) * numpy.square(x)) + numpy.linalg.norm(x, ord=1)
    y.backward()
    assert isinstance(y, np.ndarray)
    assert_close(x.grad, [3, 5, 7])


def test_numpy_computes_what_we_lack():
    x = np.array([1, 2, 3])
    assert_close(numpy.add.reduceat(x, [0, 2]), [3, 3])
    assert_close(numpy.pad(x, 1, "reflect", reflect_type="odd"), [0, 1, 2, 3, 4])
    total = numpy.ones(3)
    total += x
    assert isinstance(total, numpy.ndarray) and total.tolist() == [2, 3, 4]
    numpy.add.at(x, [0, 0], 1)
    assert x.tolist() == [3, 2, 3]
    numpy.testing.assert_allclose(x, [3, 2, 3])


def test_numpy_cannot_drop_a_gradient():
    x = leaf([1, 2, 3])
    with mx.autograd.record(), pytest.raises(mx.MXNetError, match=r"^add: it has no gradient"):
        numpy.add.reduceat(x * 2, [0, 2])


def test_asarray_copies_unless_told_not_to():
    x = np.zeros(2)
    numpy.asarray(x)[0] = 1
    numpy.asarray(x, copy=False)[1] = 2
    assert x.tolist() == [0, 2]


@pytest.mark.parametrize("share", [np.from_numpy, np.from_dlpack])
def test_borrowed_memory_is_never_used_late(share):
    memory = numpy.ones((300, 300))[::-1, ::2]
    x = share(memory)
    assert np.shares_memory(x, memory) and x.dtype == "float64"
    with on_workers():
        for step in range(1, 6):
            total = (x @ x.T).mean() + x.sum() * 0
            x += 1
            assert memory.min() == 2 * step
            memory += 1
            assert total.item() == 150 * (2 * step - 1) ** 2


def test_export_waits_and_keeps_sharing():
    with on_workers():
        x = np.ones((200, 200)) @ np.ones((200, 200))
        view = numpy.from_dlpack(x.T)
        assert view[0, 0] == 200
        x += 1
        assert view[0, 0] == 201
    assert not numpy.shares_memory(numpy.from_dlpack(x, copy=True), view)
    assert np.shares_memory(np.from_dlpack(x.to_dlpack_for_write()), x)


def test_a_write_by_the_owner_does_not_change_a_gradient():
    memory = numpy.full(2, 3, "float32")
    x = leaf([1, 1])
    with mx.autograd.record():
        y = x * np.from_numpy(memory)
    memory[:] = 0
    y.backward()
    assert x.grad.tolist() == [3, 3]


def test_read_only_memory_is_not_shared():
    memory = numpy.ones(2)
    memory.flags.writeable = False
    assert not np.shares_memory(np.from_dlpack(memory), memory)
    with pytest.raises(ValueError, match="read-only"):
        np.from_numpy(memory)


def test_torch_shares_both_ways():
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(3)
    x = np.from_dlpack(tensor)
    x += 1
    torch.from_dlpack(x).mul_(5)
    assert x.tolist() == tensor.tolist() == [5, 5, 5]


@pytest.mark.parametrize("dtype", ["bool", "uint16", "bfloat16", "float64", "complex64"])
def test_pickle_and_deepcopy(dtype):
    x = np.array([[1, 0], [0, 1]], dtype, mx.cpu(1))[:, ::-1]
    for twin in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), copy.copy(x)):
        assert (type(twin), twin.dtype, twin.device) == (np.ndarray, x.dtype, x.device)
        assert np.array_equal(twin, x) and not np.shares_memory(twin, x)


def test_copyto_another_device_and_dtype():
    there = np.zeros(2, "int32", ctx=mx.cpu(1))
    assert np.ones(2).copyto(there) is there and there.tolist() == [1, 1]


def test_text():
    assert repr(np.eye(2)) == "array([[1., 0.],\n       [0., 1.]])"
    assert repr(np.ones(1, "int8", ctx=mx.cpu(1))) == "array([1], dtype=int8, device=cpu(1))"
    assert f"{np.array(0.5)} {np.array([2 / 3]):.2f} {np.ones(2)}" == "0.5 0.67 [1. 1.]"
    file = io.StringIO()
    np.savetxt(file, np.eye(2))
    assert repr(np.genfromtxt(io.StringIO(file.getvalue()))) == repr(np.eye(2, dtype="f8"))


def test_numpy_files(tmp_path):
    x = np.array([0.1, 2], "float64")
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "x.npz", x, twice=2 * x)
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), x, strict=True)
    assert np.load(tmp_path / "x.npz")["twice"].tolist() == [0.2, 4]


def test_namespace():
    xp = np.ones(1).__array_namespace__(api_version="2025.12")
    info = xp.__array_namespace_info__()
    assert xp is np
    assert info.default_dtypes()["real floating"] == xp.asarray(1.0).dtype
    assert list(info.dtypes(kind="real floating")) == ["float32", "float64"]


def test_scipy():
    from scipy import integrate, linalg, special

    x = np.linspace(0, 1, 5)
    assert_close(integrate.simpson(x * x, x=x), 1 / 3, 1e-6)
    assert_close(special.erf(x), special.erf(x.asnumpy()))
    assert_close(linalg.solve(2 * np.eye(5), x), x / 2)


def test_pandas():
    pandas = pytest.importorskip("pandas")
    x = np.arange(4)
    assert pandas.Series(x).sum() == 6
    assert pandas.DataFrame(x.reshape(2, 2))[1].tolist() == [1, 3]
    assert pandas.DataFrame({"x": x})["x"].dtype == "float32"
    assert np.array(pandas.Series([1.5])).tolist() == [1.5]


def test_matplotlib():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes, x = figure.subplots(), np.linspace(0, 1, 4)
    (line,) = axes.plot(x, x * x)
    axes.scatter(x, x, c=x)
    axes.bar(x, x)
    axes.errorbar(x, x, x)
    axes.fill_between(x, x, x + 1)
    axes.contourf(*np.meshgrid(x, x), x[:, None] * x)
    axes.imshow(np.eye(3))
    assert axes.hist(x, 2)[0].tolist() == [2, 2]
    figure.savefig(io.BytesIO(), format="raw", dpi=20)
    assert_close(line.get_xydata(), np.stack([x, x * x], 1))

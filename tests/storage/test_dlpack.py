"""DLPack: bfloat16 in both directions, and views that run backwards."""

import gc
import weakref

import numpy
import pytest

from ndengine import nd, np, npx
from ndengine.storage import dlpack


class Foreign:
    """Another library's array, as far as `from_dlpack` can tell."""

    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


@pytest.mark.parametrize("key", [..., numpy.s_[:, ::2], numpy.s_[1, 1, ...]], ids=str)
@pytest.mark.parametrize(
    "cross",
    [
        lambda x: np.from_dlpack(Foreign(x)),
        lambda x: np.from_dlpack(x.__dlpack__(max_version=(1, 0))),
        lambda x: npx.from_dlpack(npx.to_dlpack_for_read(x)),
        lambda x: nd.from_dlpack(nd.to_dlpack_for_write(x)),
    ],
)
def test_bfloat16_is_shared(cross, key):
    x = np.array([[1.5, -2, 3e30], [4, 5, 6]], "bfloat16")[key]
    twin = cross(x)
    assert twin.dtype == x.dtype and twin.tolist() == x.tolist()
    twin += 1
    assert twin.tolist() == x.tolist() and np.shares_memory(twin, x)


def test_bfloat16_is_labelled_and_outlives_its_array():
    x = np.array([1.5, 2], "bfloat16")
    capsule, memory = x.__dlpack__(), weakref.ref(x._data)
    tensor = dlpack._tensor_in(capsule)
    assert (tensor.code, tensor.bits) == (4, 16)
    assert not np.shares_memory(np.from_dlpack(Foreign(x), copy=True), x)
    del x
    twin = np.from_dlpack(capsule)
    with pytest.raises(ValueError, match="from_dlpack"):
        np.from_dlpack(capsule)
    assert twin.tolist() == [1.5, 2]
    del twin, capsule
    gc.collect()
    assert memory() is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reversed_view_is_copied_or_refused(dtype):
    x = np.arange(6, dtype=dtype).reshape(2, 3)
    for view in (x[::-1], x[:, ::-2], np.flip(x).T):
        for source in (view, view.to_dlpack_for_read(), view.__dlpack__(copy=True)):
            values = dlpack.buffer_from(source)
            assert values.tolist() == view.tolist() and min(values.strides) > 0
        for share in (view.to_dlpack_for_write, lambda v=view: v.__dlpack__(copy=False)):
            with pytest.raises(BufferError, match="reversed view"):
                share()


def test_a_reversed_axis_with_one_element_is_shared():
    x = np.arange(6).reshape(2, 3)
    for view in (x[:1][::-1], x[::-1][:1, ::2], x[::-1][:, :0]):
        values = numpy.from_dlpack(view, copy=False)
        assert values.tolist() == view.tolist() and min(values.strides) >= 0
        assert np.shares_memory(values, x) == bool(view.size)


def test_with_torch():
    torch = pytest.importorskip("torch")
    tensor = torch.tensor([[1.5, 2], [3, 4]], dtype=torch.bfloat16)
    for x in (np.from_dlpack(tensor.T), nd.from_dlpack(torch.to_dlpack(tensor))):
        x += 1
        torch.from_dlpack(x).mul_(2)
        torch.from_dlpack(x.to_dlpack_for_write()).sub_(1)
    assert x.tolist() == tensor.tolist() == [[9, 11], [15, 19]]
    x = np.from_dlpack(tensor)
    for view in (x[::-1], x[:1][::-1], x[::-1][:, :0], np.broadcast_to(x[0, ::-1], (3, 2))):
        assert torch.from_dlpack(view).tolist() == view.tolist()
        assert torch.from_dlpack(view.to_dlpack_for_read()).tolist() == view.tolist()
    for view in (np.broadcast_to(x[0], (3, 2)), x.diagonal()):
        assert torch.from_dlpack(view).tolist() == view.tolist()
        assert torch.from_dlpack(view.to_dlpack_for_read()).tolist() == view.tolist()

"""What the simulator lacks of CuPy: the protocols for sharing memory, and NCCL."""

import contextlib
import ctypes
import sys
import types
from unittest import mock

import numpy as np
from simulated_gpu import arrays, streams


def is_simulated():
    return getattr(sys.modules.get("cupy"), "ndarray", None) is arrays.ndarray


class PyCapsule:
    """NumPy refuses it, as it does a real one for memory on a GPU."""

    def __init__(self, buffer):
        self.buffer = buffer


def _export(buffer, **_):
    assert streams.Device().id == buffer.device.id
    return PyCapsule(buffer.view())


def _from_dlpack(x):
    return (x if isinstance(x, PyCapsule) else x.__dlpack__(stream=1)).buffer


def _current_stream():
    return (streams.Stream.null, *streams.current.streams)[-1]


_owners = {}


def _interface(buffer):
    _owners[buffer.data.ptr] = buffer.device.id
    return buffer._values.__array_interface__ | {"stream": 1}


def _asarray(x):
    interface = x.__cuda_array_interface__
    values = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=x))
    here = _owners[interface["data"][0]] == streams.Device().id
    return arrays.ndarray(values if here else values.copy())


@contextlib.contextmanager
def sharing():
    """Teach the simulator DLPack and the CUDA array interface."""
    cupy, from_dlpack, asarray = sys.modules["cupy"], np.from_dlpack, sys.modules["cupy"].asarray

    def on_cpu_only(x):
        if isinstance(getattr(x, "capsule", None), PyCapsule):
            raise RuntimeError("Unsupported device in DLTensor.")
        return from_dlpack(x)

    def any_array(x, *args, **options):
        foreign = type(x) is not cupy.ndarray and hasattr(x, "__cuda_array_interface__")
        return _asarray(x) if foreign else asarray(x, *args, **options)

    with contextlib.ExitStack() as stack:
        for owner, name, value in [
            (cupy.ndarray, "__dlpack__", _export),
            (cupy.ndarray, "__dlpack_device__", lambda x: (2, x.device.id)),
            (cupy.ndarray, "__cuda_array_interface__", property(_interface)),
            (cupy, "from_dlpack", _from_dlpack),
            (cupy, "asarray", any_array),
            (cupy.cuda, "get_current_stream", _current_stream),
            (np, "from_dlpack", on_cpu_only),
            (
                cupy.cuda.runtime,
                "pointerGetAttributes",
                lambda address: types.SimpleNamespace(device=_owners[address]),
            ),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield


class NcclCommunicator:
    """Sums through MPI, and only when something waits for the stream."""

    sums = 0
    #: An MPI communicator that no channel uses.
    comm = None

    def __init__(self, ndev, commId, rank):
        assert (ndev, rank, commId) == (self.comm.size, self.comm.rank, b"made by rank 0")
        self._device = streams.Device().id

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert op == 0 and stream and streams.Device().id == self._device
        element = {4: ctypes.c_int64, 7: ctypes.c_float, 8: ctypes.c_double}[datatype]
        terms, total = (np.asarray((element * count).from_address(x)) for x in (sendbuf, recvbuf))
        NcclCommunicator.sums += 1
        streams.by_pointer[stream].enqueue(lambda: self.comm.Allreduce(terms.copy(), total))


def install_nccl(comm):
    NcclCommunicator.comm = comm
    sys.modules["cupy.cuda.nccl"] = types.SimpleNamespace(
        available=True,
        NcclCommunicator=NcclCommunicator,
        get_unique_id=lambda: f"made by rank {comm.rank}".encode(),
    )

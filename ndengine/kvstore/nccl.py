"""Sum buffers on GPUs over ranks, through NCCL. MPI only carries its id and the ranks' checksums.

Sums run on a stream of their own, tied to the compute stream by events, so they overlap with the
rest of backward and the host waits for neither.
"""

from __future__ import annotations

import importlib
from typing import Any

from ndengine.errors import UnsupportedError
from ndengine.storage import gpu as gpus
from ndengine.storage.device import Device

#: NCCL's numbers for the dtypes that are summed as they are, and for summing.
DTYPES = {
    "int8": 0, "uint8": 1, "int32": 2, "uint32": 3, "int64": 4, "uint64": 5,
    "float32": 7, "float64": 8,
}  # fmt: skip
_SUM = 0


class Link:
    """One GPU of this rank, joined to one of every other rank."""

    def __init__(self, device: Device) -> None:
        self._library = importlib.import_module("cupy.cuda.nccl")
        if not self._library.available:
            raise UnsupportedError(
                "kvstore: 'mpi' needs NCCL for arrays on GPUs: pip install nvidia-nccl-cu12, or"
                " nvidia-nccl-cu13 for CUDA 13."
            )
        self.device, self._communicator = device, None
        with device.gpu:
            self._stream = gpus.cupy().cuda.Stream(non_blocking=True)
        #: The pool must not reuse a buffer during its sum, even if its bucket is dropped.
        self._busy: list[tuple[Any, Any]] = []

    def start_sum(self, comm: Any, buffer: Any, filled: Any) -> Any:
        """Sum `buffer` in place, after the event `filled`. Gives the event of the sum's end.

        All ranks of `comm`, an MPI communicator, call this in the same order.
        """
        with self.device.gpu:
            communicator: Any = self._communicator or self._connect(comm)
            self._communicator, address = communicator, gpus.address_of(buffer)
            self._stream.wait_event(filled)
            code = DTYPES[buffer.dtype.name]
            communicator.allReduce(address, address, buffer.size, code, _SUM, self._stream.ptr)
            summed = self._stream.record()
        self._busy = [*(entry for entry in self._busy if not entry[0].done), (summed, buffer)]
        return summed

    def _connect(self, comm: Any) -> Any:
        name = comm.bcast(None if comm.rank else self._library.get_unique_id())
        return self._library.NcclCommunicator(comm.size, name, comm.rank)

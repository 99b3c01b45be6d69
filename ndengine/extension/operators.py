"""`Operator`: the class that an extension derives from, and the `Context` that its kernels get."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndengine.engine import ExecType
from ndengine.errors import ArgumentError
from ndengine.ir.op import Node, OpContext
from ndengine.ops.samples import Sample
from ndengine.storage import gpu
from ndengine.storage.device import Device
from ndengine.storage.dtypes import INT64, DType
from ndengine.storage.sparse import CSR, Sparse
from ndengine.storage.spec import Shape

#: A NumPy array or a sparse holder for each input, or for each output.
Buffers = list[Any]


class Context(OpContext):
    """What a kernel may know about its call: `device`, `is_train`, `state`, and its resources."""

    def streams(self, count: int) -> list[np.random.Generator]:
        """Independent generators, for the threads of a kernel. Like `rng`, they follow the seed."""
        return np.random.default_rng(self.rng.integers(0, 2**63, (2,)).tolist()).spawn(count)

    @staticmethod
    def allocate(output: Sparse, entries: int) -> Any:
        """Give a sparse output room for so many elements (csr) or rows (row_sparse). Returns it."""
        if not isinstance(output, Sparse):
            raise ArgumentError("only a sparse output is allocated by its kernel.")
        xp = gpu.namespace(output.data)
        output.data = xp.zeros((entries, *output.data.shape[1:]), output.dtype)
        output.indices = xp.zeros(entries, INT64)
        if isinstance(output, CSR):
            output.indptr = xp.zeros(output.shape[0] + 1, INT64)
        return output


class Operator:
    """An operator with one choice of attributes. Those are the parameters of `__init__`.

    One instance serves every call that has its attributes, so what belongs to a single call goes in
    the state. `__init__` may set any of the class attributes for its instance.

    Kernels get C-contiguous NumPy arrays, or the holders in `ndengine.storage.sparse`. `forward`
    and `backward` serve the CPU; `forward_gpu` and `backward_gpu` serve a GPU, get CuPy's
    arrays, and run with that device current. `ctx.xp` is the module for either.
    """

    #: The names of the inputs, and of those among them that `forward` changes in place.
    inputs: Sequence[str] = ("data",)
    mutates: Sequence[str] = ()
    outputs: int = 1
    #: Whether kernels use `ctx.rng` or `ctx.streams`; and whether they read `ctx.is_train`.
    random: bool = False
    reads_mode: bool = False
    #: Whether two calls with the same inputs may be merged into one.
    pure: bool = True
    #: With kAsync, `forward` returns a future. With kLocal, it runs in the calling thread.
    exec_type: ExecType = ExecType.kSync
    #: The calls that `check_op` tries.
    samples: Sequence[Sample] = ()

    def infer_shape(self, shapes: list[Any]) -> Sequence[Shape]:
        """The shapes of the outputs. By default, each has that of the first input.

        In a symbol, the shapes after the first may be None. Store those that you can work out.
        """
        return [shapes[0]] * self.outputs

    def infer_type(self, dtypes: list[Any]) -> Sequence[Any]:
        """Like `infer_shape`, for dtypes."""
        return [dtypes[0]] * self.outputs

    def infer_storage(self, stypes: Sequence[str]) -> Sequence[str] | None:
        """The storage types of the outputs; or None, to get dense inputs and give dense outputs."""
        return None

    def infer_gradient_storage(self, stypes: Sequence[str]) -> Sequence[str]:
        """The storage types of the inputs' gradients, given the inputs'. By default, dense."""
        return ["default"] * len(stypes)

    def create_state(self, device: Device, shapes: list[Shape], dtypes: list[DType]) -> Any:
        """Define this to have a `ctx.state`, which a `forward` shares with its `backward`.

        A node of an executor, or of a block hybridized with `static_shape`, keeps its state for
        later calls. Any other call gets a new one.
        """
        raise NotImplementedError

    def forward(self, ctx: Context, inputs: Buffers, outputs: Buffers) -> Any:
        """Fill `outputs`, whose memory is not initialised."""
        raise NotImplementedError("it has no forward kernel.")

    def backward(
        self, ctx: Context, grads: Buffers, inputs: Buffers, outputs: Buffers, input_grads: Buffers
    ) -> Any:
        """Fill `input_grads`, which start as zeros. `grads` are stored like the outputs."""
        raise NotImplementedError

    def gradient(
        self, grads: list[Node], inputs: list[Node], outputs: list[Node]
    ) -> Sequence[Node | None]:
        """In place of `backward`: the gradients as expressions, which fuse and have every order."""
        raise NotImplementedError

    def defines(self, method: str) -> bool:
        """Whether this operator has one of the optional methods."""
        return getattr(type(self), method, None) is not getattr(Operator, method, None)

"""`NDArray`: the handle. The front ends subclass it to add their operators and methods.

A handle is a NumPy buffer and its `Spec`, plus three things that most arrays never need, and so get
only on demand: an engine variable, an entry on the tape, and an entry in a deferred trace.

Invariants:
  * The buffer's memory exists as soon as the handle does, though its values may be pending. Only
    a deferred or a held array has no buffer; its variable is then not `readable`.
  * All views of one storage share one variable. `FREE` stands in while there is none, which means
    that nothing is pending and that this is the storage's only handle.
  * A handle whose storage is not `shared` may be given a new buffer instead of being overwritten.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ndengine import engine
from ndengine._utils.exports import resolve
from ndengine.engine import Var
from ndengine.errors import ArgumentError, ShapeError
from ndengine.storage import gpu
from ndengine.storage.device import Device
from ndengine.storage.dtypes import DType
from ndengine.storage.pool import Array
from ndengine.storage.sparse import Sparse
from ndengine.storage.spec import Shape, Spec

if TYPE_CHECKING:
    from ndengine.core.tape import AGInfo
    from ndengine.tracing.tracer import DCInfo


class Storage(Var):
    """The engine variable of some memory. It is `shared` once a second handle or library has it."""

    shared = False
    #: The tape has saved it, so giving the handle a new buffer is better than overwriting this one.
    saved = False
    #: What fused runs have saved of it, to be copied before a write; see `borrowing`.
    borrowers: Any = None
    #: Another library can read or write it at any time, so no op on it may be left pending.
    exposed = False
    #: How many elements it has, if it is shared by views.
    size = -1


FREE = Storage()
FREE.readable, FREE.exposed = True, False  # on the instance too, where Python finds them sooner
#: The variable of an array whose op is held, to be fused with later ones; see `holding`.
HELD = Storage()
HELD.readable = False
#: Called with the storages that are about to be written.
before_change: list[Callable[[Sequence[Storage]], None]] = []


class Alias:
    """Marks a view. `history` and `trace` are what its `root` had when the view last matched it."""

    __slots__ = ("history", "offset", "root", "trace")

    def __init__(self, root: NDArray) -> None:
        self.root, self.history, self.trace = root, root._ag, root._dc

    #: Set on deferred views only, which have no address to tell their place in the root.
    offset: int | None


class NDArray:
    """An n-dimensional array whose values may still be on their way."""

    __slots__ = ("__weakref__", "_ag", "_alias", "_data", "_dc", "_spec", "_var")
    _data: Any
    _spec: Spec
    _var: Storage
    _alias: Alias | None
    _ag: AGInfo | None
    _dc: DCInfo | None

    @property
    def shape(self) -> Shape:
        """The size along each axis."""
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._spec.ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._spec.size

    @property
    def device(self) -> Device:
        """Where the array lives."""
        return self._spec.device  # type: ignore[return-value]

    ctx = context = device

    @property
    def stype(self) -> str:
        """The storage type; "default" means dense."""
        return self._spec.stype

    def wait_to_read(self) -> None:
        """Wait until the values are there. If computing them failed, raise that error."""
        if not self._var.readable:
            ready(self)
        if (device := self._spec.device) and device.is_gpu:
            device.gpu.synchronize()

    def asnumpy(self) -> Array:
        """A copy of the values as a NumPy array."""
        values = on_host(self)
        return values.copy() if values is self._data else values

    def item(self, *index: Any) -> Any:
        """One element as a Python number. With no index, the array must have a single element."""
        if not index and self._spec.size != 1:
            raise ShapeError(f"item: an array of shape {self.shape} is not a single number.")
        return on_host(self).item(*index)

    def tolist(self) -> Any:
        """The values as nested lists of Python numbers."""
        return on_host(self).tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            if self.device.is_gpu:
                raise ArgumentError(f"asarray: NumPy cannot share memory with {self.device}.")
            expose(self)
            return np.asarray(self._data.view(), dtype, copy=False)
        return np.array(on_host(self), dtype, order="C")


def ready(array: NDArray) -> Any:
    """The buffer of an array, once kernels may read it. On a GPU, that does not wait for values."""
    if not array._var.readable:
        if (array._data is None or array._var is HELD) and (pending := array._dc) is not None:
            pending.tracer.compute(array)
        if not array._var.readable:
            engine.wait_for_var(array._var)
    return array._data


def on_host(array: NDArray) -> Array:
    """The values of a dense array in NumPy, only to be read: they may be its own buffer."""
    data = array._data if array._var.readable else ready(array)
    return data if type(data) is np.ndarray else gpu.to_host(data)


Handle = TypeVar("Handle", bound=NDArray)
_new = object.__new__


def wrap(cls: type[Handle], data: Any, spec: Spec) -> Handle:
    """A handle for a buffer that nothing else holds. `spec` must describe the buffer exactly."""
    array = _new(cls)
    array._data = data
    array._spec = spec
    array._var = FREE
    array._alias = array._ag = array._dc = None
    return array


def materialize(array: NDArray) -> None:
    """If the op of an array is held, run or queue it, so that the array has its buffer."""
    if array._var is HELD and (held := array._dc) is not None:
        held.tracer.compute(array)


def is_deferred(array: NDArray) -> bool:
    """Whether an array stands for a traced value that has not been computed."""
    return array._data is None and array._var is not HELD


def storage_of(array: NDArray) -> Storage:
    """The variable of an array, made now if it has none."""
    if array._var is HELD:
        materialize(array)
    if array._var is FREE:
        var = Storage()
        if array._var is FREE:  # no thread can run between this test and the store
            array._var = var
    return array._var


def expose(array: NDArray) -> None:
    """Finish all work on an array's memory before another library gets to use it."""
    ready(array)
    var = storage_of(array)
    for prepare in before_change:
        prepare([var])
    engine.wait_for_var(var, readers=True)
    if var.saved and not var.exposed:  # from now on, no version will show a change to it
        if var.shared:
            var.version += 1
        else:
            array._data = snapshot(array)._data
            array._var = var = Storage()
    var.shared = var.exposed = True


def shared_storage(array: NDArray) -> Storage:
    """The variable of an array that is about to get a view."""
    var = storage_of(array)
    if not var.shared:
        var.shared, var.size = True, array._spec.size
    return var


def share(cls: type[Handle], data: Any, spec: Spec, base: NDArray) -> Handle:
    """A handle for a view of the buffer of `base`."""
    view = _new(cls)
    view._data, view._spec, view._ag, view._dc = data, spec, None, None
    view._var = base._var if base._var.shared else shared_storage(base)
    view._alias = Alias(base if base._alias is None else base._alias.root)
    return view


def detached(array: Handle, cls: type[Handle] | None = None) -> Handle:
    """Another handle for the same memory, with no history and no tie to the array it came from."""
    materialize(array)
    twin = share(cls or type(array), array._data, array._spec, array)
    twin._alias = None
    return twin


def overlaps(a: NDArray, b: NDArray) -> bool:
    """Whether two arrays lie in the same storage, or wrap another library's same memory."""
    if a is b or (a._var.shared and a._var is b._var):
        return True
    foreign = a._var.exposed and b._var.exposed and a.device.is_gpu == b.device.is_gpu
    return foreign and np.may_share_memory(gpu.outline(a._data), gpu.outline(b._data))


#: The front-end class for each storage type. `ndengine.sparse` fills this in.
CLASS_FOR_STORAGE: dict[str, type[NDArray]] = {}


def class_for(cls: type[NDArray], spec: Spec) -> type[NDArray]:
    """The class of a result that would follow `cls`, were it not for their storage types."""
    dense = spec.stype == "default" and cls not in CLASS_FOR_STORAGE.values()
    return cls if dense else CLASS_FOR_STORAGE[spec.stype]


def snapshot(x: NDArray) -> NDArray:
    """A copy with the same strides, so that it suits the same plans."""
    engine.wait_for_var(x._var)
    if isinstance(x._data, Sparse):
        return wrap(NDArray, x._data.copy(), x._spec)
    reaches = [(size - 1) * step for size, step in zip(x.shape, x._spec.strides, strict=True)]
    start = -sum(min(reach, 0) for reach in reaches)
    memory = x.device.allocator((sum(map(abs, reaches)) + 1,), x.dtype)()
    strides = [step * x.dtype.itemsize for step in x._spec.strides]
    data = x.device.xp.lib.stride_tricks.as_strided(memory[start:], x.shape, strides)
    gpu.transfer(x._data, data)
    return wrap(NDArray, data, x._spec)


# To MXNet's programs this module is `nd`, as in `from ndengine.ndarray import zeros`.
__path__: list[str] = []
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name.startswith("__") and name != "__all__":  # as tools ask of every module
            raise AttributeError(name)
        return getattr(resolve("nd"), name)

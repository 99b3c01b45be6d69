"""The raw buffers of sparse arrays.

A buffer is a holder, made before its size is known and filled when a kernel has run. Holders share
index arrays freely, because nothing changes those in place. Each owns its `data`.

A holder that kernels made is well formed: its indices are in range, sorted and distinct. One that a
user put together is not trusted until `validate` has passed, which every reader calls first.

Its arrays are all NumPy's, or all CuPy's. Kernels run within their device; the methods that others
call too (`validate`, `toarray`, `copy` and `to`) enter it themselves.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np

from ndengine.errors import ArgumentError
from ndengine.storage import gpu, pool
from ndengine.storage.device import Device, cpu
from ndengine.storage.dtypes import INT64, DType, widened
from ndengine.storage.pool import Array
from ndengine.storage.spec import Shape, Spec

Method = TypeVar("Method", bound=Callable[..., Any])


def _xp(array: Any) -> Any:
    return np if type(array) is np.ndarray else gpu.namespace(array)


def _contiguous(array: Any) -> Any:
    return _xp(array).asarray(array, order="C")


def _on_its_device(method: Method) -> Method:
    @functools.wraps(method)
    def run(self: Sparse, *args: Any) -> Any:
        owner = gpu.owner(self.data)
        return (method if owner is None else owner.within(method))(self, *args)

    return cast(Method, run)


def _first(flags: Array) -> int | None:
    return int(flags.argmax()) if flags.any() else None


class Sparse:
    """Entries in order of their `keys`. An entry is one element, or one whole row."""

    stype: ClassVar[str]
    data: Array
    indices: Array

    def __init__(self, shape: Shape) -> None:
        self.shape, self.trusted = shape, True

    @property
    def dtype(self) -> DType:
        """The type of the values."""
        return self.data.dtype

    @classmethod
    def from_keys(cls, keys: Array, data: Array, shape: Shape) -> Self:
        """An array with these entries, whose keys are sorted and distinct."""
        raise NotImplementedError

    @classmethod
    def from_dense(cls, dense: Array) -> Self:
        """The entries of a dense array that are not all zero."""
        entries = dense.reshape(cls.entries_shape(dense.shape))
        keys = _xp(dense).flatnonzero(_any_by_entry(entries))
        return cls.from_keys(keys, entries[keys], dense.shape)

    @classmethod
    def zeros(cls, shape: Shape, dtype: DType, xp: Any = np) -> Self:
        """An array with no entries."""
        return cls.from_keys(
            xp.zeros(0, INT64), xp.zeros((0, *cls.entries_shape(shape)[1:]), dtype), shape
        )

    @staticmethod
    def entries_shape(shape: Shape) -> Shape:
        """The shape of a dense array, seen as one entry for each key."""
        raise NotImplementedError

    def keys(self) -> Array:
        """Where each entry lies."""
        raise NotImplementedError

    def places(self) -> tuple[Array, ...]:
        """The NumPy index that picks the entries from a dense array."""
        raise NotImplementedError

    def problem(self, full: bool) -> str | None:
        """The first rule of the format that is broken. Unless `full`, it takes constant time."""
        raise NotImplementedError

    def in_order(self) -> Self:
        """Sort the entries of a new holder of parts from outside, which is not yet trusted."""
        raise NotImplementedError

    def validate(self, full: bool = True) -> Self:
        """Raise unless the array is well formed."""
        if not self.trusted:
            if problem := _on_its_device(type(self).problem)(self, full):
                raise ArgumentError(
                    f"this {self.stype} array of shape {self.shape} is malformed: {problem}."
                )
            self.trusted = full
        return self

    def with_data(self, data: Array) -> Self:
        """The same entries with other values."""
        twin = object.__new__(type(self))
        twin.__dict__ = {k: v for k, v in vars(self).items() if k != "transposed"} | {"data": data}
        return twin

    @_on_its_device
    def copy(self) -> Self:
        """A holder with its own copy of the values."""
        return self.with_data(self.data.copy())

    def to(self, device: Device) -> Self:
        """A copy on a device."""
        twin = self.with_data(device.put(self.data))
        if device.is_gpu or gpu.owner(self.data):
            for name in vars(self).keys() & {"indices", "indptr"}:
                setattr(twin, name, device.put(getattr(self, name)))
        return twin

    def on_host(self) -> Self:
        """The array with NumPy's buffers; itself, if it has them."""
        return self.to(cpu()) if gpu.owner(self.data) else self

    def astype(self, dtype: DType) -> Self:
        """The values in another dtype; the array itself, if it has that one."""
        return self if dtype == self.dtype else self.with_data(self.data.astype(dtype))

    def pruned(self) -> Self:
        """The array without its entries that are all zero."""
        kept = _any_by_entry(self.data)
        return (
            self if kept.all() else self.from_keys(self.keys()[kept], self.data[kept], self.shape)
        )

    def at_keys(self, keys: Array) -> Array:
        """The entries with these keys, as a dense array. Those not stored are zero."""
        xp, mine = _xp(keys), self.keys()
        places = mine.searchsorted(keys).clip(max=max(0, len(mine) - 1))
        found = mine[places] == keys if len(mine) else xp.zeros(len(keys), bool)
        result = xp.zeros((len(keys), *self.data.shape[1:]), self.dtype)
        result[found] = self.data[places[found]]
        return result

    @_on_its_device
    def toarray(self) -> Array:
        """A dense copy."""
        self.validate()
        pool.check_fits(Spec(self.shape, self.dtype).nbytes, f"a dense copy of shape {self.shape}")
        dense = _xp(self.data).zeros(self.shape, self.dtype)
        dense[self.places()] = self.data
        return dense

    def take_over(self, other: Self) -> None:
        """Hold what `other` holds. Nothing else may use `other` afterwards."""
        self.__dict__ = other.__dict__

    def __setitem__(self, everything: Any, other: Self) -> None:
        self.take_over(other.copy())


def _any_by_entry(entries: Array) -> Array:
    return (entries != 0).any(axis=tuple(range(1, entries.ndim)))


def _stalls(indices: Array, restarts: Array | None) -> Array:
    """Whether each index after the first fails to rise, where it does not start a row."""
    stalls = indices[1:] <= indices[:-1]
    if restarts is not None:
        stalls[restarts[(restarts > 0) & (restarts < len(indices))] - 1] = False
    return stalls


def _order_problem(
    name: str, indices: Array, limit: int, restarts: Array | None = None
) -> tuple[int, str] | None:
    if (k := _first((indices < 0) | (indices >= limit))) is not None:
        return k, f"{name} must lie in [0, {limit}), but indices[{k}] is {indices[k]}"
    if (k := _first(_stalls(indices, restarts))) is not None:
        return (
            k + 1,
            f"{name} must be sorted and distinct, but indices[{k + 1}] is {indices[k + 1]} after"
            f" {indices[k]}",
        )
    return None


class RowSparse(Sparse):
    """Some rows of an array: `data[k]` is row `indices[k]`."""

    stype = "row_sparse"

    def __init__(self, data: Array, indices: Array, shape: Shape) -> None:
        super().__init__(shape)
        self.data, self.indices = data, indices

    @classmethod
    def from_keys(cls, keys: Array, data: Array, shape: Shape) -> Self:
        return cls(data, keys, shape)

    @staticmethod
    def entries_shape(shape: Shape) -> Shape:
        return shape

    def keys(self) -> Array:
        return self.indices

    def places(self) -> tuple[Array, ...]:
        return (self.indices,)

    def in_order(self) -> Self:
        if not self.problem(False) and (self.indices[1:] < self.indices[:-1]).any():
            order = self.indices.argsort()
            self.data, self.indices = self.data[order], self.indices[order]
        self.trusted = False
        return self

    def problem(self, full: bool) -> str | None:
        expected = (self.indices.size, *self.shape[1:])
        if self.indices.ndim != 1 or self.data.shape != expected:
            return (
                f"indices of shape {self.indices.shape} must be a vector, with data of shape"
                f" {expected}, not {self.data.shape}"
            )
        found = _order_problem("row indices", self.indices, self.shape[0]) if full else None
        return found and found[1]


class CSR(Sparse):
    """A matrix whose row r has the columns and values at `indptr[r]:indptr[r + 1]`."""

    stype = "csr"
    #: Its transpose has been multiplied by something before.
    multiplied = False

    def __init__(self, data: Array, indices: Array, indptr: Array, shape: Shape) -> None:
        super().__init__(shape)
        # Generated code reads these.
        self.data, self.indices, self.indptr = map(_contiguous, (data, indices, indptr))

    @classmethod
    def from_keys(cls, keys: Array, data: Array, shape: Shape) -> Self:
        starts = _xp(keys).arange(shape[0] + 1) * shape[1]
        indptr = keys.searchsorted(starts).astype(INT64, copy=False)
        return cls(data, keys % max(1, shape[1]), indptr, shape)

    @classmethod
    def from_scipy(cls, matrix: Any, dtype: DType) -> Self:
        """A copy of any SciPy sparse matrix. Its repeated entries add up, as they do in SciPy."""
        matrix = matrix.tocsr(copy=True)
        matrix.check_format(full_check=True)
        matrix.sum_duplicates()
        indices, indptr = (x.astype(INT64, copy=False) for x in (matrix.indices, matrix.indptr))
        return cls(matrix.data.astype(dtype, copy=False), indices, indptr, matrix.shape)

    @staticmethod
    def entries_shape(shape: Shape) -> Shape:
        return (math.prod(shape),)

    def rows(self) -> Array:
        """The row of each entry."""
        return _xp(self.data).arange(self.shape[0]).repeat(self.indptr[1:] - self.indptr[:-1])

    def keys(self) -> Array:
        return self.rows() * self.shape[1] + self.indices

    def places(self) -> tuple[Array, ...]:
        return self.rows(), self.indices

    def in_order(self) -> Self:
        """Repeated entries add up, as they do in SciPy."""
        self.trusted = False
        if self.problem(False) or (np.diff(self.indptr) < 0).any():
            return self
        if _stalls(self.indices, self.indptr).any():
            order = np.lexsort((self.indices, self.rows()))
            columns = self.indices[order]
            firsts = np.flatnonzero(np.append(True, ~_stalls(columns, self.indptr)))
            wide = self.data[order].astype(widened(self.dtype), copy=False)
            self.data = np.add.reduceat(wide, firsts).astype(self.dtype, copy=False)
            self.indices, self.indptr = columns[firsts], firsts.searchsorted(self.indptr)
        return self

    def take_rows(self, rows: Array) -> CSR:
        """The matrix of some rows, which are in range."""
        starts = self.indptr[rows]
        counts = self.indptr[rows + 1] - starts
        indptr = running_counts(counts)
        chosen = _xp(rows).arange(int(indptr[-1])) + (starts - indptr[:-1]).repeat(counts)
        return CSR(self.data[chosen], self.indices[chosen], indptr, (len(rows), self.shape[1]))

    @property
    def transposed(self) -> tuple[Array, CSR]:
        """The columns that have entries, and the matrix whose rows are those columns."""
        # In Python 3.11 a `cached_property` takes a lock, which a forked child may inherit closed.
        if "transposed" not in (known := vars(self)):
            order, columns, indptr = group_by(self.indices, self.shape[1])
            shape = len(columns), self.shape[0]
            known["transposed"] = columns, CSR(self.data[order], self.rows()[order], indptr, shape)
        return known["transposed"]

    def problem(self, full: bool) -> str | None:
        data, indices, indptr = self.data, self.indices, self.indptr
        if indptr.shape != (self.shape[0] + 1,):
            return f"indptr must have {self.shape[0] + 1} elements, but its shape is {indptr.shape}"
        if data.ndim != 1 or indices.shape != data.shape:
            return f"data and indices must have one length, not {data.shape} and {indices.shape}"
        if indptr[0] != 0 or indptr[-1] != data.size:
            return f"indptr must run from 0 to {data.size}, not from {indptr[0]} to {indptr[-1]}"
        if not full:
            return None
        if (k := _first(indptr[1:] < indptr[:-1])) is not None:
            return f"indptr cannot fall, but indptr[{k + 1}] is {indptr[k + 1]} after {indptr[k]}"
        found = _order_problem("a row's column indices", indices, self.shape[1], indptr)
        return found and f"{found[1]}, in row {np.searchsorted(indptr, found[0], 'right') - 1}"


def running_counts(counts: Array) -> Array:
    """Zero, and then the running sum."""
    sums = _xp(counts).zeros(len(counts) + 1, INT64)
    counts.cumsum(out=sums[1:])
    return sums


def group_by(labels: Array, limit: int) -> tuple[Array, Array, Array]:
    """A stable order that sorts labels below `limit`, the distinct labels, and their starts."""
    xp, bits = _xp(labels), len(labels).bit_length()
    if limit.bit_length() + bits < 63:  # sorting plain integers is several times quicker
        packed = labels << bits | xp.arange(len(labels))
        packed.sort()
        order, labels = packed & (1 << bits) - 1, packed >> bits
    else:
        order = labels.argsort(kind="stable")
        labels = labels[order]
    edges = xp.ones(len(labels) + 1, bool)
    xp.not_equal(labels[1:], labels[:-1], out=edges[1:-1])
    starts = xp.flatnonzero(edges)
    return order, labels[starts[:-1]], starts


KINDS: dict[str, type[Sparse]] = {kind.stype: kind for kind in (CSR, RowSparse)}


def allocator(spec: Spec) -> Any:
    """A function that returns a new buffer of any storage type. A sparse one is still empty."""
    if spec.stype == "default":
        is_state = spec.dtype.kind == "O"  # a Python object, which stays on the host
        return (pool if is_state else spec.device or pool).allocator(spec.shape, spec.dtype)
    device = spec.device or cpu()
    make = functools.partial(KINDS[spec.stype].zeros, spec.shape, spec.dtype, device.xp)
    return device.gpu.within(make) if device.is_gpu else make

"""`x[key]` and `x[key] = value`: turn a NumPy index into calls of the indexing ops."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ndengine import conversion, imperative
from ndengine.errors import IndexingError, blame
from ndengine.history import is_watched
from ndengine.imperative import invoke
from ndengine.modes import thread
from ndengine.ndarray import NDArray, share
from ndengine.ops import elementwise, indexing, shape
from ndengine.ops.indexing import ARRAY, Key, thaw
from ndengine.storage import dtypes
from ndengine.storage.spec import Spec


def _bound(value: Any) -> int | None:
    return value if value is None or type(value) is int else operator.index(value)


def _index_array(x: Any, part: Any) -> Any:
    if isinstance(part, NDArray) or hasattr(type(part), "builder"):
        # MXNet's arrays are float32 by default, so its programs index with floats.
        return (
            part
            if not isinstance(part, NDArray) or dtypes.rank(part.dtype) < 2
            else invoke(elementwise.cast, (part,), (dtypes.INT64, False))
        )
    values = np.asarray(part)
    if values.dtype.kind not in "biu" and values.size:
        raise IndexingError(
            f"an index must hold integers, slices, None, an ellipsis or arrays; got {part!r}."
        )
    return conversion.from_data(
        type(x),
        values,
        values.dtype if values.size or values.dtype == bool else dtypes.INT64,
        x.device,
    )


def parse(x: Any, key: Any) -> tuple[Key, list[Any], Any]:
    """The key in hashable form, its index arrays, and the array to apply them to."""
    parts: list[Any] = []
    for part in key if type(key) is tuple else (key,):
        if type(part) is slice:
            parts.append((_bound(part.start), _bound(part.stop), _bound(part.step)))
        elif type(part) is int or part is None or part is Ellipsis:
            parts.append(part)
        else:
            parts.append(int(part) if isinstance(part, np.integer) else [_index_array(x, part)])
    if all(type(part) is not list for part in parts):
        return tuple(parts), [], x
    return _with_arrays(x, parts)


def _is_mask(part: Any) -> bool:
    return type(part) is list and isinstance(part[0], NDArray) and part[0].dtype == dtypes.BOOL


def _with_arrays(x: Any, parts: list[Any]) -> tuple[Key, list[Any], Any]:
    """Replace each mask by the positions it selects. A 0-d mask selects along a new axis."""
    widths = [p[0].ndim if _is_mask(p) else int(p is not None and p is not Ellipsis) for p in parts]
    key: list[Any] = []
    arrays: list[Any] = []
    axis = 0
    for part, width in zip(parts, widths, strict=True):
        if _is_mask(part):
            mask = part[0]
            if not width:
                x, mask = (
                    invoke(shape.expand_dims, (x,), (axis,)),
                    invoke(shape.reshape, (mask,), ((1,),)),
                )
                width = 1
            if x.shape[axis : axis + width] != mask.shape:
                raise IndexingError(
                    f"a mask of shape {mask.shape} does not match shape {x.shape} from axis {axis}."
                )
            part = invoke(indexing.nonzero, (mask,))
        if type(part) is list:
            key += [ARRAY] * len(part)
            arrays += part
        else:
            key.append(part)
        if part is Ellipsis and any(map(_is_mask, parts)):
            width = (
                x.ndim - axis - sum(widths[next(k for k, p in enumerate(parts) if p is Ellipsis) :])
            )
        axis += width
    return tuple(key), arrays, x


def _plain_view(x: NDArray, key: Key) -> NDArray:
    """A view that nothing records. It needs no plan, so a loop over many rows makes none."""
    try:
        data = x._data[thaw(key)]
    except (IndexError, ValueError) as error:
        raise blame("index", error) from None
    return share(type(x), data, Spec.of(data, x._spec.device), x)


def _parsed(x: Any, key: Any) -> tuple[Key, list[Any], Any]:
    try:
        return parse(x, key)
    except (TypeError, IndexError, ValueError) as error:
        raise blame("index", error) from None


def get_item(x: Any, key: Any) -> Any:
    """`x[key]`: a view for a basic index, and a copy for one with arrays."""
    key, arrays, x = _parsed(x, key)
    if arrays:
        return invoke(indexing.gather, (x, *arrays), (key,))
    modes = thread.modes
    if (
        not isinstance(x, NDArray)
        or x._data is None
        or ((modes.recording or modes.intercept) and is_watched((x,)))
    ):
        return invoke(indexing.index, (x,), (key,))
    return _plain_view(x, key)


def set_item(x: NDArray, key: Any, value: Any) -> None:
    """`x[key] = value`. The value is cast to the dtype of `x`."""
    if isinstance(value, NDArray):
        if value.device is not x.device:
            value = invoke(elementwise.to_device, (value,), (x.device,))
    elif not np.isscalar(value):
        value = conversion.from_data(type(x), value, x.dtype, x.device)
    key, arrays, x = _parsed(x, key)
    if arrays:
        imperative.invoke_into(indexing.gather_update, (x, value, *arrays), (key,), x)
    elif x._var.saved and not x._var.shared and is_watched((x, value)):
        imperative.invoke_into(indexing.index_update, (x, value), (key,), x)
    else:
        whole = all(part == (None, None, None) for part in key) and len(key) <= x.ndim
        part = (
            x
            if whole or key == (Ellipsis,)
            else invoke(indexing.index, (x,), (key,))
            if x._data is None or is_watched((x, value))
            else _plain_view(x, key)
        )
        imperative.invoke_into(indexing.overwrite, (part, value), (), part)

"""Moving the channels of a batch of images between the second axis and the last.

Convolution and pooling work channel-last. On channel-first arrays they are wrapped in
`channels_last` and `channels_first`, and `ndengine.compiler.layout` cancels the inner pairs.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndengine.codegen.cpu import interleave
from ndengine.codegen.cpu.tiling import Operand
from ndengine.errors import ArgumentError, DTypeError, ShapeError
from ndengine.ir.op import Node, Op
from ndengine.ops.array.shape import transpose
from ndengine.ops.families import Composite, View, common_dtype
from ndengine.ops.samples import Sample, floats
from ndengine.storage import dtypes, views
from ndengine.storage.dtypes import DType
from ndengine.storage.spec import Shape, Spec

Sizes = int | Sequence[int] | None

_FIRST, _LAST = ("NCW", "NCHW", "NCDHW"), ("NWC", "NHWC", "NDHWC")


def last_order(ndim: int) -> Shape:
    """The permutation that moves the channels to the end."""
    return (0, *range(2, ndim), 1)


def _permuted(x: Operand, axes: Shape) -> Operand:
    return x.window(tuple(x.shape[k] for k in axes), tuple(x.strides[k] for k in axes))


reorder: Op = Op(
    "reorder",
    doc="A contiguous copy with the axes permuted. It is a kernel of its own, and so a quick one.",
    kernel=lambda xp, x, *, axes, out: xp.copyto(out, x.transpose(axes)),
    infer=lambda x, axes: Spec(tuple(x.shape[k] for k in axes), x.dtype),
    grad={"x": lambda g, axes: reorder(g, tuple(map(axes.index, range(g.ndim))))},
    native=lambda x, out, axes: interleave.copy(_permuted(x, axes), out),
    cuda=lambda x, out, axes, copy: copy(_permuted(x, axes), out),
    exact=True,
    samples=[
        Sample(floats(2, planes, 35), axes=(0, 2, 1), expect=lambda x: x.swapaxes(1, 2))
        for planes in (3, 19)
    ],
)


def channels_last(x: Node) -> Node:
    """`x` with its second axis last, in memory too."""
    if x.op is channels_first:
        return x.inputs[0]
    view = transpose(x, last_order(x.ndim))
    return view if view.spec.strides[-1] in (0, 1) else reorder(x, last_order(x.ndim))


channels_first: View = View(
    "channels_first",
    doc="A view with the last axis second. The compiler carries this layout through later ops.",
    kernel=lambda xp, x: x.transpose(0, -1, *range(1, x.ndim - 1)),
    layout=lambda x: views.permuted(x, (0, -1, *range(1, x.ndim - 1))),
    grad={"x": lambda g: channels_last(g)},
    samples=[Sample(floats(2, 3, 4, 5), expect=lambda x: np.moveaxis(x, -1, 1))],
)


@dataclass(eq=False, repr=False)
class Axiswise(Composite):
    """A composite that broadcasts its operands and treats all axes alike, but for its `axes`.

    Its first attribute is those axes, sorted. So its operands may be permuted, if they are too.
    """


def is_channel_last(x: Node | Spec, layout: str | None) -> bool:
    """Check that `x` is a batch of images with this layout; None means channel-first."""
    if not 3 <= x.ndim <= 5:
        raise ShapeError(f"it needs a batch, channels and 1 to 3 spatial axes; got {x.shape}.")
    allowed = _FIRST[x.ndim - 3], _LAST[x.ndim - 3]
    if layout is not None and layout not in allowed:
        raise ArgumentError(f"for shape {x.shape}, layout is one of {allowed}, not {layout!r}.")
    return layout in _LAST


def per_axis(name: str, sizes: Sizes, count: int, least: int) -> Shape:
    """One size for each spatial axis, from as many or from one. The default is `least`."""
    given: Sequence[Any] = (
        sizes if isinstance(sizes, Sequence) else ([sizes] if sizes is not None else [])
    )
    result = tuple(map(operator.index, given or [least]))
    if len(result) not in (1, count) or min(result) < least:
        raise ArgumentError(f"{name} needs {count} sizes of at least {least}, not {sizes}.")
    return result * (count // len(result))


def float_dtypes(*operands: Node | None) -> tuple[DType, DType]:
    """The dtype of a layer's result, and the one that it is computed in."""
    dtype = dtypes.to_float(common_dtype([x for x in operands if x is not None]))
    if dtype.kind == "c":
        raise DTypeError(f"it is not defined for {dtype}.")
    return dtype, dtypes.widened(dtype)


def is_tiled(x: Spec) -> bool:
    """Whether the generated kernels of the layers can take `x`."""
    return x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and x.size > 0


def check_shape(name: str, x: Node, shape: Shape, data: Node) -> None:
    """Refuse a parameter whose shape does not suit the data."""
    if x.shape != shape:
        raise ShapeError(
            f"an input of shape {data.shape} needs {name} of shape {shape}, not {x.shape}."
        )


def require_shapes(result: Spec, *pairs: tuple[Spec | None, Shape]) -> Spec:
    """`result`, if each operand that is given has its shape. Generated kernels count on that."""
    for x, shape in pairs:
        if x is not None and x.shape != shape:
            raise ShapeError(f"its window needs an operand of shape {shape}, not {x.shape}.")
    return result


def resized(x: Spec, sizes: Shape, channels: int | None = None) -> Spec:
    """Channel-last images like x, with other sizes."""
    return Spec((x.shape[0], *sizes, x.shape[-1] if channels is None else channels), x.dtype)

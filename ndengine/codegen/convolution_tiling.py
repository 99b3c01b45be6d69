"""Turn a convolution, or either of its gradients, into steps."""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Iterator
from dataclasses import replace

from ndengine.codegen import (
    channelwise,
    convolution,
    gemm,
    jit,
    tiling,
    windows,
    winograd_tiling,
)
from ndengine.codegen.runtime import Call, Step, do_once
from ndengine.codegen.tiling import Body, Memory, Operand
from ndengine.codegen.windows import Window, counter, laid_out, moving, scratch
from ndengine.engine import thread_budget
from ndengine.storage.spec import Shape

#: The weights that a tile goes through for all its positions, before it takes up the next ones.
_CHUNK_BYTES = 144 << 10
_TILE_POSITIONS, _TILE_CHANNELS = 192, 96
#: Threads may each sum a weight's gradient of this size over their own positions.
_PRIVATE_BYTES = 512 << 10


def _by_group(w: Operand, groups: int, steps: list[Step]) -> Operand:
    """The weight as `(groups, inputs, taps, outputs)`."""
    *kernel, inputs, outputs = w.shape
    if (tap := windows.single_stride(w.shape[:-2], w.strides[:-2])) is None:
        return _by_group(laid_out(w, steps, dense=True), groups, steps)
    by_input, by_output = w.strides[-2:]
    shape = groups, inputs, math.prod(kernel), outputs // groups
    return w.window(shape, (by_output * shape[3], by_input, tap, by_output))


def _in_panels(w: Operand, panel: int, steps: list[Step]) -> Operand:
    """Copy `(groups, depth, taps, cols)` to `(groups, panels, depth, taps, panel)`."""
    (groups, depth, taps, cols), (by_group, *inner, by_col) = w.shape, w.strides
    packed = Operand.scratch((groups, -(-cols // panel), depth, taps, panel), w.dtype)
    whole = cols // panel
    for first, count, width in ((0, whole, panel), (whole, 1, cols % panel)):
        shape, strides = (
            (groups, count, depth, taps, width),
            (by_group, by_col * panel, *inner, by_col),
        )
        steps += tiling.copy(
            w.window(shape, strides, first * panel * by_col),
            packed.window(shape, packed.strides, first * packed.strides[1]),
        )
    return packed


def _image_step(
    source: Operand,
    weights: Operand,
    out: Operand,
    shape: gemm.Shape,
    stride: Shape,
    shifts: dict[int, Shape],
) -> Step:
    """Each pixel of `out` sums the taps in `shifts`, which are keyed by their number."""
    groups, _, depth, _, panel = weights.shape
    positions, cols = math.prod(out.shape[:-1]), out.shape[-1] // groups
    pieces = -(-positions // _TILE_POSITIONS)
    tile_rows = -(-positions // (pieces * shape.rows)) * shape.rows
    step = Step([groups], positions, cols, tile_rows, panel, False)
    flops = 2 * positions * out.shape[-1] * (depth * len(shifts) + 8)
    tiling.share(step, flops / tiling.FLOPS_PER_NANOSECOND, rows_by=shape.rows, cols_by=0)
    step.calls.append(_image_call(step, source, weights, out, shape, stride, shifts))
    return step


def _image_call(
    step: Step,
    source: Operand,
    weights: Operand,
    out: Operand,
    shape: gemm.Shape,
    stride: Shape,
    shifts: dict[int, Shape],
) -> Call:
    (*_, depth, _, panel), cols, item = weights.shape, step.cols, out.unit
    chunks = -(-depth * max(1, len(shifts)) * panel * item // _CHUNK_BYTES)
    chunk = -(-depth // chunks)
    pointers = [
        moving(source, depth, 0, 0),
        moving(out, cols, 0, panel),
        moving(weights, weights.strides[0], 0, weights.strides[1]),
        scratch(step.tile_rows * windows.row_bytes(len(shifts)), step),
        scratch(depth * item, step),
        counter(0, step.tile_rows, 0),
    ]
    channel_stride = weights.strides[2] * item
    parameters = [
        depth * item, chunk * item, chunk * channel_stride, channel_stride, shape.rows, panel,
        len(shifts), *convolution.pixel_functions(shape, step.rows, cols),
        *(tap * panel * item for tap in shifts),
        *windows.describe(source, out, stride, list(shifts.values())),
    ]  # fmt: skip
    function = jit.address("convolution image", convolution.generate_image_tile)
    return Call(function, pointers, parameters)


def _image_steps(
    source: Operand,
    weights: Operand,
    out: Operand,
    epilogue: Body | None,
    window: Window,
    shifts: dict[int, Shape],
    *,
    backward: bool,
    once: bool,
) -> list[Step]:
    """Steps for a result that is one phase, by Winograd's method if that is quicker.

    `once` says that the weights are fixed.
    """
    groups, panels, depth, _, panel = weights.shape
    shape = gemm.Shape.choose(out.dtype, out.shape[-1] // groups)
    stride = (1,) * len(window.stride) if backward else window.stride
    patch = winograd_tiling.patch_size(out, depth, window, groups)
    if not patch:
        return windows.finish(
            _image_step(source, weights, out, shape, stride, shifts), out, epilogue
        )

    def directly(step: Step) -> list[Call]:
        # This is rare, so one pixel at a time will do; that suits a tile of any height.
        call = _image_call(step, source, weights, out, replace(shape, rows=1), stride, shifts)
        return [
            replace(
                call,
                pointers=[
                    replace(p, offset=p.offset + k * sum(p.strides[-1:])) for p in call.pointers
                ],
                cols=min(panel, step.cols - k * panel),
            )
            for k in range(panels)
        ]

    pad = tuple(2 - size for size in window.pad) if backward else window.pad
    transform, *steps = winograd_tiling.image(
        source, weights, out, epilogue, pad, patch, directly=directly, flip=backward
    )
    return do_once([transform], once) + steps


def _is_depthwise(w: Operand, groups: int) -> bool:
    return groups > 1 and w.shape[-2:] == (1, groups)


def output(
    x: Operand,
    w: Operand,
    out: Operand,
    epilogue: Body | None,
    window: Window,
    groups: int,
    fixed: Container[Memory],
) -> list[Step]:
    """Steps for the convolution itself."""
    steps: list[Step] = []
    once = w.memory in fixed
    if _is_depthwise(w, groups):
        w, kind = laid_out(w, steps, dense=True), channelwise.Kind.WEIGHTED
        return do_once(steps, once) + channelwise.gather(kind, x, w, out, epilogue, window)
    shape = gemm.Shape.choose(out.dtype, out.shape[-1] // groups)
    weights = _in_panels(_by_group(w, groups, steps), shape.panel, steps)
    x = laid_out(x, do_once(steps, once))
    shifts = dict(enumerate(map(window.shift, window.taps())))
    return steps + _image_steps(
        x, weights, out, epilogue, window, shifts, backward=False, once=once
    )


def _phases(out: Operand, window: Window) -> Iterator[tuple[Operand, dict[int, Shape]]]:
    """The pixels whose coordinates are equal modulo the stride are all reached by the same taps."""
    taps = list(enumerate(map(window.shift, window.taps())))
    (batch, *steps, channel), stride = out.strides, window.stride
    for phase in itertools.product(*map(range, map(min, stride, window.source))):
        shifts = {}
        for number, shift in taps:
            parts = [divmod(p - k, s) for p, k, s in zip(phase, shift, stride, strict=True)]
            if not any(rest for _, rest in parts):
                shifts[number] = tuple(whole for whole, _ in parts)
        sizes = map(len, map(range, phase, window.source, stride))
        pixels = out.window(
            (out.shape[0], *sizes, out.shape[-1]),
            (batch, *map(int.__mul__, steps, stride), channel),
            sum(map(int.__mul__, steps, phase)),
        )
        yield pixels, shifts


def _ends_swapped(axes: Shape) -> Shape:
    groups, inputs, taps, outputs = axes
    return groups, outputs, taps, inputs


def input_gradient(
    y: Operand,
    w: Operand,
    out: Operand,
    epilogue: Body | None,
    window: Window,
    groups: int,
    fixed: Container[Memory],
) -> list[Step]:
    """Steps for the gradient of the image. Each phase of the stride is a convolution of its own."""
    if _is_depthwise(w, groups):
        return channelwise.spread(channelwise.Kind.WEIGHTED, y, w, out, epilogue, window)
    steps: list[Step] = []
    shape = gemm.Shape.choose(out.dtype, w.shape[-2])
    once, w = w.memory in fixed, _by_group(w, groups, steps)
    swapped = w.window(_ends_swapped(w.shape), _ends_swapped(w.strides))
    weights, ones = _in_panels(swapped, shape.panel, steps), (1,) * len(window.stride)
    y, phases = laid_out(y, do_once(steps, once)), list(_phases(out, window))
    if len(phases) == 1:
        return steps + _image_steps(
            y, weights, out, epilogue, window, phases[0][1], backward=True, once=once
        )
    steps += [_image_step(y, weights, pixels, shape, ones, shifts) for pixels, shifts in phases]
    return steps + (tiling.loop(out.shape, epilogue) if epilogue else [])


def weight_gradient(
    x: Operand, y: Operand, out: Operand, window: Window, groups: int
) -> list[Step]:
    """Steps for the gradient of the weight."""
    if _is_depthwise(out, groups):
        return channelwise.weight_gradient(x, y, out, window)
    steps: list[Step] = []
    x, y = laid_out(x, steps), laid_out(y, steps, dense=True)
    direct = _weight_steps(x, y, out, window, groups)
    if patch := winograd_tiling.patch_size(y, x.shape[-1], window, groups):
        return steps + winograd_tiling.weight_gradient(x, y, out, window.pad, patch, direct)
    return steps + direct


def _weight_steps(x: Operand, y: Operand, out: Operand, window: Window, groups: int) -> list[Step]:
    (channels, outputs), item = out.shape[-2:], out.unit
    positions, cols = math.prod(y.shape[:-1]), outputs // groups
    shape = gemm.Shape.choose(out.dtype, cols)
    nanoseconds = 2 * positions * math.prod(out.shape) / tiling.FLOPS_PER_NANOSECOND
    parts = (
        windows.parts_for(positions, nanoseconds)
        if math.prod(out.shape) * item <= _PRIVATE_BYTES
        else 1
    )
    part = -(-positions // parts)
    sums, after = windows.partial_sums(out, parts)
    tile_rows = -(-channels // (-(-channels // _TILE_CHANNELS) * shape.rows)) * shape.rows
    step = Step([parts, groups], channels, cols, tile_rows, shape.panel, parts > 1)
    if parts < thread_budget():
        tiling.share(step, nanoseconds, rows_by=shape.rows, cols_by=0)
    pointers = [
        moving(x, 0, channels, step.tile_rows, 0),
        moving(y, 0, cols, 0, shape.panel),
        moving(sums, sums.strides[0], cols, step.tile_rows * outputs, shape.panel),
        scratch(windows.BLOCK * windows.row_bytes(window.count), step),
        scratch(step.tile_rows * item, step),
        scratch(windows.BLOCK * shape.panel * item, step),
        counter(part, 0, 0, 0),
    ]
    tap_group = max(1, shape.rows // channels)
    parameters = [
        positions, part, item, channels if tap_group > 1 else shape.rows, tap_group, shape.panel,
        gemm.pack_address(shape, gemm.Packing.COPY),
        outputs * item, channels * outputs * item, outputs * item,
        *convolution.tap_functions(shape, window.count, channels, cols),
        *windows.forward(x, y, window),
    ]  # fmt: skip
    function = jit.address("convolution weight", convolution.generate_weight_tile)
    step.calls.append(Call(function, pointers, parameters))
    return [*windows.zeroed(sums), step, *after]

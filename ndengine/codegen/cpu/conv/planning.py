"""Turn a convolution, or either of its gradients, into steps."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Collection, Container, Iterator
from dataclasses import replace

from ndengine.codegen.cpu import gemm, tiling, windows
from ndengine.codegen.cpu.conv import depthwise, winograd_tiling
from ndengine.codegen.cpu.conv import direct as convolution
from ndengine.codegen.cpu.epilogue import Finish
from ndengine.codegen.cpu.runtime import Step, TileCall, hoist, only_if
from ndengine.codegen.cpu.tiling import Body, Memory, Operand
from ndengine.codegen.cpu.windows import Window, counter, laid_out, moving, scratch
from ndengine.codegen.llvm import jit
from ndengine.codegen.target import host
from ndengine.storage.dims import below, most
from ndengine.storage.spec import Shape, dense_strides

#: The weights that a tile goes through for all its positions, before it takes up the next ones.
_CHUNK_BYTES = 144 << 10
_TILE_POSITIONS, _TILE_CHANNELS = 192, 96
#: Threads may each sum a weight's gradient of this size over their own positions.
_PRIVATE_BYTES = 512 << 10
_SHORT_PIXEL, _TALLEST = 64, 15
#: With more terms, an epilogue's own pass costs little. So few always make a single chunk.
_FINISHED_TERMS = 256
#: Each phase of a stride is a step to plan. More than these are taken an axis at a time.
_MOST_PHASES = 256


def _pinned(x: Operand, first: int = -1) -> Operand:
    """`x` with plain numbers for its axes from `first` on. Kernels are chosen for the channels."""
    shape, strides = ((*n[:first], *map(int, n[first:])) for n in (x.shape, x.strides))
    return x.window(shape, x.strides if first else strides)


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
    finish: Finish | None = None,
) -> Step:
    """Each pixel of `out` sums the taps in `shifts`, which are keyed by their number."""
    groups, _, depth, _, panel = weights.shape
    positions, cols = math.prod(out.shape[:-1]), out.shape[-1] // groups
    pieces = -(-positions // _TILE_POSITIONS)
    tile_rows = -(-positions // (pieces * shape.rows)) * shape.rows
    step = Step([groups], positions, cols, tile_rows, panel, False)
    flops = 2 * positions * groups * max(cols, shape.lanes) * (depth * len(shifts) + 8)
    tiling.share(step, flops / tiling.FLOPS_PER_NANOSECOND, rows_by=shape.rows, cols_by=0)
    pointers = [
        moving(source, depth, 0, 0),
        moving(out, cols, 0, panel),
        moving(weights, weights.strides[0], 0, weights.strides[1]),
        scratch(step.tile_rows * windows.row_bytes(len(shifts)), step),
        scratch(depth * out.unit, step),
        counter(0, step.tile_rows, 0),
        *(moving(x, cols, 0, panel) for x in (finish.operands.values() if finish else ())),
    ]
    parameters = [
        *_tap_sums(weights, shape, positions, cols, shifts, finish),
        *windows.describe(source, out, stride, list(shifts.values())),
    ]
    function = jit.address("convolution image", convolution.generate_image_tile)
    step.calls.append(TileCall(function, pointers, parameters))
    return step


def _tap_sums(
    weights: Operand,
    shape: gemm.Shape,
    positions: int,
    cols: int,
    taps: Collection[int],
    finish: Finish | None = None,
) -> list[int]:
    """The parameters of `convolution.TapSums`."""
    (*_, depth, _, panel), item = weights.shape, weights.unit
    chunks = -(-depth * max(1, len(taps)) * panel * item // _CHUNK_BYTES)
    chunk, channel_stride = -(-depth // chunks), weights.strides[2] * item
    return [
        depth * item, chunk * item, chunk * channel_stride, channel_stride, shape.rows, panel,
        len(taps), *convolution.pixel_functions(shape, positions, cols, finish),
        *(tap * panel * item for tap in taps),
    ]  # fmt: skip


def _image_steps(
    source: Operand,
    weights: Operand,
    out: Operand,
    epilogue: Body | None,
    window: Window,
    shifts: dict[int, Shape],
    *,
    backward: bool,
    invariant: bool,
) -> list[Step]:
    """Steps for a result that is one phase, by Winograd's method if that is quicker.

    `invariant` says that the weights are the same in each run.
    """
    groups, _, depth, *_ = weights.shape
    shape = gemm.Shape.choose(out.dtype, out.shape[-1] // groups)
    stride = (1,) * len(window.stride) if backward else window.stride
    routes, steps = winograd_tiling.routes(out, depth, window, groups, invariant), []
    if 0 in routes:
        finish = Finish.of(epilogue, out) if depth * len(shifts) <= _FINISHED_TERMS else None
        step = _image_step(source, weights, out, shape, stride, shifts, finish)
        steps += only_if(routes.pop(0), [step] if finish else windows.finish(step, out, epilogue))
    for patch, chosen in routes.items():
        taps = sorted(shifts, key=shifts.__getitem__)
        direct = _tap_sums(weights, shape, shape.rows, out.shape[-1], taps)
        pad = tuple(2 - size for size in window.pad) if backward else window.pad
        transform, *rest = winograd_tiling.image(
            source, weights, out, epilogue, pad, patch, direct=direct, flip=backward
        )
        # What is hoisted may be kept for a run at other sizes.
        steps += hoist([transform]) if invariant else only_if(chosen, [transform])
        steps += only_if(chosen, rest)
    return steps


def _is_depthwise(w: Operand, groups: int) -> bool:
    return groups > 1 and w.shape[-2:] == (1, groups)


def _shifts(window: Window) -> dict[int, Shape]:
    return dict(enumerate(window.shifts()))


def _joins_taps(channels: int, window: Window, groups: int, unit: int) -> bool:
    """Whether pixels are so short that taps along the last axis had better count as channels."""
    plain = groups == 1 and window.dilate[-1] == 1 and window.kernel[-1] > 1
    return plain and channels * unit < _SHORT_PIXEL


def _with_last(window: Window, **sizes: int) -> Window:
    return replace(window, **{key: (*getattr(window, key)[:-1], n) for key, n in sizes.items()})


def _joined(w: Operand) -> Operand:
    """A contiguous weight, with its last axis of taps among the input channels."""
    *kernel, taps, channels, outputs = w.shape
    shape = *kernel, 1, taps * channels, outputs
    return w.window(shape, dense_strides(shape))


def _overlapping(x: Operand, window: Window, steps: list[Step]) -> tuple[Operand, Window]:
    """A view where each pixel runs on into its neighbours, and the window of `_joined` weights."""
    (*outer, width, channels), taps, pad = x.shape, window.kernel[-1], window.pad[-1]
    starts = (window.target[-1] - 1) * window.stride[-1] + 1
    padded = Operand.scratch((*outer, most(starts + taps - 1, width + pad), channels), x.dtype)
    if not pad and starts + taps - 1 <= width:
        padded = laid_out(x, steps, dense=True)
    else:
        steps += windows.zeroed(padded)
        steps += tiling.copy(x, padded.window(x.shape, padded.strides, pad * channels))
    view = padded.window((*outer, starts, taps * channels), (*padded.strides[:-2], channels, 1))
    return view, _with_last(window, source=starts, kernel=1, pad=0)


def output(
    x: Operand,
    w: Operand,
    out: Operand,
    epilogue: Body | None,
    window: Window,
    groups: int,
    invariants: Container[Memory],
) -> list[Step]:
    """Steps for the convolution itself."""
    steps: list[Step] = []
    x, w, out = _pinned(x), _pinned(w, 0), _pinned(out)
    invariant = w.memory in invariants
    if _is_depthwise(w, groups):
        w = laid_out(w, steps, dense=True)
        x = laid_out(x, hoist(steps, invariant))
        finish = Finish.of(epilogue, out)
        step = depthwise.summing(x, w, out, window.stride, _shifts(window), finish=finish)
        return steps + ([step] if finish else windows.finish(step, out, epilogue))
    if joins := _joins_taps(x.shape[-1], window, groups, x.unit):
        w = _joined(laid_out(w, steps, dense=True))
    shape = gemm.Shape.choose(out.dtype, out.shape[-1] // groups)
    weights = _in_panels(_by_group(w, groups, steps), shape.panel, steps)
    hoist(steps, invariant)
    x, window = _overlapping(x, window, steps) if joins else (laid_out(x, steps), window)
    shifts = _shifts(window)
    return steps + _image_steps(
        x, weights, out, epilogue, window, shifts, backward=False, invariant=invariant
    )


def _phases_along(window: Window, axis: int) -> list[tuple[int, int, list[int], list[int]]]:
    """For each phase: its first pixel, how many it has, and its taps' numbers and shifts."""
    size, stride, apart = (
        window.source[axis],
        window.stride[axis],
        math.prod(window.kernel[axis + 1 :]),
    )
    phases: list[tuple[int, int, list[int], list[int]]] = [
        (first, (size - first - 1) // stride + 1, [], []) for first in range(min(stride, size))
    ]
    for tap in range(window.kernel[axis]):
        whole, first = divmod(tap * window.dilate[axis] - window.pad[axis], stride)
        if first < len(phases):
            phases[first][2].append(tap * apart)
            phases[first][3].append(-whole)
    return phases


def _phases(out: Operand, window: Window) -> Iterator[tuple[Operand, dict[int, Shape]]]:
    """The pixels whose coordinates are equal modulo the stride are all reached by the same taps."""
    batch, *steps, channel = out.strides
    strides = batch, *map(operator.mul, steps, window.stride), channel
    for phase in itertools.product(*(_phases_along(window, k) for k in range(len(steps)))):
        firsts, sizes, numbers, shifts = zip(*phase, strict=True)
        offset = sum(map(operator.mul, steps, firsts))
        taps = zip(map(sum, itertools.product(*numbers)), itertools.product(*shifts), strict=True)
        yield out.window((out.shape[0], *sizes, out.shape[-1]), strides, offset), dict(taps)


def _by_phase(
    step_for: Callable[[Operand, dict[int, Shape]], Step],
    out: Operand,
    window: Window,
    epilogue: Body | None,
) -> list[Step]:
    first, *others = (step_for(*phase) for phase in _phases(out, window))
    if not others:
        return windows.finish(first, out, epilogue)
    return [first, *others, *(tiling.loop(out.shape, epilogue) if epilogue else [])]


def _ends_swapped(axes: Shape) -> Shape:
    groups, inputs, taps, outputs = axes
    return groups, outputs, taps, inputs


def _is_mostly_padding(window: Window, groups: int) -> bool:
    """Whether a window is so large that most taps of most pixels are at no position.

    Or else its phases are too many to plan, and cannot be taken an axis at a time.
    """
    positions, phases = math.prod(window.target), math.prod(window.stride)
    return window.count > windows.MANY_TAPS and (
        window.count > 16 * positions * phases
        or (groups > 1 and phases > 4 * _MOST_PHASES and positions <= windows.MANY_TAPS)
    )


def _with_roles_swapped(
    y: Operand, w: Operand, out: Operand, window: Window, groups: int
) -> list[Step]:
    """`input_gradient`, with the weight as a batch of images and `y` as the window that slides."""

    def permuted(x: Operand, *axes: int) -> Operand:
        return x.window(tuple(x.shape[k] for k in axes), tuple(x.strides[k] for k in axes))

    (batch, *sizes, _), channels, rank = out.shape, w.shape[-2], len(window.kernel)
    images, weight = permuted(w, -2, *range(rank), -1), permuted(y, *range(1, rank + 1), 0, -1)
    result = Operand.scratch((channels, *sizes, groups, batch), out.dtype)
    joined = result.window(shape := (channels, *sizes, groups * batch), dense_strides(shape))
    flipped = replace(window.transposed, kernel=tuple(map(int, window.target)))
    steps = input_gradient(images, weight, joined, None, flipped, groups, ())
    source, (*outer, by_channel) = permuted(result, -1, *range(1, rank + 2), 0), out.strides
    split = out.window(source.shape, (*outer, by_channel * channels, by_channel))
    return steps + tiling.copy(source, split)


def input_gradient(
    y: Operand,
    w: Operand,
    out: Operand,
    epilogue: Body | None,
    window: Window,
    groups: int,
    invariants: Container[Memory],
) -> list[Step]:
    """Steps for the gradient of the image. Each phase of the stride is a convolution of its own."""
    steps: list[Step] = []
    y, w, out = _pinned(y), _pinned(w, 0), _pinned(out)
    if _is_mostly_padding(window, groups):
        steps = _with_roles_swapped(y, w, out, window, groups)
        return steps + (tiling.loop(out.shape, epilogue) if epilogue else [])
    invariant, (*_, channels, _), ones = w.memory in invariants, w.shape, (1,) * len(window.stride)
    if _is_depthwise(w, groups):
        w = laid_out(w, steps, dense=True)
        y = laid_out(y, hoist(steps, invariant))
        return steps + _by_phase(
            lambda pixels, shifts: depthwise.summing(y, w, pixels, ones, shifts),
            out,
            window,
            epilogue,
        )
    many_phases = math.prod(window.stride) > _MOST_PHASES
    if _joins_taps(0 if many_phases else 2 * channels - 1, window, groups, y.unit):
        # So few results would leave most lanes idle. Those of a row of taps are found side by side.
        joined = _joined(laid_out(w, steps, dense=True))
        hoist(steps, invariant)
        width = window.target[-1]
        wide = Operand.scratch((*out.shape[:-2], width, joined.shape[-2]), out.dtype)
        first = _with_last(window, source=width, kernel=1, stride=1, pad=0)
        steps += input_gradient(
            y, joined, wide, None, first, 1, {joined.memory} if invariant else ()
        )
        still = Window(window.source, window.source, ones, ones, ones, (0,) * len(ones))
        names = "target", "kernel", "stride", "pad"
        second = _with_last(still, **{name: getattr(window, name)[-1] for name in names})
        return steps + _by_phase(
            lambda pixels, shifts: depthwise.summing(wide, None, pixels, ones, shifts, channels),
            out,
            second,
            epilogue,
        )
    shape = gemm.Shape.choose(out.dtype, w.shape[-2])
    w = _by_group(w, groups, steps)
    swapped = w.window(_ends_swapped(w.shape), _ends_swapped(w.strides))
    weights = _in_panels(swapped, shape.panel, steps)
    y = laid_out(y, hoist(steps, invariant))
    if max(window.stride) == 1:
        ((_, shifts),) = _phases(out, window)
        return steps + _image_steps(
            y, weights, out, epilogue, window, shifts, backward=True, invariant=invariant
        )
    return steps + _by_phase(
        lambda pixels, shifts: _image_step(y, weights, pixels, shape, ones, shifts),
        out,
        window,
        epilogue,
    )


def weight_gradient(
    x: Operand, y: Operand, out: Operand, window: Window, groups: int
) -> list[Step]:
    """Steps for the gradient of the weight."""
    x, y, out = _pinned(x), _pinned(y), _pinned(out, 0)
    if _is_depthwise(out, groups):
        return depthwise.weight_gradient(x, y, out, window)
    steps: list[Step] = []
    if _joins_taps(x.shape[-1], window, groups, x.unit):
        (x, window), out = _overlapping(x, window, steps), _joined(out)
    x, y = laid_out(x, steps), laid_out(y, steps, dense=True)
    direct = _weight_steps(x, y, out, window, groups)
    routes = winograd_tiling.routes(y, x.shape[-1], window, groups)
    return steps + winograd_tiling.weight_gradient(x, y, out, window.pad, routes, direct)


def _weight_steps(x: Operand, y: Operand, out: Operand, window: Window, groups: int) -> list[Step]:
    (channels, outputs), item = out.shape[-2:], out.unit
    positions, cols = math.prod(y.shape[:-1]), outputs // groups
    shape = gemm.Shape.choose(out.dtype, cols)
    # The rows of a register tile are channels here, which need no pointers: so it can be taller.
    tallest = min(_TALLEST, (host().registers - 1) // shape.vectors - 1)
    tap_group = min(window.count, max(1, tallest // channels))
    height = channels * tap_group if tap_group > 1 else -(-channels // -(-channels // tallest))
    shape = replace(shape, rows=height)
    filled = -(-cols // shape.lanes) * shape.lanes / cols
    nanoseconds = 2 * filled * positions * math.prod(out.shape) / tiling.FLOPS_PER_NANOSECOND
    private = math.prod(out.shape) * item <= _PRIVATE_BYTES
    parts = windows.parts_for(positions, nanoseconds) if private else 1
    part = -(-positions // parts)
    sums, after = windows.partial_sums(out, parts)
    tile_rows = -(-channels // (-(-channels // _TILE_CHANNELS) * shape.rows)) * shape.rows
    step = Step([parts, groups], channels, cols, tile_rows, shape.panel, below(1, parts))
    if not private:
        tiling.share(step, nanoseconds, rows_by=shape.rows, cols_by=0)
    pointers = [
        moving(x, 0, channels, step.tile_rows, 0),
        moving(y, 0, cols, 0, shape.panel),
        moving(sums, sums.strides[0], cols, step.tile_rows * outputs, shape.panel),
        windows.block_scratch(positions, window.count, step),
        scratch(step.tile_rows * item, step),
        scratch(windows.BLOCK * shape.panel * item, step),
        counter(part, 0, 0, 0),
    ]
    parameters = [
        positions, part, item, channels if tap_group > 1 else shape.rows, tap_group, shape.panel,
        gemm.pack_address(shape, gemm.Packing.COPY),
        outputs * item, channels * outputs * item, outputs * item,
        *convolution.tap_functions(shape, window.count, channels, cols),
        *windows.forward(x, y, window),
    ]  # fmt: skip
    function = jit.address("convolution weight", convolution.generate_weight_tile)
    step.calls.append(TileCall(function, pointers, parameters))
    return [*windows.zeroed(sums), step, *after]

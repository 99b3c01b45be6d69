"""Convolution through NVIDIA's cudnn-frontend, if it is installed and has a plan that suits.

A plan suits if it gives the same bits on each run, and is as precise as its dtype. Plans are chosen
by cuDNN's heuristics, never by timing.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Sequence
from typing import Any

from ndengine import settings
from ndengine.codegen.cpu.tiling import Memory, Operand
from ndengine.codegen.cpu.windows import Window
from ndengine.codegen.cuda.launches import Enqueue, Launch, Locate
from ndengine.storage.dtypes import FLOAT32
from ndengine.storage.gpu import Gpu
from ndengine.storage.spec import Shape

_DTYPES = {"float16": "HALF", "bfloat16": "BFLOAT16", "float32": "FLOAT"}
_UNWANTED = "NONDETERMINISTIC", "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"
#: What a plan assumes of each address, in bytes.
_ALIGNMENT = 16


@functools.cache
def _library(gpu: Gpu) -> tuple[Any, dict[int, Any]] | None:
    """The module, and a handle for each stream that is launched on."""
    try:
        cudnn = importlib.import_module("cudnn")
        handles = {stream.ptr: cudnn.create_handle() for stream in (gpu.compute, gpu.recording)}
    except (ImportError, OSError, RuntimeError) as error:  # the front end may lack its back end
        settings.report(2, functools.partial("cuDNN is not used: {}".format, error))
        return None
    for stream, handle in handles.items():
        cudnn.set_stream(handle=handle, stream=stream)
    return cudnn, handles


def _layout(x: Operand) -> tuple[list[int], list[int]]:
    """cuDNN lists the channels second, and takes at least two spatial axes."""
    sizes, steps = ([p[0], p[-1], *p[1:-1]] for p in (x.shape, x.strides))
    if len(sizes) == 3:
        sizes.insert(2, 1)
        steps.insert(2, steps[0])
    return sizes, steps


def _spatial(values: Shape, neutral: int) -> list[int]:
    return ([neutral] if len(values) == 1 else []) + list(values)


class _Convolution:
    def __init__(
        self,
        default: list[Launch],
        kind: str,
        operands: Sequence[Operand],
        window: Window,
        workspace: Memory,
    ) -> None:
        self.default, self._kind, self._operands = default, kind, operands
        self._window, self._workspace = window, workspace
        self.memories = list(dict.fromkeys(m for launch in default for m in launch.memories))

    def _plan(self, cudnn: Any, handle: Any) -> tuple[Any, list[Any]]:
        dtype, window, float32 = self._operands[0].dtype, self._window, cudnn.data_type.FLOAT
        stored = getattr(cudnn.data_type, _DTYPES[dtype.name])
        graph = cudnn.pygraph(
            io_data_type=stored,
            intermediate_data_type=float32,
            compute_data_type=float32,
            handle=handle,
        )
        *layouts, (sizes, steps) = map(_layout, self._operands)
        inputs = [graph.tensor(dim=dim, stride=stride, data_type=stored) for dim, stride in layouts]
        result = getattr(graph, self._kind)(
            *inputs,
            padding=_spatial(window.pad, 0),
            stride=_spatial(window.stride, 1),
            dilation=_spatial(window.dilate, 1),
        )
        result.set_output(True).set_dim(sizes).set_stride(steps).set_data_type(stored)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        # Tensor cores round float32 to TF32.
        unwanted = [
            *_UNWANTED,
            *(["TENSOR_CORE"] if dtype == FLOAT32 and (not settings.current.tf32) else []),
        ]
        graph.deselect_numeric_notes([getattr(cudnn.numerical_note, note) for note in unwanted])
        graph.deselect_workspace_greater_than(self._workspace.nbytes)
        graph.check_support()
        graph.build_plans()
        return graph, [*inputs, result]

    def bind(self, locate: Locate, gpu: Gpu) -> Enqueue:
        default = [launch.bind(locate, gpu) for launch in self.default]
        graph, library = None, _library(gpu)
        if library is not None:
            cudnn, handles = library
            try:
                graph, tensors = self._plan(cudnn, handles[gpu.compute.ptr])
            except (cudnn.cudnnGraphNotSupportedError, RuntimeError) as error:
                settings.report(2, functools.partial("cuDNN has no plan: {}".format, error))
        places = [(*locate(x.memory), x.offset * x.unit) for x in self._operands]
        places.append((*locate(self._workspace), 0))

        def enqueue(addresses: Sequence[int], bits: Sequence[int], stream: Any) -> None:
            *pointers, workspace = (addresses[slot] + start + skip for slot, start, skip in places)
            if graph is None or any(address % _ALIGNMENT for address in (*pointers, workspace)):
                for piece in default:
                    piece(addresses, bits, stream)
            else:
                buffers = dict(zip(tensors, pointers, strict=True))
                graph.execute(buffers, workspace, handle=handles[stream.ptr])

        return enqueue


def instead_of(
    default: list[Launch], kind: str, operands: Sequence[Operand], window: Window, workspace: Memory
) -> list[Launch]:
    """Launches that call the cuDNN operation `kind` if they can, and otherwise run `default`.

    `operands` are its inputs and its result, contiguous and channel-last; weights have their
    filters first. `workspace` is scratch of `default`, which cuDNN may use.
    """
    axes = zip(window.source, window.kernel, window.stride, window.dilate, window.pad, strict=True)
    evenly_padded = tuple((n + 2 * p - (k - 1) * d - 1) // s + 1 for n, k, s, d, p in axes)
    if operands[0].dtype.name not in _DTYPES or evenly_padded != window.target:
        return default
    return [_Convolution(default, kind, operands, window, workspace)]

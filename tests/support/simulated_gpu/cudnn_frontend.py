"""The calls of cudnn-frontend that ndengine makes. They follow strides and raw addresses."""

import ctypes
import enum
import types

import ml_dtypes
import numpy as np

from . import streams

data_type = types.SimpleNamespace(HALF=np.float16, BFLOAT16=ml_dtypes.bfloat16, FLOAT=np.float32)
heur_mode = enum.Enum("heur_mode", "A FALLBACK")
numerical_note = enum.Enum(
    "numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION NONDETERMINISTIC"
)
#: The notes of the plans on offer, best first; and the operation and notes of each that has run.
offered, executed = [], []


class cudnnGraphNotSupportedError(Exception):
    pass


def create_handle():
    return types.SimpleNamespace(stream=0)


def set_stream(handle, stream):
    handle.stream = stream


class _Tensor:
    def __init__(self, **fields):
        vars(self).update(fields)

    def __getattr__(self, name):
        field = {"set_output": "output", "set_dim": "dim", "set_stride": "stride"}.get(name)
        if field is None and name != "set_data_type":
            raise AttributeError(name)
        return lambda value: setattr(self, field or "data_type", value) or self

    def at(self, address):
        size = np.dtype(self.data_type).itemsize
        assert address % 16 == 0 and len(self.dim) in (4, 5) and self.stride[1] == 1
        first = np.frombuffer((ctypes.c_char * size).from_address(address), f"u{size}")
        strides = [step * size for step in self.stride]
        return np.lib.stride_tricks.as_strided(first, self.dim, strides).view(self.data_type)


def _compute(kind, image, weight, loss, padding, stride, dilation):
    """Fill in the one of the three that `kind` gives, a product of two elements at a time."""
    groups = image.shape[1] // weight.shape[1]
    x, y = (a.astype(float).reshape(len(a), groups, -1, *a.shape[2:]) for a in (image, loss))
    w = weight.astype(float).reshape(groups, -1, *weight.shape[1:])
    reach = np.multiply(np.subtract(weight.shape[2:], 1), dilation) + 1
    assert tuple((image.shape[2:] + 2 * np.array(padding) - reach) // stride + 1) == loss.shape[2:]
    which = ("conv_dgrad", "conv_wgrad", "conv_fprop").index(kind)
    labels = ["ngc", "gfc", "ngf"]
    formula = f"{','.join(labels[:which] + labels[which + 1 :])}->{labels[which]}"
    total = (x, w, y)[which]
    total[...] = 0
    for position in np.ndindex(loss.shape[2:]):
        for tap in np.ndindex(weight.shape[2:]):
            place = np.multiply(position, stride) + np.multiply(tap, dilation) - padding
            if (place >= 0).all() and (place < image.shape[2:]).all():
                parts = [x[..., *place], w[..., *tap], y[..., *position]]
                target = parts.pop(which)
                target += np.einsum(formula, *parts)
    result = (image, weight, loss)[which]
    result[...] = total.reshape(result.shape)


class pygraph:
    def __init__(self, *, io_data_type, intermediate_data_type, compute_data_type, handle):
        assert compute_data_type is np.float32
        self._stages = ["validate", "build_operation_graph", "plans", "support", "build", "run"]

    def _reach(self, stage):
        assert self._stages.pop(0) == stage

    def tensor(self, dim, stride, data_type):
        return _Tensor(dim=dim, stride=stride, data_type=data_type)

    def _operation(self, kind, roles, attrs):
        result = _Tensor()
        self._kind, self._roles, self._attrs = kind, [x or result for x in roles], attrs
        return result

    def conv_fprop(self, image, weight, **attrs):
        return self._operation("conv_fprop", (image, weight, None), attrs)

    def conv_dgrad(self, loss, filter, **attrs):
        return self._operation("conv_dgrad", (None, filter, loss), attrs)

    def conv_wgrad(self, image, loss, **attrs):
        return self._operation("conv_wgrad", (image, None, loss), attrs)

    def validate(self):
        self._reach("validate")

    def build_operation_graph(self):
        self._reach("build_operation_graph")

    def create_execution_plans(self, heuristics):
        self._reach("plans")
        self._plans = list(offered)

    def deselect_numeric_notes(self, notes):
        self._plans = [plan for plan in self._plans if not plan & {note.name for note in notes}]

    def deselect_workspace_greater_than(self, workspace_limit):
        self._workspace = workspace_limit

    def check_support(self):
        self._reach("support")
        if not self._plans:
            raise cudnnGraphNotSupportedError("no plan is left")

    def build_plans(self):
        self._reach("build")

    def execute(self, tensor_dict, workspace, handle):
        assert self._stages == ["run"]
        arrays = [x.at(tensor_dict[x]) for x in self._roles]

        def work():
            executed.append((self._kind, self._plans[0]))
            ctypes.memset(workspace, 0xFF, self._workspace)
            _compute(self._kind, *arrays, **self._attrs)

        streams.by_pointer[handle.stream].enqueue(work)

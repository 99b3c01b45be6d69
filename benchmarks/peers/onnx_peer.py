"""ONNX Runtime, on the model that PyTorch exports."""

import functools
import io
import os
import warnings
from typing import Any

import numpy as np
import onnxruntime
import torch
from workloads.declaring import Function, Program

from peers.torch_peer import Torch


class Onnx(Torch):
    def _laid_out(self, x: Any) -> Any:
        return x  # the runtime chooses its own layout

    def runner(self, program: Program) -> Function:
        module, file, example = torch.nn.Module(), io.BytesIO(), program.batches[0]
        module.forward = program.net
        names = [f"input{k}" for k in range(len(example))]
        axes = {names[k]: {axis: "length"} for k, axis in program.varying.items()}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module, example, file, input_names=names, dynamic_axes=axes, dynamo=False
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
        program.batches = [tuple(x.numpy() for x in batch) for batch in program.batches]

        def net(*arrays: np.ndarray) -> Any:
            return session.run(None, dict(zip(names, arrays, strict=True)))

        return functools.partial(program.use, net)

    def fetch(self, array: Any) -> np.ndarray:
        return array

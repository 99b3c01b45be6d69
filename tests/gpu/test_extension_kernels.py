"""Operators from extensions, on a GPU."""

import numpy as np
from helpers import assert_close

import ndengine as mx
from ndengine import extension as ext
from ndengine.extension import Operator

X = np.arange(6, dtype="float32").reshape(2, 3)


def test_gpu_kernels_get_contiguous_arrays_on_the_device(extensions, gpu):
    @ext.register("squared")
    class Squared(Operator):
        inputs = ("x",)

        def forward_gpu(self, ctx, inputs, outputs):
            assert inputs[0].flags.c_contiguous and not isinstance(inputs[0], np.ndarray)
            outputs[0][...] = inputs[0] * inputs[0]

        def backward_gpu(self, ctx, grads, inputs, outputs, input_grads):
            input_grads[0][...] = 2 * inputs[0] * grads[0]

    x = mx.np.array(X, device=gpu)
    x.attach_grad()
    with mx.autograd.record():
        y = mx.npx.squared(x.T)
    y.backward()
    assert_close(y, X.T**2)
    assert_close(x.grad, 2 * X)

"""A stand-in for CuPy and cuBLAS, so that the GPU code paths run where there is no GPU.

Arrays are opaque wrappers of NumPy arrays. Generated CUDA C is compiled by g++ and run a thread at
a time. It finds wrong logic, host reads of device memory and mixed devices. It says nothing about
speed, the driver, or CuPy's own kernels.
"""

import contextlib
import sys

import ndengine as mx
from ndengine.codegen.cuda import blas, launches
from ndengine.storage import gpu

from . import cublas, modules


def _forget():
    gpu._in_use.clear()
    launches._kernels.clear()
    for cached in (gpu.count, blas._handles):
        cached.cache_clear()
    mx.settings.changed()


@contextlib.contextmanager
def installed():
    real, library = {n: sys.modules[n] for n in modules.by_name if n in sys.modules}, blas._library
    sys.modules.update(modules.by_name)
    blas._library = lambda: cublas
    _forget()
    try:
        yield
    finally:
        for name in modules.by_name:
            sys.modules.pop(name, None)
        sys.modules.update(real)
        blas._library = library
        _forget()

"""ndengine: a NumPy-like array and autograd engine that runs MXNet programs.

>>> import ndengine as mx
>>> mx.np.ones((2,)) + 1
array([2., 2.])
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from ndengine import (
    autograd,
    base,
    context,
    debugging,
    device,
    engine,
    nd,
    npx,
    random,
    settings,
    sparse,
    util,
)
from ndengine import numpy as np
from ndengine.device import cpu_pinned
from ndengine.errors import MXNetError
from ndengine.imperative import Imperative
from ndengine.storage.device import Device, cpu, current_device, gpu, num_gpus
from ndengine.util import is_np_array, is_np_shape, np_array, np_shape, set_np_shape, use_np
from ndengine.version import VERSION

if TYPE_CHECKING:
    from ndengine import gluon, initializer, kvstore, lr_scheduler, optimizer, test_utils
    from ndengine import initializer as init
    from ndengine import kvstore as kv

__version__ = VERSION
vars(nd)["sparse"] = sys.modules["ndengine.nd.sparse"] = sparse
ndarray = nd  # `from ndengine.ndarray import ...` still reaches the module of the handle
Context, current_context = Device, current_device

__all__ = [
    "Context", "Device", "Imperative", "MXNetError", "autograd", "cpu", "current_context",
    "current_device", "engine", "gluon", "gpu", "init", "initializer", "lr_scheduler", "optimizer",
    "np", "npx", "nd", "num_gpus", "random", "settings", "sparse",
    "base", "context", "cpu_pinned", "device", "is_np_array", "is_np_shape", "ndarray", "np_array",
    "np_shape", "set_np_shape", "test_utils", "use_np", "util", "kv", "kvstore",
    "debugging",
]  # fmt: skip

#: What is imported at first use: {name: module, or "module:member"}.
_LAZY = {
    "io": "io", "runtime": "runtime", "error": "errors", "rnd": "random", "numpy_extension": "npx",
    **{name: f"util:{name}" for name in (
        "is_np_default_dtype", "np_default_dtype", "use_np_array", "use_np_default_dtype",
        "use_np_shape",
    )},
    "init": "initializer", "kv": "kvstore", "metric": "gluon.metric",
    "sym": "symbol", "visualization": "viz", "AttrScope": "attribute:AttrScope",
    "executor": "symbol.executor", "alias_as_mxnet": "aliasing:alias_as_mxnet", "model": "model",
    **{name: name for name in (
        "_deferred_compute", "amp", "attribute", "deferred_compute", "name", "passes", "symbol",
        "viz", "contrib", "profiler", "extension", "library", "operator",
        "gluon", "initializer", "kvstore", "lr_scheduler", "optimizer", "test_utils",
    )},
}  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'ndengine' has no attribute {name!r}")
    path, _, member = _LAZY[name].partition(":")
    module = importlib.import_module(f"ndengine.{path}")
    found = globals()[name] = getattr(module, member) if member else module
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


def _get_symbol(x: Any) -> Any:
    """The recorded history of an array, as a symbol. Its variables are "var0", "var1" and so on."""
    return __getattr__("symbol").tracing.get_symbol(x)


def _cached_op(sym: Any, flags: Any = (), thread_safe: bool = False) -> Any:
    """A symbol as one compiled op of its inputs. The flag `static_shape` is `hybridize`'s."""
    return __getattr__("executor").compiled(sym, flags)


# MXNet keeps these two below the symbols that they need.
vars(autograd)["get_symbol"], vars(nd)["CachedOp"] = _get_symbol, _cached_op

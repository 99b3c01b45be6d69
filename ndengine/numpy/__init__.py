"""`np`: arrays that behave like NumPy's, with gradients."""
# ruff: noqa: F403

import importlib
from typing import Any

from ndengine.numpy import (
    calculus,
    creation,
    datatypes,
    dlpack,
    elementwise,
    fft,
    files,
    forwarded,
    index_tricks,
    interop,
    linalg,
    manipulation,
    methods,  # noqa: F401
    products,
    random,
    reductions,
    searching,
    standard,
)
from ndengine.numpy.calculus import *
from ndengine.numpy.creation import *
from ndengine.numpy.datatypes import *
from ndengine.numpy.dlpack import *
from ndengine.numpy.elementwise import *
from ndengine.numpy.files import *
from ndengine.numpy.forwarded import *
from ndengine.numpy.index_tricks import *
from ndengine.numpy.interop import *
from ndengine.numpy.manipulation import *
from ndengine.numpy.multiarray import ndarray
from ndengine.numpy.products import *
from ndengine.numpy.reductions import *
from ndengine.numpy.searching import *
from ndengine.storage import dtypes as _dtypes

__all__ = ["fft", "linalg", "ndarray", "random"]
__all__ += calculus.__all__
__all__ += creation.__all__
__all__ += datatypes.__all__
__all__ += dlpack.__all__
__all__ += elementwise.__all__
__all__ += files.__all__
__all__ += forwarded.__all__
__all__ += index_tricks.__all__
__all__ += interop.__all__
__all__ += manipulation.__all__
__all__ += products.__all__
__all__ += reductions.__all__
__all__ += searching.__all__

__array_api_version__ = standard.VERSIONS[-1]
__array_namespace_info__ = standard.Info
bfloat16: type


def __getattr__(name: str) -> Any:
    # These are slow to import, so they wait until they are needed.
    if name == "bfloat16":
        return _dtypes.bfloat16().type
    if name == "testing":
        return importlib.import_module("numpy.testing")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

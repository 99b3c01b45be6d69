"""`nd`: MXNet's classic array API. Its operators come from the table in `ndengine.ops.classic`.

>>> from ndengine import nd
>>> nd.arange(6).reshape(2, -1).sum(axis=1).asnumpy()
array([ 3., 12.], dtype=float32)
"""

from ndengine import npx
from ndengine import numpy as np
from ndengine._utils.exports import at_first_use
from ndengine.device import waitall
from ndengine.frontend.classic import namespace
from ndengine.nd import contrib, linalg, op, random
from ndengine.nd import op as _internal  # noqa: F401
from ndengine.nd.functions import (
    add,
    arange,
    array,
    concatenate,
    divide,
    empty,
    equal,
    eye,
    from_dlpack,
    from_numpy,
    full,
    greater,
    greater_equal,
    histogram,
    lesser,
    lesser_equal,
    linspace,
    logical_and,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    modulo,
    moveaxis,
    multiply,
    not_equal,
    onehot_encode,
    ones,
    power,
    split_v2,
    subtract,
    to_dlpack_for_read,
    to_dlpack_for_write,
    true_divide,
    zeros,
)
from ndengine.nd.ndarray import NDArray
from ndengine.nd.utils import load, load_frombuffer, save
from ndengine.ops.classic import TABLE

_operator, __dir__ = namespace(__name__, "", NDArray)
__getattr__ = at_first_use(
    globals(), {"CachedOp": "symbol.executor:compiled", "sparse": "sparse"}, _operator
)
__all__ = [
    "NDArray", "add", "arange", "array", "concatenate", "contrib", "divide", "empty", "equal",
    "eye", "from_dlpack", "from_numpy", "full", "greater", "greater_equal", "histogram", "lesser",
    "lesser_equal", "linalg", "linspace", "logical_and", "logical_or", "logical_xor", "maximum",
    "minimum", "modulo", "moveaxis", "multiply", "not_equal", "np", "npx", "onehot_encode", "ones",
    "op", "power", "random", "split_v2", "subtract", "to_dlpack_for_read", "to_dlpack_for_write",
    "true_divide", "waitall", "zeros",
    "load", "load_frombuffer", "save",
]  # fmt: skip
__all__ += [name for name in TABLE if not name.startswith("_")]

"""MXNet's operators by name, each a thin composite over the core ops.

`nd`, `sym` and the reader of model files all stand on `TABLE`. Start reading at `table.Classic`.
"""

from ndengine.ops.classic.attributes import TYPE_CODES, is_annotation, parse_attrs
from ndengine.ops.classic.functions import METHODS, make_function
from ndengine.ops.classic.table import TABLE, Bound, Classic, input_names, mxnet_name, output_count

__all__ = [
    "METHODS", "TABLE", "TYPE_CODES", "Bound", "Classic", "input_names", "is_annotation",
    "make_function", "mxnet_name", "output_count", "parse_attrs",
]  # fmt: skip

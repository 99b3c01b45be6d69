"""Add operators, partitioners and graph passes without editing ndengine. See docs/extending.md.

`mx.operator` and `mx.library` are adapters onto this.

>>> import ndengine as mx
>>> mx.extension.elementwise("cubed", lambda s, x: x * x * x)
>>> mx.npx.cubed(mx.np.array([1, 2]))
array([1., 8.])
>>> mx.extension.unregister("cubed")
"""

from ndengine.engine import ExecType
from ndengine.extension.backends import register_partitioner, register_pass, rewrite
from ndengine.extension.checks import check_op
from ndengine.extension.operators import Context, Operator
from ndengine.extension.partition import Partitioner
from ndengine.extension.registration import elementwise, register, unregister
from ndengine.extension.selection import ANY, UNSUPPORTED, Selector
from ndengine.extension.subgraphs import SubgraphOperator, as_array
from ndengine.ops.samples import Sample, bools, floats, integers, uniform
from ndengine.symbol.backends import Request

__all__ = [
    "ANY", "UNSUPPORTED", "Context", "ExecType", "Operator", "Partitioner", "Request", "Sample",
    "Selector", "SubgraphOperator", "as_array", "bools", "check_op", "elementwise", "floats",
    "integers", "register", "register_partitioner", "register_pass", "rewrite", "uniform",
    "unregister",
]  # fmt: skip

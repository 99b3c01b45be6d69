"""The ops, in one module for each family. Importing this package declares them all."""
# ruff: noqa: F401

from ndengine.ops import classic, elementwise, optimizers
from ndengine.ops.array import (
    arrangement,
    creation,
    diagonals,
    grids,
    indexing,
    numpy_fallback,
    padding,
    select,
    shape,
    sorting,
    topk,
)
from ndengine.ops.linalg import (
    contractions,
    decompositions,
    least_squares,
    linear_systems,
    norms,
    products,
)
from ndengine.ops.math import (
    arithmetic,
    calculus,
    fourier,
    logic,
    special,
    transcendental,
    trigonometry,
)
from ndengine.ops.nn import (
    activation,
    attention,
    convolution,
    ctc,
    embedding,
    labels,
    layout,
    losses,
    normalization,
    pooling,
    rectifiers,
    recurrent,
    resampling,
)
from ndengine.ops.random import categorical, distributions, draws
from ndengine.ops.reduce import cumulative, masked, reduction, statistics
from ndengine.ops.sparse import kernels  # last, as it adds to the ops above

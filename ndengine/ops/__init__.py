"""The registry of ops, and one module for each family. Importing this package declares them all."""

from ndengine.ops import (  # noqa: F401
    activation,
    choices,
    classic,
    creation,
    distributions,
    elementwise,
    indexing,
    products,
    random,
    reduction,
    shape,
    transcendental,
    updates,
)

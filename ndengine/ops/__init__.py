"""The registry of ops, and one module for each family. Importing this package declares them all."""

from ndengine.ops import (  # noqa: F401
    activation,
    classic,
    creation,
    elementwise,
    indexing,
    products,
    random,
    reduction,
    shape,
    transcendental,
    updates,
)

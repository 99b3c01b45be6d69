"""MXNet 1's names for some layers."""

import functools

from ndengine.gluon.nn import Concatenate as Concurrent
from ndengine.gluon.nn import (
    Embedding,
    Identity,
    PixelShuffle1D,
    PixelShuffle2D,
    PixelShuffle3D,
    SyncBatchNorm,
)
from ndengine.gluon.nn import HybridConcatenate as HybridConcurrent

__all__ = [
    "Concurrent", "HybridConcurrent", "Identity", "PixelShuffle1D", "PixelShuffle2D",
    "PixelShuffle3D", "SparseEmbedding", "SyncBatchNorm",
]  # fmt: skip

SparseEmbedding = functools.partial(Embedding, sparse_grad=True)

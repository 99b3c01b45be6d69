"""Layers."""

from ndengine.gluon.block import Block, HybridBlock
from ndengine.gluon.nn.basic import Dense, HybridSequential, Sequential

__all__ = ["Block", "Dense", "HybridBlock", "HybridSequential", "Sequential"]

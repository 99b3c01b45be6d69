"""Gluon: networks as blocks with parameters, and the loop that trains them."""

from ndengine.gluon import loss, nn
from ndengine.gluon.block import Block, HybridBlock
from ndengine.gluon.parameter import Parameter
from ndengine.gluon.trainer import Trainer

__all__ = ["Block", "HybridBlock", "Parameter", "Trainer", "loss", "nn"]

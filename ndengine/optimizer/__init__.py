"""Optimizers."""

from ndengine.optimizer.base import Optimizer, create, register
from ndengine.optimizer.rules import SGD, Adam

__all__ = ["SGD", "Adam", "Optimizer", "create", "register"]

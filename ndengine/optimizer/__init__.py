"""Optimizers."""

from ndengine.optimizer.base import Optimizer, Updater, create, get_updater, register
from ndengine.optimizer.rules import (
    LAMB,
    NAG,
    SGD,
    AdaDelta,
    AdaGrad,
    Adam,
    Adamax,
    AdamW,
    Ftrl,
    Nadam,
    RMSProp,
    Signum,
)

__all__ = [
    "LAMB", "NAG", "SGD", "AdaDelta", "AdaGrad", "Adam", "AdamW", "Adamax", "Ftrl", "Nadam",
    "Optimizer", "RMSProp", "Signum", "Updater", "create", "get_updater", "register",
]  # fmt: skip

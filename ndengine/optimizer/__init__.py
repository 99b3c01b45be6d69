"""Optimizers."""

from ndengine.optimizer.base import Optimizer, Updater, create, get_updater, register
from ndengine.optimizer.rules import (
    FTML,
    LAMB,
    LARS,
    NAG,
    SGD,
    SGLD,
    AdaBelief,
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
    "FTML", "LAMB", "LARS", "NAG", "SGD", "SGLD", "AdaBelief", "AdaDelta", "AdaGrad", "Adam",
    "AdamW", "Adamax", "Ftrl", "Nadam", "Optimizer", "RMSProp", "Signum", "Updater", "create",
    "get_updater", "register",
]  # fmt: skip

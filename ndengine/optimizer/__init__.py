"""Optimizers."""

from ndengine.optimizer import rules
from ndengine.optimizer.base import Optimizer, Updater, create, get_updater, register
from ndengine.optimizer.rules import *  # noqa: F403

__all__ = ["Optimizer", "Updater", "create", "get_updater", "register"]
__all__ += rules.__all__

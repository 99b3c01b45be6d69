"""The functions of `nd.random`, and `seed`, which fixes every random choice ndengine makes."""

from ndengine.nd import random as _classic
from ndengine.nd.random import *  # noqa: F403
from ndengine.storage.random import seed

__all__ = ["seed"]
__all__ += _classic.__all__

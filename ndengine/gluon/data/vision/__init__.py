"""Image datasets and transforms."""

from ndengine.gluon.data.vision import datasets, transforms
from ndengine.gluon.data.vision.datasets import *  # noqa: F403

__all__ = ["transforms"]
__all__ += datasets.__all__

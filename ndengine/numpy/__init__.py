"""`np`: arrays that behave like NumPy's, with gradients."""

from ndengine.numpy import random  # noqa: F401
from ndengine.numpy.functions import *  # noqa: F403
from ndengine.numpy.multiarray import ndarray  # noqa: F401

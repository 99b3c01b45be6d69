"""`np`: arrays that behave like NumPy's, with gradients."""
# ruff: noqa: F403

import sys

from ndengine.numpy.multiarray import ndarray  # isort: skip (the functions need it to start first)
from ndengine.numpy import (
    creation,
    datatypes,
    elementwise,
    manipulation,
    random,
    reductions,
    searching,
)
from ndengine.numpy.creation import *
from ndengine.numpy.datatypes import *
from ndengine.numpy.elementwise import *
from ndengine.numpy.manipulation import *
from ndengine.numpy.reductions import *
from ndengine.numpy.searching import *

__all__ = ["ndarray", "random"]
__all__ += creation.__all__
__all__ += datatypes.__all__
__all__ += elementwise.__all__
__all__ += manipulation.__all__
__all__ += reductions.__all__
__all__ += searching.__all__

# `import ndengine.np` and `import ndengine.np.random` give these same modules.
sys.modules.update(
    {
        "ndengine.np" + name.removeprefix(__name__): module
        for name, module in sys.modules.copy().items()
        if name.startswith(__name__)
    }
)

"""Functions `kernel(np, ...)` that run unchanged on `numpy` and on `ndengine.np`.

New arrays state their dtype, since the two libraries have different defaults.
"""

from numpy_kernels import algebra, arrays, loops, stencils
from numpy_kernels.declaring import KERNELS, TOLERANCE

__all__ = ["KERNELS", "TOLERANCE", "algebra", "arrays", "loops", "stencils"]

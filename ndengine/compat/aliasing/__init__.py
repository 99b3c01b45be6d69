"""Make `import mxnet` give ndengine. Nothing here takes effect until `alias_as_mxnet` is called."""

import os
import sys

from ndengine.compat import modules
from ndengine.errors import MXNetError


def alias_as_mxnet() -> None:
    """From now on, `mxnet` and its submodules are ndengine's, in `multiprocessing` workers too."""
    ndengine = sys.modules["ndengine"]
    if sys.modules.setdefault("mxnet", ndengine) is not ndengine:
        raise MXNetError("alias_as_mxnet: another `mxnet` is already imported. Call this first.")
    if "mxnet" not in modules.roots:
        modules.roots.add("mxnet")
        # A spawned worker inherits only the path, where it then finds the mxnet.py of this folder.
        sys.path.insert(0, os.path.dirname(__file__))

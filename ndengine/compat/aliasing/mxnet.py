"""What `import mxnet` finds in a worker whose parent has called `alias_as_mxnet`."""

import sys

from ndengine.compat.aliasing import alias_as_mxnet

if __name__ == "mxnet":
    del sys.modules["mxnet"]
    alias_as_mxnet()

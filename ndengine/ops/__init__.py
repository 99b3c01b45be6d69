"""The ops, in one module for each family. Importing this package declares them all."""

import importlib
import pkgutil

from ndengine.ir.op import registry

_names = [module.name for module in pkgutil.walk_packages(__path__, f"{__name__}.")]
for _name in sorted(_names, key=lambda name: name.endswith("sparse.kernels")):  # it adds to others
    importlib.import_module(_name)
for _op in registry.values():  # the ops that users add later may change from run to run
    _op.identity = _op.name

"""Gluon: networks as blocks with parameters, and the loop that trains them."""

import importlib
from typing import Any

from ndengine.gluon import contrib, data, loss, metric, nn, rnn, utils
from ndengine.gluon.block import Block, HybridBlock
from ndengine.gluon.legacy import ParameterDict
from ndengine.gluon.parameter import Constant, DeferredInitializationError, Parameter
from ndengine.gluon.trainer import Trainer

__all__ = [
    "Block", "Constant", "DeferredInitializationError", "HybridBlock", "Parameter",
    "ParameterDict", "Trainer", "contrib", "data", "loss", "metric", "nn", "rnn", "utils",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name != "SymbolBlock":  # which is loaded at first use, with all that symbols need
        raise AttributeError(f"module 'ndengine.gluon' has no attribute {name!r}")
    return importlib.import_module("ndengine.gluon.symbol_block").SymbolBlock

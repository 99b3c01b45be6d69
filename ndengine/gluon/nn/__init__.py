"""Layers."""

import sys
from typing import Any

from ndengine.gluon.block import Block as Block
from ndengine.gluon.block import HybridBlock as HybridBlock
from ndengine.gluon.nn.activations import *  # noqa: F403
from ndengine.gluon.nn.basic import *  # noqa: F403
from ndengine.gluon.nn.convolution import *  # noqa: F403
from ndengine.gluon.nn.normalization import *  # noqa: F403
from ndengine.gluon.nn.pooling import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if name != "SymbolBlock":
        raise AttributeError(f"module 'ndengine.gluon.nn' has no attribute {name!r}")
    return sys.modules["ndengine.gluon"].SymbolBlock

"""Samples for ops whose arguments are those of a NumPy function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ndengine.ops.samples import Sample


def like(function: Callable[..., Any], *inputs: Any, **attrs: Any) -> Sample:
    """A call that must give what `function` gives for the same arguments."""
    return Sample(*inputs, expect=functools.partial(function, **attrs), **attrs)

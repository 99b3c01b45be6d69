"""MXNet 1's place for `amp`."""

from ndengine import amp

__all__ = ["amp"]

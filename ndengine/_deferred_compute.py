"""MXNet's name for `deferred_compute`."""

from ndengine.deferred_compute import *  # noqa: F403

"""`mx.library.load(path)`: MXNet's binary extension libraries. See docs/extending.md."""

from ndengine.extension.binary.loading import load

__all__ = ["load"]

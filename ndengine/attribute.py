"""How symbols get their annotations."""

from ndengine.symbol.naming import AttrScope
from ndengine.symbol.naming import current_attributes as current

__all__ = ["AttrScope", "current"]

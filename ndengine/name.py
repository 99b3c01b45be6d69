"""How symbols get their names."""

from ndengine.symbol.naming import NameManager, Prefix
from ndengine.symbol.naming import current_names as current

__all__ = ["NameManager", "Prefix", "current"]

"""Look at a symbol: a table of its layers, or a drawing."""

from ndengine.viz.drawing import Drawing, plot_network
from ndengine.viz.summary import print_summary

__all__ = ["Drawing", "plot_network", "print_summary"]

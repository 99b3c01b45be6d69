"""Graphs that users hold: the cached op behind `hybridize`, symbols, passes and executors."""

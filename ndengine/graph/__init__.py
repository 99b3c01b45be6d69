"""Graphs that outlive a call: `CachedOp`, and the untyped, named graph behind symbols.

Start reading at `vertex`. `running` replays such a graph through `invoke`, so everything that
executes, differentiates, fuses or packs it is the compiler's code.
"""

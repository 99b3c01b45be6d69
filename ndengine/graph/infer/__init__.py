"""Shapes, dtypes and storage types of a symbol, from what little is given."""

"""Devices, dtypes, array layouts, the memory pool and random streams."""

"""The commands of `python -m ndengine`."""

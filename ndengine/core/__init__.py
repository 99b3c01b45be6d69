"""The parts of the imperative runtime. `ndengine.imperative` puts them together."""

"""Analyses and rewrites of a symbol's graph."""

"""Symbols as MXNet's JSON files."""

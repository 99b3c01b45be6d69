"""Tile functions for a CPU, and the steps that share their tiles among threads."""

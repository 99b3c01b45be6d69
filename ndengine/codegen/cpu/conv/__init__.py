"""Convolution on a CPU. Start reading at `planning`."""

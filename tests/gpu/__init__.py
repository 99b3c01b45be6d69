"""Tests of the GPU back end. Without a GPU they run on `simulated_gpu`."""

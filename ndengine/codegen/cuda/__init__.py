"""Generated code for NVIDIA GPUs: CUDA C from the same scalar expressions, and cuBLAS products."""

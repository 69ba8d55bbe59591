"""Kernels for Intel and NVIDIA GPUs, from one source."""

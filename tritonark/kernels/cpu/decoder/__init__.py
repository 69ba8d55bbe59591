"""The CPU kernels between a decoder layer's matrices."""

"""The GPU kernels between a decoder layer's matrices."""

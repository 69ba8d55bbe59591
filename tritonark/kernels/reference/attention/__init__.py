"""Attention and its integer operands in plain PyTorch."""

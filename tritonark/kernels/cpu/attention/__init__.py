"""Attention for many queries: `kernel` walks the blocks, `staging` lays out operands, `panel` does the arithmetic."""

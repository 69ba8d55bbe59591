"""Attention on GPUs. `_steps.py` lists the launches."""

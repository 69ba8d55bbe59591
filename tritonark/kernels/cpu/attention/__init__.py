"""Attention on CPUs. `_steps.py` lists the launches."""

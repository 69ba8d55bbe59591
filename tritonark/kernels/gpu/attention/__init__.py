"""Attention on GPUs. `launcher.py` lists the steps."""

"""Linear and MoE layers on GPUs. `launcher.py` lists the steps."""

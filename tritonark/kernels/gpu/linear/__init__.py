"""Linear and MoE layers on GPUs. `_steps.py` lists the launches."""

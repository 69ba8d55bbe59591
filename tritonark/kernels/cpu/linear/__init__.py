"""W4A16 and W4A8 on CPUs, for one matrix or for rows grouped by expert. `_steps.py` lists the launches."""

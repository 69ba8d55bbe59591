"""Linear and MoE layers in plain PyTorch."""

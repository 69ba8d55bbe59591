"""Private: Triton kernels and their launchers, one package per kind of device, and what those share."""

"""Private: kernels for Triton's CPU backend. Importing a module here imports Triton."""

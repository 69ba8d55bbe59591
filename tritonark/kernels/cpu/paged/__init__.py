"""The paged KV cache: writing it, and attention on it."""

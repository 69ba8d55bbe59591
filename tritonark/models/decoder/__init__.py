"""Runs a language model's decoder layers as one plan."""

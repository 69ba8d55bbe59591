"""Adapters for other libraries and their callers. Import the one that you need."""

"""Finds the fastest config for each shape on this hardware, and remembers it for later processes."""

from tritonark.autotune._lookup import NotTunedError
from tritonark.autotune._policy import tuning
from tritonark.autotune._shape_files import record
from tritonark.autotune._warmup import Warmed, warmup

__all__ = ["NotTunedError", "Warmed", "record", "tuning", "warmup"]

"""Makes a kernel's hash, and so its place in the cache on disk, the same in every process.

Triton 3.6's hash of a function counts the constants of those callees that were hashed before it, and of no others.
So it would depend on the order in which a program first meets its kernels.
"""

from __future__ import annotations

import ast
from typing import Any

_settled: set[int] = set()  # ids, since to hash a jitted function is to compute its key


def hash_callees_first(function: Any) -> None:
    """For a jitted function, before anything asks for its hash."""
    if id(function) in _settled:
        return
    scope = function.fn.__globals__
    for node in ast.walk(function.parse()):
        callee = scope.get(node.id) if isinstance(node, ast.Name) else None
        if callee is not function and hasattr(type(callee), "cache_key"):
            hash_callees_first(callee)
    _ = function.cache_key
    _settled.add(id(function))

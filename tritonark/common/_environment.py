"""The C library's `getenv`, for variables that every call must look at. It sees what `os.environ` sets.

`os.environ.get` raises and catches two exceptions for an unset name, which takes a tenth of a small layer's time.
"""

import ctypes
import os

getenv = ctypes.PyDLL("ucrtbase" if os.name == "nt" else None).getenv  # takes and gives bytes
getenv.restype = ctypes.c_char_p

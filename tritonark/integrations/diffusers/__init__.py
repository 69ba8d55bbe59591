"""Importing this teaches diffusers to save, load, offload and join 4-bit layers. `import tritonark` does so too."""

try:
    import diffusers as _diffusers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"this needs diffusers: pip install 'tritonark[diffusers]' ({error})") from error

from tritonark.integrations.diffusers import _methods  # noqa: F401
from tritonark.integrations.diffusers._quantizer import TritonarkConfig

__all__ = ["TritonarkConfig"]

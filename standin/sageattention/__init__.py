"""A stand-in for SageAttention that runs on tritonark's kernels. It is not the SageAttention project's package."""

from sageattention import core as core
from tritonark.integrations.sageattention import *  # noqa: F403
from tritonark.integrations.sageattention import __all__ as __all__

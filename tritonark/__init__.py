"""Low-bit inference kernels in Triton, for PyTorch.

The public API is the names exported here, `distributed`, and the modules in `integrations`. The rest is private.
"""

from tritonark import _tunables, autotune, nn  # noqa: F401
from tritonark._integers import pack_int4, quantize_qk, unpack_int4
from tritonark._merge import merge_attention
from tritonark._models import from_pretrained, quantize_model
from tritonark._sdpa import scaled_dot_product_attention
from tritonark.attention import sage_s4, sage_s8, sageattn, sageattn_varlen
from tritonark.backends import backend_for
from tritonark.linear import w4a8_linear, w4a16_linear
from tritonark.moe import fused_moe
from tritonark.weights import Int4Weight

__version__ = "0.1.0"

__all__ = [
    "Int4Weight",
    "autotune",
    "backend_for",
    "from_pretrained",
    "fused_moe",
    "merge_attention",
    "nn",
    "pack_int4",
    "quantize_model",
    "quantize_qk",
    "sage_s4",
    "sage_s8",
    "sageattn",
    "sageattn_varlen",
    "scaled_dot_product_attention",
    "unpack_int4",
    "w4a8_linear",
    "w4a16_linear",
]

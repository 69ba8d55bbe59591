"""Low-bit inference kernels in Triton, for PyTorch.

The public API is the names exported here, `distributed`, and the modules in `integrations`. The rest is private.
"""

import sys

from tritonark import autotune, nn
from tritonark.attention import sage_s4, sage_s8, sageattn, sageattn_varlen
from tritonark.attention._cache import KVCache
from tritonark.attention._merge import merge_attention
from tritonark.attention._paged import sageattn_paged
from tritonark.attention._prequantized import pack_int4, quantize_qk, unpack_int4
from tritonark.attention._sdpa import scaled_dot_product_attention
from tritonark.attention._select import select_blocks
from tritonark.backends import backend_for
from tritonark.integrations import _on_import
from tritonark.integrations._pretrained import from_pretrained, optimize
from tritonark.kernels import reference
from tritonark.linear import w4a8_linear, w4a16_linear
from tritonark.models._quantize import quantize_model
from tritonark.moe import fused_moe
from tritonark.weights import Int4Weight

__version__ = "0.1.0"

sys.modules[f"{__name__}.reference"] = reference  # a released path, which must keep importing
_on_import.watch()

__all__ = [
    "Int4Weight",
    "KVCache",
    "autotune",
    "backend_for",
    "from_pretrained",
    "fused_moe",
    "merge_attention",
    "nn",
    "optimize",
    "pack_int4",
    "quantize_model",
    "quantize_qk",
    "sage_s4",
    "sage_s8",
    "sageattn",
    "sageattn_paged",
    "sageattn_varlen",
    "scaled_dot_product_attention",
    "select_blocks",
    "unpack_int4",
    "w4a8_linear",
    "w4a16_linear",
]

"""Importing this, or `tritonark`, teaches transformers two attention implementations, and our 4-bit models.

`attn_implementation="tritonark"` is SageAttention with Q.K in INT8, and "tritonark_int4" in INT4.
"""

try:
    import transformers as _transformers
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"this needs transformers: pip install 'tritonark[transformers]' ({error})") from error

from tritonark.integrations.transformers import _attention, _batching, _resizing, _saving, _traits  # noqa: F401
from tritonark.integrations.transformers._cache import QuantizedCache
from tritonark.integrations.transformers._quantizer import TritonarkConfig
from tritonark.integrations.transformers._schemes import NotQuantizedError

__all__ = ["NotQuantizedError", "QuantizedCache", "TritonarkConfig"]

_traits.warn_when_ignored(_attention.QK_DTYPES)
_batching.admit(_attention.QK_DTYPES)
for _name, _qk_dtype in _attention.QK_DTYPES.items():
    _transformers.AttentionInterface.register(_name, _attention.attention_in(_qk_dtype))
    _transformers.AttentionMaskInterface.register(_name, _attention.mask)

"""The attention functions of Intel's ARK (`auto_round_kernel`), with its signatures and conventions.

Unlike tritonark's own ops, these return the LSE in base 2. The causal diagonal ends at the bottom right, except in
`sdpa` on a CPU. Grouped heads follow from the shapes, whatever `enable_gqa` says.
"""

from tritonark.integrations.ark._dense import (
    sage,
    sage_pvi8,
    sage_s4,
    sageattn,
    sageattn_varlen,
    sagev1,
    sagev1_pvi8,
    sdpa,
)
from tritonark.integrations.ark._sparge import (
    sparge_preprocess_topk,
    sparge_sage2_attn_meansim_topk_xpu,
    sparge_sage2_attn_meansim_topk_xpu_sdpa,
)
from tritonark.integrations.ark._sparse import block_sparse_sdpa, sage_sparse, sparge_block_map_to_mask

__all__ = [
    "block_sparse_sdpa",
    "sage",
    "sage_pvi8",
    "sage_s4",
    "sage_sparse",
    "sageattn",
    "sageattn_varlen",
    "sagev1",
    "sagev1_pvi8",
    "sdpa",
    "sparge_block_map_to_mask",
    "sparge_preprocess_topk",
    "sparge_sage2_attn_meansim_topk_xpu",
    "sparge_sage2_attn_meansim_topk_xpu_sdpa",
]

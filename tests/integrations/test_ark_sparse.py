"""ARK's block-sparse functions. Its kernels need an Intel GPU, but its choice of blocks runs anywhere."""

from unittest import mock

import pytest
import torch

import tritonark
from tests.attention import oracle
from tests.integrations.test_ark import BOTTOM_RIGHT, real, rows_first  # noqa: F401
from tritonark.integrations import ark

# Rows of blocks [0, 2], none and [1, 2, 3]. What follows a row's count means nothing.
LUT = [[0, 2, 9, 9], [3, 3, 3, 3], [1, 1, 1, -7]]
KEPT = [[True, False, True, False], [False] * 4, [False, True, True, True]]


def lists(heads=2):
    lut, counts = torch.tensor(LUT, dtype=torch.int32), torch.tensor([2, 0, 3], dtype=torch.int32)
    return lut.expand(1, heads, 3, 4), counts.expand(1, heads, 3)


def blocks():
    return {"block_mask": torch.tensor(KEPT), "mask_block": (64, 64)}


def clustered(length, dim):
    """Each run of 64 rows has a mean of its own, and some runs little else."""
    q, k, v = oracle.random_qkv(length, length, dim, heads=4, kv_heads=2)
    for x in (q, k):
        means = torch.randn(*x.shape[:2], -(-length // 64), dim) * torch.rand(*x.shape[:2], -(-length // 64), 1)
        x += means.repeat_interleave(64, 2)[:, :, :length]
    return q.half(), k.half(), v.half()


def test_sage_sparse_attends_to_the_listed_blocks():
    q, k, v = oracle.random_qkv(150, 230, dtype=torch.float16)
    q, k, qscale, kscale = tritonark.quantize_qk(q, k, "int8")
    expected, _ = oracle.check_prepacked(q, k, v, qscale, kscale, **blocks(), **BOTTOM_RIGHT)
    assert torch.equal(ark.sage_sparse(q, k, v, *lists(), is_causal=True, qscale=qscale, kscale=kscale), expected)


@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.float32])
def test_block_sparse_sdpa_hides_each_blocks_unreal_keys(mask_dtype):
    q, k, v = oracle.random_qkv(150, 230)
    bias, valid = torch.randn(150, 230), torch.tensor([64, 10, 33, 64], dtype=torch.int32)
    mask = {None: None, torch.bool: bias > -1, torch.float32: bias}[mask_dtype]
    added = {None: 0 * bias, torch.bool: (bias > -1).float().log(), torch.float32: bias}[mask_dtype].clone()
    added[:, 74:128] = added[:, 161:192] = -torch.inf
    out = ark.block_sparse_sdpa(*rows_first(q, k, v), *lists(), mask, tensor_layout="NHD", k_block_valid=valid)
    oracle.assert_within_budget(out.transpose(1, 2), oracle.attention(q, k, v, attn_mask=added, **blocks()).out, None)


class OnXpu(torch.Tensor):
    device = mock.Mock(type="xpu")


def arks_choice(real, q, k, **options):  # noqa: F811
    sparse = real.sparse_attention
    defaults = {"is_causal": False, "smooth_k": True, "simthreshd1": -0.1, "topk": 0.5, "attention_sink": False}
    options = {**defaults, "quant_block_size": 64, "tensor_layout": "HND", **options}
    per_head = sparse._normalize_per_head_hparam
    with mock.patch.object(sparse, "_normalize_per_head_hparam", lambda x, n, _, name: per_head(x, n, "cpu", name)):
        context = sparse._build_sparge_preprocess_context(q.as_subclass(OnXpu), k, **options)
    context = type(context)(**{**vars(context), "query": q})
    return sparse._finalize_sparge_preprocess_outputs(context, sparse._sparge_preprocess_topk_torch_impl(context))


@pytest.mark.cpu_only
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "topk": 0.2, "tensor_layout": "NHD"},
        {"simthreshd1": 0.05, "topk": torch.tensor([0, 0.1, 0.3, 1]), "attention_sink": True},
        {"cdfthreshd": 0.6, "topk": 0.0, "smooth_k": False},
        {"query_tile_tokens": 128},
        {"query_tile_tokens": 256, "sparse_q_block_tokens": 256},
    ],
    ids=str,
)
def test_the_choice_of_blocks_is_arks(real, dim, options):  # noqa: F811
    q, k, _ = rows_first(*clustered(1000, dim)) if "tensor_layout" in options else clustered(1000, dim)
    ours, theirs = ark.sparge_preprocess_topk(q, k, **options), arks_choice(real, q, k, **options)
    assert ours.keys() == theirs.keys() and 0 < theirs["stats"]["sparsity_ratio"] < 1
    for name, expected in theirs.items():
        if name.endswith("_i8"):  # ties round differently
            assert (ours[name].int() - expected).abs().max() <= 1
        elif isinstance(expected, torch.Tensor):
            torch.testing.assert_close(ours[name], expected, msg=name)
        else:
            assert ours[name] == expected, name
    sizes = {"seq_len_q": 1000, "seq_len_kv": 1000, "q_block_tokens": ours["sparse_q_block_tokens"], "is_causal": True}
    masks = [each.sparge_block_map_to_mask(ours["block_map"], **sizes) for each in (ark, real)]
    torch.testing.assert_close(*masks, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("function", "qk_dtype"),
    [(ark.sparge_sage2_attn_meansim_topk_xpu, "int8"), (ark.sparge_sage2_attn_meansim_topk_xpu_sdpa, None)],
)
def test_attention_on_the_chosen_blocks(function, qk_dtype):
    q, k, v = clustered(400, 64)
    out, sparsity, chosen = function(q, k, v, topk=0.3, return_sparsity=True, return_metadata=True)
    assert sparsity == pytest.approx(4 / 7)  # two blocks of seven, and the short one
    expected = oracle.attention(q, k, v, block_mask=chosen["block_map"], mask_block=(64, 64)).out
    oracle.assert_within_budget(out, expected, qk_dtype)
    assert torch.equal(function(q, k, v, topk=0.3), out)
    q, k, *listed = (chosen[name] for name in ("query_i8", "key_i8", "lut", "valid_block_num"))
    in_steps = ark.sage_sparse(q, k, v, *listed, qscale=chosen["qscale"], kscale=chosen["kscale"])
    assert oracle.relative_error(in_steps, expected) < 0.03  # a scale for each block is coarser


def test_refusals():
    qkv, (lut, counts) = oracle.random_qkv(150, 230), lists()
    for message, call in [
        (r"lut has shape .* \[1, 2, 3, 4\]", lambda: ark.block_sparse_sdpa(*qkv, lut[..., :3], counts)),
        ("valid_block_num must hold counts from 0 to 4", lambda: ark.block_sparse_sdpa(*qkv, lut, counts - 1)),
        ("lut leads outside the 4 blocks", lambda: ark.block_sparse_sdpa(*qkv, lut + 1, counts)),
        ("sparse_k_block_tokens is 32", lambda: ark.block_sparse_sdpa(*qkv, lut, counts, sparse_k_block_tokens=32)),
        ("k_block_valid has shape", lambda: ark.block_sparse_sdpa(*qkv, lut, counts, k_block_valid=counts[0, 0])),
        ("topk has 3 elements", lambda: ark.sparge_preprocess_topk(*qkv[:2], topk=torch.rand(3))),
        ("must divide the tile", lambda: ark.sparge_preprocess_topk(*qkv[:2], sparse_q_block_tokens=128)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()

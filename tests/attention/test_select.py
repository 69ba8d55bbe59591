"""`select_blocks`."""

import math
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

import tritonark
from tests.attention import oracle
from tests.attention.oracle import random_qkv


def any_in_blocks(x, sides):
    padded = F.pad(x, (0, -x.shape[1] % sides[1], 0, -x.shape[0] % sides[0]))
    return padded.unflatten(1, (-1, sides[1])).unflatten(0, (-1, sides[0])).any(3).any(1)


@given(
    queries=st.integers(1, 900),
    keys=st.integers(1, 2000),
    percent=st.sampled_from([0, 10, 25, 50, 100]),
    sides=st.sampled_from([(128, 64), (64, 64), (64, 192)]),
    is_causal=st.booleans(),
    align=st.sampled_from(["top_left", "bottom_right"]),
)
@example(queries=899, keys=256, percent=25, sides=(64, 192), is_causal=False, align="top_left")
def test_each_row_keeps_its_share_of_the_best_blocks(queries, keys, percent, sides, is_causal, align):
    q, k, _ = random_qkv(queries, keys, 8, batch=2, heads=4, kv_heads=2)
    options = {"is_causal": is_causal, "causal_align": align, "mask_block": sides}
    kept = tritonark.select_blocks(q.transpose(1, 2), k.transpose(1, 2), percent / 100, tensor_layout="NHD", **options)

    ahead = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * (align == "bottom_right")
    visible = any_in_blocks((ahead <= 0) | (not is_causal), sides)
    always = any_in_blocks(ahead == 0, sides)
    always[:, 0] |= visible[:, 0]
    assert kept.shape == (2, 4, *visible.shape) and (kept >= always).all() and (kept <= visible).all()
    shares = torch.tensor([math.ceil(Fraction(percent, 100) * count) for count in visible.sum(1).tolist()])
    assert (kept.sum(3) == shares.maximum(always.sum(1))).all()

    means = [
        torch.stack([x.mean(2) for x in x.double().split(side, 2)], 2) for x, side in zip((q, k), sides, strict=True)
    ]
    scores = oracle.dots(*means)
    worst_chosen = scores.masked_fill(~kept | always, torch.inf).amin(3)
    assert (worst_chosen >= scores.masked_fill(kept | ~visible, -torch.inf).amax(3) - 1e-6).all()


def test_attention_on_the_chosen_blocks_finds_a_distant_match():
    q, k, v = random_qkv(1024, 1024)
    topics = F.normalize(torch.randn(8, 64), dim=1).repeat_interleave(128, 0) * 12
    q, k = q + topics, k + topics.flip(0)
    out = tritonark.sageattn(q, k, v, qk_dtype=None, block_mask=tritonark.select_blocks(q, k, 0.3))
    assert oracle.relative_error(out, oracle.attention(q, k, v).out) < 0.01


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 3e38])
def test_any_values_keep_the_diagonal_and_the_share(bad):
    q, k, _ = random_qkv(640, 640)
    q[:, :, 130:140], k[:, :, 300:310] = bad, -bad
    kept = tritonark.select_blocks(q, k, 0.5, mask_block=(64, 64))
    assert kept.diagonal(0, 2, 3).all() and kept[..., 0].all() and (kept.sum(3) == 5).all()


def test_autocast_changes_nothing(device):
    q, k, _ = (300 * (x + 1) for x in random_qkv(640, 640))
    with torch.autocast(device, torch.float16):
        kept = tritonark.select_blocks(q, k, 0.5)
    assert torch.equal(kept, tritonark.select_blocks(q, k, 0.5))


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 70, 1), (70, 0, 1), (70, 70, 0)])
def test_empty(queries, keys, batch):
    q, k, v = random_qkv(queries, keys, batch=batch)
    kept = tritonark.select_blocks(q, k, 0.5)
    assert torch.equal(tritonark.sageattn(q, k, v, block_mask=kept), tritonark.sageattn(q, k, v))


def test_under_compile():
    compiled = torch.compile(tritonark.select_blocks, fullgraph=True, backend="aot_eager")
    for length in (300, 700):
        q, k, _ = random_qkv(length, length, dtype=torch.float16)
        assert torch.equal(compiled(q, k, 0.5, is_causal=True), tritonark.select_blocks(q, k, 0.5, is_causal=True))


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        *((ValueError, f"keep is {keep}", {"keep": keep}) for keep in (-0.1, 1.5, 50, math.nan)),
        (TypeError, "keep is a str", {"keep": "0.5"}),
        (ValueError, "mask_block is", {"mask_block": (100, 64)}),
        (ValueError, "tensor_layout is", {"tensor_layout": "BHSD"}),
        (ValueError, "causal_align is None, but 70 queries meet 90 keys", {"is_causal": True}),
        (TypeError, "k is a NoneType", {"k": None}),
    ],
)
def test_refusals(error, message, change):
    q, k, _ = random_qkv(70, 90)
    with pytest.raises(error, match=message):
        tritonark.select_blocks(**{"q": q, "k": k, "keep": 0.5, **change})

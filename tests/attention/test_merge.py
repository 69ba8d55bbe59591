import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests.attention import oracle


@given(cuts=st.lists(st.integers(0, 90), max_size=4), layout=st.sampled_from(["HND", "NHD"]))
def test_split_keys_merge_into_the_whole(cuts, layout):
    q, k, v = oracle.random_qkv(20, 90, batch=2, heads=3)
    swap = (lambda x: x.transpose(1, 2)) if layout == "NHD" else (lambda x: x)
    parts = [
        tritonark.sageattn(swap(q), swap(keys), swap(values), layout, return_lse=True, qk_dtype=None)
        for keys, values in zip(k.tensor_split(sorted(cuts), 2), v.tensor_split(sorted(cuts), 2), strict=True)
    ]
    out, lse = tritonark.merge_attention(*zip(*parts, strict=True), layout)
    oracle.assert_tight(swap(out), lse, oracle.attention(q, k, v))


def test_smoothed_parts_share_one_scale_of_lse():
    q, k, v = oracle.random_qkv(40, 200)
    k[:, :, 100:] += 0.5
    parts = [tritonark.sageattn(q, k[:, :, i : i + 100], v[:, :, i : i + 100], return_lse=True) for i in (0, 100)]
    out, _ = tritonark.merge_attention(*zip(*parts, strict=True))
    oracle.assert_within_budget(out, oracle.attention(q, k, v).out, "int8")


def test_a_part_that_saw_nothing_adds_nothing():
    out, lse = torch.randn(5, 2, 8).bfloat16(), torch.randn(2, 5) + 1000  # as from sageattn_varlen
    out[3, 1], lse[1, 3] = 0, -torch.inf
    nothing = torch.full_like(out, torch.nan), torch.full_like(lse, -torch.inf)
    merged = tritonark.merge_attention([nothing[0], out], [nothing[1], lse])
    torch.testing.assert_close(merged, (out, lse), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("outputs", "lses", "message"),
    [
        ([], [], "outputs is empty"),
        ([(1, 2, 5, 8)] * 2, [(1, 2, 5)], "lses has 1 parts; it must have as many as outputs, 2"),
        ([(1, 2, 5, 8), (1, 2, 1, 8)], [(1, 2, 5)] * 2, r"outputs\[1\] has shape \[1, 2, 1, 8\]"),
        ([(1, 2, 5, 8)], [(1, 5, 2)], r"lses\[0\] has shape \[1, 5, 2\]; .* \[1, 2, 5\]"),
    ],
)
def test_refusals(outputs, lses, message):
    with pytest.raises(ValueError, match=message):
        tritonark.merge_attention([torch.zeros(shape) for shape in outputs], [torch.zeros(shape) for shape in lses])

"""`sageattn_varlen`."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests.attention import oracle
from tests.attention.strategies import bands, lengths


def packed(query_lengths, key_lengths):
    q, k, v = [torch.randn(sum(rows), heads, 40) for rows, heads in ((query_lengths, 4), *[(key_lengths, 2)] * 2)]
    starts = [
        torch.tensor([0, *itertools.accumulate(rows)], dtype=torch.int32) for rows in (query_lengths, key_lengths)
    ]
    return q, k, v, *starts, max(query_lengths, default=0), max(key_lengths, default=0)


def dense(x, starts, sequence):
    return x[None, starts[sequence] : starts[sequence + 1]].transpose(1, 2)


@pytest.mark.parametrize("qk_dtype", ["int8", "int4", None])
@given(pairs=st.lists(st.tuples(lengths, lengths), max_size=4), band=bands)
def test_each_sequence_equals_its_own_call(qk_dtype, pairs, band):
    arguments = q, k, v, starts_q, starts_k, _, _ = packed([pair[0] for pair in pairs], [pair[1] for pair in pairs])
    options = {"qk_dtype": qk_dtype, "config": {"bfloat16_pv": 0}, **band}
    out, lse = tritonark.sageattn_varlen(*arguments, return_lse=True, **options)
    assert out.shape == q.shape and lse.shape == (4, len(q))
    for i in range(len(pairs)):
        alone = oracle.check_sageattn(dense(q, starts_q, i), dense(k, starts_k, i), dense(v, starts_k, i), **options)
        torch.testing.assert_close((dense(out, starts_q, i), dense(lse.T, starts_q, i)), alone, rtol=1e-5, atol=1e-5)


@pytest.mark.interpreted(nvidia=True, intel=True)
def test_an_empty_sequence_among_others(either_backend):
    arguments = q, k, v, starts, _, _, _ = packed([70, 0, 3, 130], [70, 0, 3, 130])
    out = tritonark.sageattn_varlen(*arguments, True)
    for i in (0, 2, 3):
        expected = oracle.attention(*[dense(x, starts, i) for x in (q, k, v)], is_causal=True)
        oracle.assert_within_budget(dense(out, starts, i), expected.out, "int8")


@pytest.mark.parametrize("qk_dtype", ["int8", "int4"])
def test_sequences_never_affect_each_other(qk_dtype):
    arguments = packed([50, 90, 5, 40], [50, 90, 5, 40])
    before = tritonark.sageattn_varlen(*arguments, qk_dtype=qk_dtype)
    for x in arguments[:3]:
        x[:50], x[145:] = 1e4, torch.nan
    assert torch.equal(tritonark.sageattn_varlen(*arguments, qk_dtype=qk_dtype)[50:145], before[50:145])


def test_rows_outside_every_sequence_are_zero(either_backend):
    q, k, v, *_ = packed([60], [60])
    starts = torch.tensor([5, 50])
    out, lse = tritonark.sageattn_varlen(q, k, v, starts, starts, torch.tensor(45), 10**9, return_lse=True)
    expected = oracle.attention(*[dense(x, starts, 0) for x in (q, k, v)])
    oracle.assert_within_budget(dense(out, starts, 0), expected.out, "int8")
    for rows in (slice(5), slice(50, None)):
        assert (out[rows] == 0).all() and (lse[:, rows] == -torch.inf).all()


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": torch.tensor([0, 40, 30])}, r"cu_seqlens_q\[2\] is 30"),
        ({"cu_seqlens_k": torch.tensor([0, 20, 51])}, r"cu_seqlens_k\[2\] is 51.*50 rows"),
        ({"cu_seqlens_k": torch.tensor([-1, 20, 50])}, r"cu_seqlens_k\[0\] is -1"),
        ({"cu_seqlens_k": torch.tensor([0, 50])}, "cu_seqlens_k has 2 entries"),
        ({"cu_seqlens_q": torch.tensor([0.0, 20, 50])}, "cu_seqlens_q has dtype"),
        ({"cu_seqlens_q": [0, 20, 50]}, "cu_seqlens_q is a list"),
        ({"max_seqlen_q": 29}, "max_seqlen_q is 29.*30"),
        ({"max_seqlen_k": 29}, "max_seqlen_k is 29.*30"),
        ({"max_seqlen_k": None}, "max_seqlen_k is None"),
        ({"cu_seqlens_k": torch.tensor([0, 25, 50]), "is_causal": True}, "causal_align.*sequence 0"),
        ({"q": torch.zeros(1, 50, 4, 40)}, "q has shape"),
    ],
)
def test_refusals(change, message):
    names = ["q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"]
    with pytest.raises((ValueError, TypeError), match=message):
        tritonark.sageattn_varlen(**dict(zip(names, packed([20, 30], [20, 30]), strict=True)) | change)

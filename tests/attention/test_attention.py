"""`sageattn` on inputs that are easy to get wrong."""

import pytest
import torch
import torch.nn.functional as F

import tritonark
from tests.attention import oracle
from tests.attention.oracle import assert_within_budget, check_sageattn, random_qkv
from tests.devices import interpreted

modes = pytest.mark.parametrize("qk_dtype", ["int8", "int4", None])
paths = pytest.mark.parametrize("queries", [3, 70], ids=["decode", "prefill"])


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@modes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_layouts_agree_with_torch_and_each_other(dtype, qk_dtype):
    q, k, v = random_qkv(200, 200, batch=2, heads=6, kv_heads=2, dtype=dtype)
    out, lse = check_sageattn(q, k, v, qk_dtype=qk_dtype, is_causal=True)
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True, enable_gqa=True)
    assert_within_budget(out, exact, qk_dtype)

    rows_first = [x.transpose(1, 2).contiguous() for x in (q, k, v)]
    other, other_lse = tritonark.sageattn(*rows_first, "NHD", True, None, True, qk_dtype=qk_dtype)
    assert out.is_contiguous() and other.is_contiguous()
    assert_same_bits((other.transpose(1, 2), other_lse), (out, lse))


@modes
def test_float32_products_on_request(qk_dtype):
    with oracle.prefill_launches() as launches:
        tritonark.sageattn(*(qkv := random_qkv(70, 70)), qk_dtype=qk_dtype, config={"bfloat16_pv": 0})
    assert oracle.as_multiplied(qkv[2], launches)[1] == oracle.FLOAT32
    check_sageattn(*qkv, qk_dtype=qk_dtype, config={"bfloat16_pv": 0})


@modes
@pytest.mark.parametrize("queries", [1, 130])
def test_views_past_two_to_the_31(qk_dtype, queries, tmp_path, device):
    rows, stride = 130, 1 << 24
    with open(path := tmp_path / "sparse", "wb") as file:
        file.truncate(2 * rows * stride)  # only the pages that are touched exist
    if device == "cpu":
        buffer = torch.from_file(str(path), shared=True, size=rows * stride, dtype=torch.float16)
    else:
        buffer = torch.empty(rows * stride, dtype=torch.float16)
    fused = buffer.as_strided((3, 1, 2, rows, 64), (128, 0, 64, stride, 1))
    q, k, v = fused.copy_(torch.randn(fused.shape))
    views = q[:, :, -queries:], k, v
    expected = tritonark.sageattn(*[x.contiguous() for x in views], qk_dtype=qk_dtype)
    assert_same_bits(tritonark.sageattn(*views, qk_dtype=qk_dtype), expected)


@modes
@pytest.mark.parametrize("keys", [1, 5, 127, 129, 5000])
@pytest.mark.parametrize("queries", [1, 16])
def test_few_queries_are_not_quantized(queries, keys, qk_dtype):
    q, k, v = random_qkv(queries, keys, heads=4, kv_heads=2)
    out, lse = tritonark.sageattn(q, k, v, qk_dtype=qk_dtype, return_lse=True)
    oracle.assert_tight(out, lse, oracle.attention(q, k, v))


@modes
@paths
def test_one_key_returns_its_value(queries, qk_dtype):
    q, k, v = random_qkv(queries, 1)
    assert_same_bits(tritonark.sageattn(q, k, v, qk_dtype=qk_dtype), v.expand_as(q))


@modes
@pytest.mark.parametrize(("queries", "keys"), [(3, 70), (70, 3)])
@pytest.mark.interpreted(nvidia=True, intel=True)
def test_causal_alignments(queries, keys, qk_dtype):
    q, k, v = random_qkv(queries, keys)
    for align, diagonal in (("top_left", 0), ("bottom_right", keys - queries)):
        out, lse = check_sageattn(q, k, v, qk_dtype=qk_dtype, is_causal=True, causal_align=align)
        mask = torch.ones(queries, keys, dtype=torch.bool).tril(diagonal)
        assert_within_budget(out, F.scaled_dot_product_attention(q, k, v, mask), qk_dtype)
        blind = ~mask.any(1)
        assert (out[:, :, blind] == 0).all() and (lse[:, :, blind] == -torch.inf).all()
    with pytest.raises(ValueError, match="causal_align"):
        tritonark.sageattn(q, k, v, is_causal=True, qk_dtype=qk_dtype)


@modes
def test_window_counts_keys_either_side(qk_dtype):
    q, k, v = random_qkv(300, 300)
    out, _ = check_sageattn(q, k, v, qk_dtype=qk_dtype, window_size=(70, 3))
    mask = torch.ones(300, 300, dtype=torch.bool).tril(3).triu(-70)
    assert_within_budget(out, F.scaled_dot_product_attention(q, k, v, mask), qk_dtype)


@modes
@paths
def test_keys_outside_the_window_are_never_read(queries, qk_dtype):
    q, k, v = random_qkv(queries, 500)
    options = {"qk_dtype": qk_dtype, "window_size": (100, 0), "causal_align": "bottom_right"}
    expected = tritonark.sageattn(q, k, v, **options)
    k[:, :, : 400 - queries] = v[:, :, : 400 - queries] = torch.nan
    assert_same_bits(tritonark.sageattn(q, k, v, **options), expected)


@modes
@paths
@pytest.mark.parametrize("huge", [1e4, interpreted(3e38, nvidia=True)])
@pytest.mark.parametrize("additive", [False, True])
def test_hidden_keys_change_nothing(additive, huge, queries, qk_dtype):
    q, k, v = random_qkv(queries, 150, batch=2)
    hidden = torch.zeros(2, 1, 1, 150, dtype=torch.bool)
    hidden[0, ..., 20:], hidden[1, ..., :37] = True, True
    mask = torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf) if additive else ~hidden
    expected = check_sageattn(q, k, v, qk_dtype=qk_dtype, attn_mask=mask)
    k, v = k.masked_fill(hidden.mT, huge), v.masked_fill(hidden.mT, -huge)
    assert_same_bits(tritonark.sageattn(q, k, v, qk_dtype=qk_dtype, attn_mask=mask, return_lse=True), expected)


@modes
@paths
@pytest.mark.parametrize("additive", [False, True])
def test_a_row_that_sees_nothing_is_zero(additive, queries, qk_dtype):
    q, k, v = random_qkv(queries, 90)
    mask = torch.zeros(queries, 90) if additive else torch.ones(queries, 90, dtype=torch.bool)
    out, lse = tritonark.sageattn(q, k, v, qk_dtype=qk_dtype, attn_mask=mask, return_lse=True)
    mask[1] = -torch.inf if additive else False
    out[:, :, 1], lse[:, :, 1] = 0, -torch.inf
    assert_same_bits(tritonark.sageattn(q, k, v, qk_dtype=qk_dtype, attn_mask=mask, return_lse=True), (out, lse))


@modes
@paths
def test_bias_is_in_natural_log_units(queries, qk_dtype):
    q, k, v = random_qkv(queries, 90)
    bias = 3 * torch.randn(2, queries, 90)
    out, _ = check_sageattn(q, k, v, qk_dtype=qk_dtype, attn_mask=bias)
    assert_within_budget(out, F.scaled_dot_product_attention(q, k, v, bias), qk_dtype)


@modes
@paths
def test_a_row_of_lowest_finite_bias_averages_the_values(queries, qk_dtype):
    q, k, v = random_qkv(queries, 90)
    bias = torch.zeros(queries, 90)
    bias[1] = torch.finfo(torch.float32).min
    out = tritonark.sageattn(q, k, v, qk_dtype=qk_dtype, attn_mask=bias)
    torch.testing.assert_close(out[:, :, 1], v.mean(2), rtol=0, atol=oracle.BFLOAT16_ERROR)


@modes
@pytest.mark.parametrize("dim", [40, 72, 80, 96, 160, 256])
def test_head_dims_are_scaled_unpadded(dim, qk_dtype):
    q, k, v = random_qkv(130, 130, dim)
    out, _ = check_sageattn(q, k, v, qk_dtype=qk_dtype)
    assert_within_budget(out, F.scaled_dot_product_attention(q, k, v), qk_dtype)


@pytest.mark.parametrize(("qk_dtype", "lse_budget"), [("int8", 0.02), ("int4", 0.3)])
def test_smoothing_removes_an_offset_and_leaves_the_lse(qk_dtype, lse_budget):
    q, k, v = random_qkv(200, 200)
    k += 10 * torch.randn(64)
    expected = oracle.attention(q, k, v)
    out, lse = tritonark.sageattn(q, k, v, qk_dtype=qk_dtype, return_lse=True)
    assert_within_budget(out, expected.out, qk_dtype)
    torch.testing.assert_close(lse.double(), expected.lse, rtol=0, atol=lse_budget)
    rough = tritonark.sageattn(q, k, v, qk_dtype=qk_dtype, smooth_k=False)
    assert oracle.relative_error(rough, expected.out) > 3 * oracle.relative_error(out, expected.out)


@modes
@paths
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, interpreted(torch.bfloat16, intel=True)], ids=str)
def test_a_nan_query_spoils_only_its_row(dtype, queries, qk_dtype):
    q, k, v = random_qkv(queries, 90, dtype=dtype)
    q[0, 1, 2, 7] = torch.nan
    out = tritonark.sageattn(q, k, v, qk_dtype=qk_dtype)
    expected = oracle.attention(q, k, v).out
    assert torch.equal(out.isnan(), expected.isnan()) and out[0, 1, 2].isnan().all()
    assert_within_budget(out.nan_to_num(), expected.nan_to_num(), qk_dtype)


@modes
@paths
@pytest.mark.parametrize(
    ("dtype", "q_size", "k_size", "v_size"),
    [
        (torch.float32, 0, 0, 1),
        (torch.float32, 1e-40, 1e-40, 1e-40),
        (torch.float32, 1e17, 1e17, 1e30),
        (torch.float32, 1e-30, 1e30, 1),
        (torch.float32, 1e37, 1e-37, 1),
        (torch.bfloat16, 1e17, 1e17, 1e30),
        (torch.float16, 6e4, 6e4, 65504),
        (torch.float16, 0, 1, 65504),
    ],
    ids=str,
)
def test_finite_inputs_give_finite_outputs(dtype, q_size, k_size, v_size, queries, qk_dtype):
    q, k, v = random_qkv(queries, 300)
    q, k, v = [(x * size).to(dtype) for x, size in ((q.tanh(), q_size), (k.tanh(), k_size), (v.sign(), v_size))]
    assert F.scaled_dot_product_attention(q.float(), k.float(), v.float()).isfinite().all()
    out, lse = tritonark.sageattn(q, k, v, qk_dtype=qk_dtype, return_lse=True)
    assert out.isfinite().all() and lse.isfinite().all()


@modes
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_accuracy_does_not_depend_on_magnitude(size, qk_dtype):
    q, k, v = random_qkv(100, 100)
    out = tritonark.sageattn(q * size, k / size, v, qk_dtype=qk_dtype)
    assert_within_budget(out, oracle.attention(q, k, v).out, qk_dtype)


@pytest.mark.parametrize("qk_dtype", ["int8", interpreted("int4", nvidia=True)])
def test_smoothing_and_balance_do_not_depend_on_magnitude(qk_dtype):
    """Each head has its own size. Squares leave float32's range, or their sums do, and the inputs need both steps."""
    sizes = 2.0 ** torch.tensor([0, 60, -60, 90, -90]).view(-1, 1, 1)
    q, k, v = random_qkv(130, 100, heads=1)
    k += 3 * torch.randn(64)
    q[..., 3] /= 30
    k[..., 3] *= 30
    expected = oracle.attention(q, k, v)
    out, lse = tritonark.sageattn(q * sizes, k / sizes, v.expand(1, 5, -1, -1), qk_dtype=qk_dtype, return_lse=True)
    assert_within_budget(out[:, :1], expected.out, qk_dtype)
    torch.testing.assert_close(out, out[:, :1].expand_as(out), rtol=0, atol=1e-5)
    torch.testing.assert_close(lse, lse[:, :1].expand_as(lse), rtol=0, atol=1e-5)


@pytest.mark.parametrize("qk_dtype", ["int8", "int4"])
def test_keys_at_both_ends_of_float32s_range(qk_dtype):
    q, k, v = random_qkv(70, 300)
    k = torch.full_like(k, torch.finfo(torch.float32).max)
    k[:, :, 7] *= -1
    assert tritonark.sageattn(q * 1e-38, k, v, qk_dtype=qk_dtype).isfinite().all()


@modes
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(300, 150), (150, 300)])
def test_a_window_with_a_mask_of_queries(queries, keys, align, qk_dtype):
    q, k, v = random_qkv(queries, keys, kv_heads=1)
    mask = (torch.rand(2, queries, 1) < 0.8) & (torch.arange(queries)[:, None] // 50 != 1)
    options = {"attn_mask": mask, "window_size": (20, 3), "causal_align": align}
    out, _ = check_sageattn(q, k + 10, v, qk_dtype=qk_dtype, **options)
    assert_within_budget(out, oracle.attention(q, k + 10, v, **options).out, qk_dtype)


@pytest.mark.hardware
@paths
def test_long_sums_do_not_round_in_16_bits(queries):
    q, k, v = random_qkv(queries, 70_000, 16, heads=1, dtype=torch.float16)
    assert_same_bits(tritonark.sageattn(q.zero_(), k, v.fill_(3)), torch.full_like(q, 3))


@pytest.mark.parametrize("shape", [(0, 2, 20, 20), (1, 0, 20, 20), (1, 2, 0, 20), (1, 2, 20, 0), (1, 2, 1, 0)], ids=str)
@modes
def test_empty_inputs(shape, qk_dtype, either_backend):
    batch, heads, queries, keys = shape
    q, k, v = random_qkv(queries, keys, batch=batch, heads=heads)
    results = tritonark.sageattn(q, k, v, qk_dtype=qk_dtype, return_lse=True)
    assert_same_bits(results, (torch.zeros_like(q), torch.full(q.shape[:3], -torch.inf)))


@pytest.mark.hardware
@modes
@pytest.mark.parametrize("queries", [2, 700])
def test_equal_calls_give_equal_bits_and_leave_inputs_alone(queries, qk_dtype):
    qkv = random_qkv(queries, 3000, heads=3)
    copies = [x.clone() for x in qkv]
    first = tritonark.sageattn(*qkv, qk_dtype=qk_dtype, return_lse=True)
    for _ in range(4):
        assert_same_bits(tritonark.sageattn(*qkv, qk_dtype=qk_dtype, return_lse=True), first)
    assert_same_bits(qkv, copies)


@modes
@paths
def test_expanded_keys_and_values(queries, qk_dtype):
    q, k, v = random_qkv(queries, 90, batch=2, heads=4)
    check_sageattn(q, k[:1, :1].expand_as(k), v[:1, :1].expand_as(v), qk_dtype=qk_dtype)


@paths
def test_torch_defaults_do_not_leak_in(queries, device):
    qkv = random_qkv(queries, 90)
    expected = tritonark.sageattn(*qkv, qk_dtype="int4", return_lse=True)
    torch.set_default_dtype(torch.float16)
    try:
        with torch.device("meta"), torch.autocast(device), torch.inference_mode():
            results = tritonark.sageattn(*qkv, qk_dtype="int4", return_lse=True)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(results, expected)


@pytest.mark.parametrize("mask_dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("queries", [3, 40])
def test_half_precision_masks_with_quantizing(mask_dtype, queries):
    mask = torch.randn(70, queries).to(mask_dtype).T
    oracle.check_sageattn(*oracle.random_qkv(queries, 70, dtype=mask_dtype), qk_dtype="int8", attn_mask=mask)


@pytest.mark.cpu_only
@pytest.mark.size_rules
@pytest.mark.levels("avx2", "avx512_vnni")
@pytest.mark.parametrize("qk_dtype", ["int8", "int4"])
def test_short_problems_are_left_unquantized(level, qk_dtype):
    most = 256 if level == "avx2" else 128
    for queries, keys, is_short in [(most, most, True), (most + 1, most, False), (most // 2, 2000, True)]:
        qkv = oracle.random_qkv(queries, keys, heads=1)
        out, unquantized = (tritonark.sageattn(*qkv, qk_dtype=each) for each in (qk_dtype, None))
        assert torch.equal(out, unquantized) == is_short
        oracle.assert_within_budget(out, oracle.attention(*qkv).out, None if is_short else qk_dtype)

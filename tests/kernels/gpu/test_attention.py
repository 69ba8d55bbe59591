"""What only the GPU's attention kernels do."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests import devices
from tests.attention import oracle
from tests.attention.oracle import assert_within_budget, check_sageattn, random_qkv
from tests.attention.strategies import problems
from tests.attention.test_quantizer import rotated
from tests.attention.test_scores import all_three
from tests.attention.test_varlen import dense, packed
from tests.devices import interpreted
from tests.launches import launched, new_plans

pytestmark = pytest.mark.gpu_only
REFERENCE_TILE = {"block_m": 256, "block_n": 64, "stages": 2, "step": 32}
FP8_BUDGET = 0.045
halves = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture
def fp8(device):
    if not devices.has_fp8():
        with pytest.raises(ValueError, match="no FP8 kernel"):
            tritonark.sageattn(*random_qkv(20, 20), pv_dtype="fp8")
        pytest.skip("this GPU has no FP8, and says so")


@pytest.fixture
def splitting(device):
    if devices.is_intel():
        with pytest.raises(ValueError, match=r"config\['splits'\] is 2"):
            tritonark.sageattn(*random_qkv(20, 20), config={"splits": 2})
        pytest.skip("prefill does not split keys on this GPU, and says so")


@pytest.mark.parametrize(("qk_dtype", "mask_dtype"), [("int8", None), ("int4", None), (None, torch.bool)])
@given(data=st.data())
def test_fp8_matches_float64_on_the_same_values(fp8, qk_dtype, mask_dtype, data):
    qkv, options = data.draw(problems(torch.float16, mask_dtype, dims=st.sampled_from([40, 128])))
    check_sageattn(*qkv, qk_dtype=qk_dtype, pv_dtype="fp8", **options)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.interpreted(nvidia=True)
def test_fp8_stays_within_budget_whatever_the_size_of_each_channel(fp8, is_causal):
    q, k, v = random_qkv(300, 300, dtype=torch.bfloat16)
    sizes = 2.0 ** torch.randint(-40, 40, (64,))
    out = tritonark.sageattn(q, k, (v * sizes).bfloat16(), is_causal=is_causal, pv_dtype="fp8")
    assert oracle.relative_error(out / sizes, oracle.attention(q, k, v, is_causal=is_causal).out) < FP8_BUDGET


def test_fp8_scales_ignore_hidden_keys_and_other_sequences(fp8):
    arguments = q, k, v, starts, *_ = packed([70, 90], [70, 90])
    v[70:] *= 1e20
    expected = oracle.attention(*[dense(x, starts, 0) for x in (q, k, v)]).out
    out = dense(tritonark.sageattn_varlen(*arguments, pv_dtype="fp8"), starts, 0)
    assert oracle.relative_error(out, expected) < FP8_BUDGET
    out = tritonark.sageattn(q[None, :70], k[None], v[None], "NHD", attn_mask=torch.arange(160) < 70, pv_dtype="fp8")
    assert oracle.relative_error(out.transpose(1, 2), expected) < FP8_BUDGET


@pytest.mark.hardware
def test_long_fp8_sums_do_not_drift(fp8):
    q, k, v = random_qkv(64, 65536, heads=1, dtype=torch.float16)
    out = tritonark.sageattn(q, k, v.uniform_(1, 2), pv_dtype="fp8")
    assert oracle.relative_error(out, oracle.attention(q, k, v).out) < 0.01


@halves
@pytest.mark.parametrize("qk_dtype", ["int8", "int4", None])
@pytest.mark.parametrize("lead", [6, interpreted(20, nvidia=True), 150])
def test_a_late_key_far_above_the_first_tiles(dtype, qk_dtype, lead):
    """Its weight passes float16's range at 11 and float32's at 88, where the fixed maximum must be given up."""
    q, k, v = random_qkv(70, 640, heads=1, dtype=dtype)
    k[0, 0, 300] = q[0, 0, 5] * lead / 8
    check_sageattn(q, k, v, qk_dtype=qk_dtype)


@pytest.mark.interpreted(nvidia=True)
def test_scores_so_large_that_rounding_takes_them_far_below_their_maximum():
    """All rows are alike, since one that overflowed would have them all done again."""
    q, k, v = random_qkv(1, 128, heads=1, dtype=torch.float16)
    k[0, 0, 7] = 2 * q[0, 0, 0]
    q, k, q_scale, k_scale = tritonark.quantize_qk(q.repeat(1, 1, 20, 1), k, "int8")
    for size in torch.linspace(1e6, 2e6, 12).tolist():
        assert (tritonark.sage_s8(q, k, v, q_scale * size, k_scale * size) == v[0, 0, 7]).all()


@pytest.mark.parametrize(("size", "sm_scale"), [(1.0, -0.125), (3e4, None)])
def test_fp8_with_a_negative_scale_or_huge_scores(fp8, size, sm_scale):
    q, k, v = random_qkv(70, 400, heads=1, dtype=torch.bfloat16)
    q, k, *scales = tritonark.quantize_qk(q * size, k * size, "int8")
    oracle.check_prepacked(q, k, v, *scales, sm_scale=sm_scale, pv_dtype="fp8")


@pytest.mark.parametrize("qk_dtype", ["int8", "int4"])
@pytest.mark.parametrize(
    ("options", "config"),
    [
        *itertools.product([{}, {"is_causal": True}], [None, REFERENCE_TILE]),
        ({"window_size": (300, 200)}, REFERENCE_TILE),
        pytest.param({"window_size": (300, 200)}, None, marks=pytest.mark.interpreted(nvidia=True, intel=True)),
    ],
    ids=str,
)
def test_every_kind_of_tile(qk_dtype, options, config):
    check_sageattn(*random_qkv(530, 530, heads=1, dtype=torch.float16), qk_dtype=qk_dtype, config=config, **options)


@pytest.mark.parametrize(("qk_dtype", "mask_dtype"), [("int8", None), ("int4", None), (None, torch.float16)])
@given(data=st.data(), splits=st.sampled_from([2, 3, 16]))
def test_split_keys_match_float64_on_the_same_values(splitting, qk_dtype, mask_dtype, data, splits):
    qkv, options = data.draw(problems(torch.float16, mask_dtype, dims=st.sampled_from([40, 128])))
    check_sageattn(*qkv, qk_dtype=qk_dtype, **options | {"config": {"splits": splits, "block_n": 32}})


@pytest.mark.parametrize(
    "options", [{}, interpreted({"is_causal": True}, nvidia=True), {"window_size": (300, 3)}], ids=str
)
def test_few_queries_split_a_long_cache_unasked(splitting, options):
    q, k, v = random_qkv(70, 2100, heads=1, dtype=torch.float16)
    with launched("_combine_splits") as joins:
        check_sageattn(q, k + 20 * torch.randn(64).half(), v, qk_dtype="int8", causal_align="bottom_right", **options)
    assert bool(joins) == ("window_size" not in options)


@pytest.mark.parametrize("scores", [{300: 87, 1020: 87.5}, {300: 88, 700: 88, 900: 88}], ids=["share", "sum"])
@pytest.mark.interpreted(nvidia=True)
def test_splits_whose_weights_nearly_overflow(splitting, scores):
    """Each part is finite, but in combining them one's share would underflow, or their sum overflow."""
    q, k, v = random_qkv(20, 1024, heads=1, dtype=torch.bfloat16)
    q, k = torch.ones_like(q), torch.zeros_like(k)
    for key, score in scores.items():
        k[0, 0, key] = score / 8
    check_sageattn(q, k, v / 2048, qk_dtype=None, config={"splits": 2})


@pytest.mark.parametrize("pv_dtype", [None, "fp8"])
def test_split_keys_of_packed_sequences(splitting, pv_dtype):
    arguments = packed([70, 3, 0, 20], [300, 200, 5, 40])
    options = {"is_causal": True, "causal_align": "bottom_right", "return_lse": True}
    options["pv_dtype"] = pv_dtype if devices.has_fp8() else None
    whole, split = (tritonark.sageattn_varlen(*arguments, **options, config={"splits": count}) for count in (1, 3))
    assert oracle.relative_error(split[0], whole[0]) < (FP8_BUDGET if options["pv_dtype"] else 0.005)
    torch.testing.assert_close(split[1], whole[1], rtol=0, atol=1e-5)


@pytest.mark.parametrize("dim", [interpreted(64, nvidia=True), 128])
def test_int4_takes_long_sequences_in_chunks(dim):
    q, k, v = random_qkv(2048 + 70, 40, dim, heads=1, dtype=torch.float16)
    check_sageattn(q + torch.randn(34, dim).repeat_interleave(64, 0)[:2118].half(), k, v, qk_dtype="int4")


@pytest.mark.parametrize(
    ("keys", "align"),
    [
        pytest.param(2700, "top_left", marks=pytest.mark.interpreted(nvidia=True)),
        (3000, "bottom_right"),
        (500, "top_left"),
        (500, "bottom_right"),
    ],
)
def test_int4_corrects_each_chunk_for_its_own_band(keys, align):
    q, k, v = random_qkv(2700, keys, heads=1, dtype=torch.float16)
    check_sageattn(q + torch.randn(64).half(), k, v, qk_dtype="int4", window_size=(9, 3), causal_align=align)


@pytest.mark.parametrize("config", [{"block_m": 128, "block_n": 64}, {"block_n": 128, "step": 64}], ids=str)
@pytest.mark.interpreted(nvidia=True, intel=True)
def test_tiles_larger_than_a_packed_sequence_read_nothing_unwritten(config):
    q, k, v, *rest = packed([40, 130], [300, 64])
    call = partial(tritonark.sageattn_varlen, q.half(), k.half(), v.half(), *rest, qk_dtype="int4", config=config)
    with new_plans(), mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
        expected = call()
    assert torch.equal(call(), expected)


@pytest.mark.hardware
@pytest.mark.parametrize("pv_dtype", [None, "fp8"])
def test_long_packed_sequences_among_short_ones(pv_dtype):
    lengths = [0, 2500, 3, 17, 4200, 64]
    arguments = q, k, v, starts, *_ = packed(lengths, lengths)
    options = {"is_causal": True, "qk_dtype": "int4", "pv_dtype": pv_dtype if devices.has_fp8() else None}
    out = tritonark.sageattn_varlen(*arguments, **options)
    for i in range(len(lengths)):
        alone = tritonark.sageattn(*[dense(x, starts, i) for x in (q, k, v)], **options)
        torch.testing.assert_close(dense(out, starts, i), alone, rtol=0, atol=1e-5)


def test_fp8_beside_unquantized_float32_at_the_largest_head_dim(fp8):
    check_sageattn(*random_qkv(20, 40, 256, heads=1), qk_dtype=None, pv_dtype="fp8")


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float16])
@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("window_size", [None, (21, 0)])
def test_masks_that_can_be_read_in_vectors(mask_dtype, queries, window_size):
    mask = torch.rand(2, queries, 192) < 0.7 if mask_dtype == torch.bool else torch.randn(2, queries, 192).half()
    qkv, band = (
        random_qkv(queries, 192, dtype=torch.float16),
        {"window_size": window_size, "causal_align": "bottom_right"},
    )
    check_sageattn(*qkv, qk_dtype="int8", attn_mask=mask, **band)


@pytest.mark.parametrize("qk_dtype", ["int8", "int4"])
@pytest.mark.parametrize("padding", [slice(0), slice(300), slice(500, None), slice(130, 450), slice(None)], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_blocks_and_padding_over_many_tiles(qk_dtype, padding, is_causal):
    q, k, v = random_qkv(700, 700, dtype=torch.float16)
    real, kept = torch.ones(700, dtype=torch.bool), torch.rand(2, 6, 11) < 0.6
    real[padding] = False
    for blocks in (None, kept):
        check_sageattn(q, k, v, qk_dtype=qk_dtype, is_causal=is_causal, attn_mask=real, block_mask=blocks)


@pytest.mark.parametrize("queries", [3, 140])
@pytest.mark.parametrize(("dim", "pv_dtype"), [(64, "int8"), (320, None)])
@pytest.mark.interpreted(nvidia=True, intel=True)
def test_every_option_in_half_precision(queries, dim, pv_dtype):
    q, k, v = random_qkv(queries, 200, dim, heads=1, dtype=torch.float16)
    options = {"is_causal": True, "causal_align": "bottom_right", "attn_mask": torch.arange(200) >= 20}
    check_sageattn(q, k, v, qk_dtype="int8", pv_dtype=pv_dtype, **options, **all_three(q, k))


@pytest.mark.parametrize("pv_dtype", [None, "int8"])
def test_split_keys_count_a_sink_once(splitting, pv_dtype):
    q, k, v = random_qkv(140, 900, dtype=torch.float16)
    check_sageattn(q, k, v, qk_dtype="int8", pv_dtype=pv_dtype, config={"splits": 3}, **all_three(q, k))


@pytest.mark.parametrize("dim", [64, 512])
def test_fp8_with_a_cap_sinks_and_blocks(fp8, dim):
    q, k, v = random_qkv(140, 500, dim, dtype=torch.float16)
    check_sageattn(q, k, v, qk_dtype="int8", pv_dtype="fp8", **all_three(q, k))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.interpreted(intel=True)
def test_operands_follow_the_recipe(bits):
    q, k, v = random_qkv(128, 100, 128, heads=1, batch=2)
    q, k = [x * torch.rand(128).add(0.2) + torch.randn(128) for x in (q, k)]
    with launched("_quantize") as launches:
        tritonark.sageattn(q, k, v, qk_dtype=f"int{bits}")
    *_, statistics, result = launches[0][1]
    key_mean, factors, key_factors = statistics.channels.double()[:, :, None].unbind(3)

    q, k, means = q.double(), k.double(), 0
    torch.testing.assert_close(key_mean, k.mean(2, keepdim=True), rtol=0, atol=1e-5)  # the sample is every key
    if bits == 4:
        torch.testing.assert_close(result.means.data, q.unflatten(2, (-1, 64)).mean(3).float())
        means = result.means.data.repeat_interleave(64, 2)
    of_keys, of_queries = [x.square().mean(2, keepdim=True) for x in (k - key_mean, q - means)]
    balanced = (of_keys / of_keys.mean(3, keepdim=True) / of_queries * of_queries.mean(3, keepdim=True)) ** 0.25
    torch.testing.assert_close(factors, balanced, rtol=0.1, atol=0)

    operands = [
        ((q - means) * factors, result.q, result.q_scales.data[..., 0]),
        ((k - key_mean) * key_factors, result.k, result.k_scales.data),
    ]
    for centered, stored, scales in operands:
        exact, rows = rotated(centered), centered.shape[2]
        extreme, integers = (
            exact.gather(3, exact.abs().argmax(3, keepdim=True)),
            oracle.integers(stored.data[:, :, :rows]),
        )
        levels = (exact / extreme * -8).clamp_max(7) if bits == 4 else exact / extreme.abs() * 127
        assert (integers - levels).abs().max() <= 0.5 + 1e-3
        wanted = (exact * exact).sum(3) / (exact * integers).sum(3) if bits == 4 else extreme[..., 0].abs() / 127
        torch.testing.assert_close(scales[:, :, :rows].double(), wanted, rtol=1e-4, atol=0)


@pytest.mark.parametrize("shown", [slice(3000, 3040), slice(7, None, 32)], ids=["run", "strided"])
def test_the_sample_finds_few_visible_keys_among_many(shown):
    q, k, v = random_qkv(20, 4096, 32, heads=1, dtype=torch.float16)
    k, mask = k + 30 * torch.randn(32).half(), torch.zeros(4096, dtype=torch.bool)
    mask[shown] = True
    assert_within_budget(
        tritonark.sageattn(q, k, v, attn_mask=mask), oracle.attention(q, k, v, attn_mask=mask).out, "int8"
    )


@pytest.mark.parametrize("qk_dtype", [interpreted("int4", nvidia=True), None])
@pytest.mark.parametrize(
    "change",
    [
        {3: [0, 40, 30]},
        {4: [0, 20, 51]},
        {4: [-1, 20, 50]},
        {3: [0, 2**40, 2**41]},
        {3: [0, -(2**63), 2**63 - 1]},
        {5: 29},
        {6: 0},
        {4: [0, 25, 50]},
    ],
    ids=str,
)
def test_offsets_that_the_cpu_refuses_give_nan(change, qk_dtype):
    arguments = list(packed([20, 30], [20, 30]))
    for at, value in change.items():
        arguments[at] = torch.tensor(value) if isinstance(value, list) else value
    out, lse = tritonark.sageattn_varlen(*arguments, is_causal=True, qk_dtype=qk_dtype, return_lse=True)
    assert out.isnan().all() and lse.isnan().all()


def test_packing_saturates():
    assert tritonark.unpack_int4(tritonark.pack_int4(torch.tensor([8, -9, 300, -256]))).tolist() == [7, -8, 7, -8]


@pytest.mark.parametrize(
    ("config", "message"), [({"BLOCK": 64}, "the GPU kernels take block_m"), ({"block_n": 48}, "one of 32, 64")]
)
def test_a_bad_config_is_refused_before_any_kernel(config, message):
    weight = tritonark.Int4Weight.quantize(torch.randn(8, 8))
    with launched() as launches:
        with pytest.raises(ValueError, match=message):
            tritonark.sageattn(*random_qkv(20, 20), config=config)
        with pytest.raises(ValueError, match=message):
            tritonark.w4a8_linear(torch.randn(1, 8), weight, config=config)
    assert not launches

"""The ARK adapter against float64, and against ARK itself where that runs on a CPU."""

import inspect
import math

import pytest
import torch

import tritonark
from tests.attention import oracle, test_int8_pv
from tritonark.integrations import ark

BOTTOM_RIGHT = {"is_causal": True, "causal_align": "bottom_right"}


@pytest.fixture(scope="module")
def real():
    return pytest.importorskip("auto_round_kernel")


def rows_first(*tensors):
    return [x.transpose(1, 2).clone(memory_format=torch.contiguous_format) for x in tensors]


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def assert_base_2(lse, expected, qk_dtype):
    assert lse.dtype == torch.float32
    oracle.assert_within_budget(lse, expected / math.log(2), qk_dtype)


@pytest.mark.cpu_only
def test_signatures_are_arks(real):
    for name in set(ark.__all__) - {"sage_s4"}:
        assert parameters(getattr(ark, name)) == parameters(getattr(real, name)), name
    assert parameters(ark.sage_s4) == [*parameters(real.sage), parameters(real.sdpa)[-1]]  # ARK has not released it


@pytest.mark.cpu_only
@pytest.mark.parametrize("queries, keys", [(70, 70), (1, 40), (30, 100), (100, 30)])
@pytest.mark.parametrize("variant", ["plain", "causal", "masked", "rows first"])
def test_sdpa_equals_arks_on_a_cpu(real, queries, keys, variant):
    qkv = oracle.random_qkv(queries, keys, batch=2, heads=4, kv_heads=2)
    mask = torch.randn(2, 1, queries, keys) if variant == "masked" else None
    qkv, layout = (rows_first(*qkv), "nhd") if variant == "rows first" else (qkv, "HND")
    call = *qkv, mask, 0.0, variant == "causal", 0.1, layout
    oracle.assert_within_budget(ark.sdpa(*call), real.sdpa(*call), None)
    unquantized = *call[:-1], False, 0, layout
    oracle.assert_within_budget(ark.sagev1(*unquantized), real.sagev1(*unquantized), None)


def test_sdpa_is_unquantized_and_aligns_as_ark_does_on_this_device(device):
    q, k, v = oracle.random_qkv(30, 100, heads=4, kv_heads=2)
    k, v = k.bfloat16(), v.bfloat16()
    out, lse = ark.sdpa(q, k, v, None, 0.0, True, 0.1, "HND", True)
    align = "top_left" if device == "cpu" else "bottom_right"
    expected = oracle.attention(q, k, v, sm_scale=0.1, is_causal=True, causal_align=align)
    assert out.dtype == torch.float32
    oracle.assert_within_budget(out, expected.out, None)
    assert_base_2(lse, expected.lse, None)
    assert torch.equal(ark.sagev1(q, k, v, is_causal=True, scale=0.1, quant_block_size=0), out)


@pytest.mark.parametrize("queries, keys", [(70, 100), (100, 70), (1, 100)])
def test_sagev1_and_sageattn_align_bottom_right(queries, keys):
    q, k, v = oracle.random_qkv(queries, keys, heads=4, kv_heads=2, dtype=torch.float16)
    mask = torch.randn(1, 1, queries, keys)
    expected = oracle.attention(q, k, v, sm_scale=0.1, attn_mask=mask, **BOTTOM_RIGHT)
    out, lse = ark.sagev1(q, k, v, mask, 0.0, True, 0.1, False, 128, "HND", True, True)
    oracle.assert_within_budget(out, expected.out, "int8")
    assert_base_2(lse[..., -min(queries, keys) :], expected.lse[..., -min(queries, keys) :], "int8")
    _, int8_lse = ark.sagev1_pvi8(q, k, v, mask, 0.0, True, 0.1, False, 128, "HND", True, True)
    assert_base_2(int8_lse[..., -min(queries, keys) :], expected.lse[..., -min(queries, keys) :], "int8")
    for kernel, budgets, own_lse in (("v1_pvhalf", oracle, lse), ("v1_pvi8", test_int8_pv, int8_lse)):
        same, same_lse = ark.sageattn(*rows_first(q, k, v), "NHD", True, 0.1, True, kernel, attn_mask=mask)
        budgets.assert_within_budget(same.transpose(1, 2), expected.out, "int8")
        torch.testing.assert_close(same_lse, own_lse)


def test_the_pvi8_functions_multiply_v_in_int8():
    q, k, v = oracle.random_qkv(70, 100, dtype=torch.float16)
    expected = tritonark.sageattn(q, k, v, pv_dtype="int8")
    assert not torch.equal(expected, tritonark.sageattn(q, k, v))
    assert torch.equal(ark.sagev1_pvi8(q, k, v), expected)
    assert torch.equal(ark.sageattn(q, k, v, kernel="v1_pvi8"), expected)
    assert torch.equal(ark.sagev1_pvi8(q, k, v, quant_block_size=0), ark.sdpa(q, k, v))
    packed = *(x[0].transpose(0, 1) for x in (q, k, v)), torch.tensor([0, 70]), torch.tensor([0, 100]), 70, 100
    expected = tritonark.sageattn_varlen(*packed, pv_dtype="int8")
    assert torch.equal(ark.sageattn_varlen(*packed, kernel="v1_pvi8"), expected)


@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_sage_pvi8_scales_each_block_and_channel_of_v(layout):
    q, k, _ = oracle.random_qkv(70, 100, heads=4, kv_heads=2)
    q, k, qscale, kscale = tritonark.quantize_qk(q, k, "int8")
    v, vscale = (32 * torch.randn(1, 2, 100, 64)).clamp(-127, 127).to(torch.int8), torch.rand(1, 2, 2, 64) + 0.5
    scaled = [oracle.dequantized(x, scales, 64) for x, scales in ((q, qscale), (k, kscale), (v, vscale))]
    qkv = (q, k, v) if layout == "HND" else rows_first(q, k, v)
    out = ark.sage_pvi8(*qkv, is_causal=True, qscale=qscale, kscale=kscale, vscale=vscale, tensor_layout=layout)
    assert out.dtype == torch.float16
    expected = oracle.attention(*scaled, **BOTTOM_RIGHT).out
    test_int8_pv.assert_within_budget(out if layout == "HND" else out.transpose(1, 2), expected, None)
    with pytest.raises(ValueError, match=r"vscale has shape .* \[1, 2, 2, 64\]"):
        ark.sage_pvi8(q, k, v, qscale=qscale, kscale=kscale, vscale=kscale)


def test_smooth_k_is_honoured():
    q, k, v = oracle.random_qkv(70, 100, dtype=torch.float16)
    packed = *(x[0].transpose(0, 1) for x in (q, k, v)), torch.tensor([0, 70]), torch.tensor([0, 100]), 70, 100
    for smooth_k in (False, True):
        assert torch.equal(ark.sageattn(q, k, v, smooth_k=smooth_k), tritonark.sageattn(q, k, v, smooth_k=smooth_k))
        expected = tritonark.sageattn_varlen(*packed, smooth_k=smooth_k)
        assert torch.equal(ark.sageattn_varlen(*packed, smooth_k=smooth_k), expected)


@pytest.mark.parametrize("function, qk_dtype", [(ark.sage, "int8"), (ark.sage_s4, "int4")])
@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_prequantized_calls_match_attention_on_the_dequantized_values(function, qk_dtype, layout):
    q, k, v = oracle.random_qkv(70, 100, batch=2, heads=4, kv_heads=2, dtype=torch.float16)
    q, k, qscale, kscale = tritonark.quantize_qk(q, k, qk_dtype, block_size=32)
    mask = torch.randn(2, 1, 70, 100)
    options = {"block_size": 32, "sm_scale": 0.1, "attn_mask": mask, **BOTTOM_RIGHT}
    expected, lse = oracle.check_prepacked(q, k, v, qscale, kscale, **options)
    qkv = (q, k, v) if layout == "HND" else rows_first(q, k, v)
    call = *qkv, mask, 0.0, True, 0.1, True, 32, qscale, kscale.flatten(), layout
    out = function(*call)
    assert torch.equal(out if layout == "HND" else out.transpose(1, 2), expected)
    if function is ark.sage_s4:
        assert_base_2(function(*call, True)[1], lse, None)


def test_varlen_aligns_bottom_right_and_pads_the_lse():
    q, k, v = oracle.random_qkv(90, 160, heads=4, kv_heads=2, dtype=torch.float16)
    queries, keys = [0, 30, 30, 90], [0, 80, 90, 160]
    offsets = [torch.tensor(each, dtype=torch.int32) for each in (queries, keys)]
    packed = [x[0] for x in rows_first(q, k, v)]
    out, lse = ark.sageattn_varlen(*packed, *offsets, 64, 80, True, 0.1, "v1_pvhalf", 64, True)
    assert lse.shape == (3, 4, 64)
    assert (lse[1] == -torch.inf).all()
    for i in (0, 2):
        rows, columns = slice(*queries[i : i + 2]), slice(*keys[i : i + 2])
        expected = oracle.attention(q[:, :, rows], k[:, :, columns], v[:, :, columns], sm_scale=0.1, **BOTTOM_RIGHT)
        oracle.assert_within_budget(out[rows].transpose(0, 1), expected.out[0], "int8")
        assert_base_2(lse[i, :, : rows.stop - rows.start], expected.lse[0], "int8")
        assert (lse[i, :, rows.stop - rows.start :] == -torch.inf).all()


def test_only_varlen_takes_none_for_dropout():
    """ARK's discards the keyword. Its other functions refuse whatever is not 0."""
    q, k, v = oracle.random_qkv(70, 100)
    packed = *(x[0] for x in rows_first(q, k, v)), torch.tensor([0, 70]), torch.tensor([0, 100]), 70, 100
    assert torch.equal(ark.sageattn_varlen(*packed, dropout_p=None, attn_mask=None), ark.sageattn_varlen(*packed))
    for function in (ark.sdpa, ark.sagev1, ark.sageattn):
        with pytest.raises(ValueError, match="dropout_p is None"):
            function(q, k, v, dropout_p=None)


@pytest.mark.cpu_only
def test_arks_sdpa_refuses_none_for_dropout_too(real):
    with pytest.raises(NotImplementedError, match="dropout_p must be 0"):
        real.sdpa(*oracle.random_qkv(70, 100), dropout_p=None)


def test_refusals_use_arks_names():
    q, k, v = oracle.random_qkv(70, 100)
    q8, k8, qscale, kscale = tritonark.quantize_qk(q, k, "int8")
    packed = *(x[0] for x in rows_first(q, k, v)), torch.tensor([0, 70]), torch.tensor([0, 100]), 70, 100
    for error, message, call in [
        (ValueError, r"dropout_p is 0\.5", lambda: ark.sdpa(q, k, v, None, 0.5)),
        (ValueError, r"dropout_p is 0\.5", lambda: ark.sageattn(q, k, v, dropout_p=0.5)),
        (ValueError, r"dropout_p is 0\.5", lambda: ark.sageattn_varlen(*packed, dropout_p=0.5)),
        (TypeError, "attn_mask is given", lambda: ark.sageattn_varlen(*packed, attn_mask=q)),
        (TypeError, "softcap", lambda: ark.sageattn(q, k, v, softcap=1.0)),
        (ValueError, "kernel is 'v2'", lambda: ark.sageattn(q, k, v, kernel="v2")),
        (TypeError, "key is a NoneType", lambda: ark.sdpa(q, None, v)),
        (TypeError, "kscale is a NoneType", lambda: ark.sage(q8, k8, v, qscale=qscale)),
        (TypeError, r"query has dtype torch\.int8", lambda: ark.sage_s4(q8, k8, v, qscale=qscale, kscale=kscale)),
        (ValueError, "quant_block_size is 0", lambda: ark.sage(q8, k8, v, quant_block_size=0)),
        (ValueError, r"qscale has .* \[1, 2, 3, 1\]", lambda: ark.sage(q8, k8, v, quant_block_size=32, qscale=qscale)),
    ]:
        with pytest.raises(error, match=message):
            call()

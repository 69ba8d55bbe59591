"""SageAttention's six functions, called as its users call them."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import tritonark
from tests.attention import oracle
from tritonark.integrations import sageattention

CUDA = "tensor_layout='HND', is_causal=False, qk_quant_gran='per_thread', sm_scale=None, pv_accum_dtype="
# What follows q, k and v in SageAttention 2.2.0.
SIGNATURES = {
    "sageattn": "tensor_layout='HND', is_causal=False, sm_scale=None, return_lse=False",
    "sageattn_qk_int8_pv_fp16_triton": "tensor_layout='HND', quantization_backend='triton', is_causal=False, "
    "attn_mask=None, sm_scale=None, smooth_k=True, return_lse=False",
    "sageattn_qk_int8_pv_fp16_cuda": CUDA + "'fp32', smooth_k=True, smooth_v=False, return_lse=False",
    "sageattn_qk_int8_pv_fp8_cuda": CUDA + "'fp32+fp16', smooth_k=True, smooth_v=False, return_lse=False",
    "sageattn_qk_int8_pv_fp8_cuda_sm90": CUDA + "'fp32+fp32', smooth_k=True, return_lse=False",
    "sageattn_varlen": "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal=False, sm_scale=None, "
    "smooth_k=True",
}
DENSE = [getattr(sageattention, name) for name in SIGNATURES if name != "sageattn_varlen"]
sageattn = sageattention.sageattn


@pytest.fixture(autouse=True)
def default_qk_dtype(monkeypatch):
    monkeypatch.delenv("TRITONARK_QK_DTYPE", raising=False)


def offset_qkv(queries=70, keys=100, **options):
    """K lies far from zero, so INT8 misses its budget unless K is smoothed."""
    q, k, v = oracle.random_qkv(queries, keys, dtype=torch.float16, **options)
    return q, k + 30 * torch.randn(64).half(), v


def positional_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.replace(annotation=each.empty) for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]


def test_signatures_are_upstreams():
    assert sorted(sageattention.__all__) == sorted(SIGNATURES)
    for name, rest in SIGNATURES.items():
        function = getattr(sageattention, name)
        assert (function.__name__, ", ".join(map(str, positional_parameters(function)))) == (name, f"q, k, v, {rest}")


@pytest.mark.parametrize("function", DENSE)
@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_positional_calls_smooth_k_and_align_top_left(function, layout):
    q, k, v = offset_qkv(heads=4, kv_heads=2)
    arrange = (lambda x: x) if layout == "HND" else (lambda x: x.transpose(1, 2))
    given = {"tensor_layout": layout, "is_causal": True, "sm_scale": 0.1, "return_lse": True, "smooth_k": False}
    rest = [given.get(each.name, each.default) for each in positional_parameters(function)[3:]]
    out, lse = function(*map(arrange, (q, k, v)), *rest)
    expected = oracle.attention(q, k, v, sm_scale=0.1, is_causal=True, causal_align="top_left")
    oracle.assert_within_budget(arrange(out), expected.out, "int8")
    oracle.assert_within_budget(lse, expected.lse, "int8")


@pytest.mark.parametrize("function", DENSE)
def test_none_is_no_dropout(function):
    qkv = offset_qkv()
    assert torch.equal(function(*qkv, dropout_p=None), function(*qkv))


@pytest.mark.parametrize("function", DENSE)
def test_keywords_that_upstream_drops_are_honoured_or_refused(function):
    q, k, v = offset_qkv()
    bias = torch.randn(70, 100).half()
    out = function(q=q, k=k, v=v, attn_mask=bias, scale=0.1, dropout_p=0.0, enable_gqa=False, softcap=None)
    oracle.assert_within_budget(out, oracle.attention(q, k, v, sm_scale=0.1, attn_mask=bias).out, "int8")
    with pytest.raises(ValueError, match=r"dropout_p is 0\.1"):
        function(q, k, v, "HND", dropout_p=0.1)
    with pytest.raises(ValueError, match=r"scale is 0\.1 and sm_scale is 0\.2"):
        function(q, k, v, scale=0.1, sm_scale=0.2)
    with pytest.raises(TypeError, match="softcap is given"):
        function(q, k, v, softcap=30.0)
    with pytest.raises(ValueError, match="tensor_layout is 'BHSD'"):
        function(q, k, v, "BHSD")


def test_varlen_smooths_k_and_aligns_each_sequence_top_left():
    q, k, v = offset_qkv(90, 130)
    queries, keys = [0, 30, 90], [0, 80, 130]
    packed = [x[0].transpose(0, 1) for x in (q, k, v)]
    out = sageattention.sageattn_varlen(*packed, torch.tensor(queries), torch.tensor(keys), 60, 80, True, 0.1, False)
    for i in range(2):
        rows, columns = slice(*queries[i : i + 2]), slice(*keys[i : i + 2])
        expected = oracle.attention(q[:, :, rows], k[:, :, columns], v[:, :, columns], sm_scale=0.1, is_causal=True)
        oracle.assert_within_budget(out[rows].transpose(0, 1), expected.out[0], "int8")
    with pytest.raises(TypeError, match="attn_mask is given"):
        sageattention.sageattn_varlen(*packed, torch.tensor(queries), torch.tensor(keys), 60, 80, attn_mask=q)


def test_comfyui_finds_the_mask_parameter_and_its_call_works():
    assert "attn_mask" in inspect.signature(sageattn).parameters
    q, k, v = offset_qkv(batch=2)
    mask = (torch.arange(100) < torch.tensor([[100], [60]]))[:, None, None]
    rows_first = [x.transpose(1, 2).contiguous() for x in (q, k, v)]
    out = sageattn(*rows_first, attn_mask=mask, is_causal=False, tensor_layout="NHD", sm_scale=None, smooth_k=False)
    expected = oracle.attention(q, k, v, attn_mask=mask).out
    oracle.assert_within_budget(out.view(2, 70, 128), expected.transpose(1, 2).flatten(2), "int8")


def test_assigned_over_pytorchs(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", sageattn)
    sdpa = F.scaled_dot_product_attention
    q, k, v = offset_qkv(heads=4, kv_heads=2)
    mask = torch.rand(70, 100) > 0.3
    for out, meaning in [
        (sdpa(q, k, v), {}),
        (sdpa(q, k, v, mask), {"attn_mask": mask}),
        (sdpa(q, k, v, mask, 0.0, False, 0.1, True), {"attn_mask": mask, "sm_scale": 0.1}),
        (sdpa(q, k, v, None, 0.0, True), {"is_causal": True}),
        (sdpa(q, k, v, None, 0.0, is_causal=True, scale=0.1, enable_gqa=True), {"is_causal": True, "sm_scale": 0.1}),
        (sdpa(query=q, key=k, value=v, attn_mask=mask, dropout_p=0.0), {"attn_mask": mask}),
    ]:
        oracle.assert_within_budget(out, oracle.attention(q, k, v, **meaning).out, "int8")
        assert torch.equal(out, tritonark.sageattn(q, k, v, causal_align="top_left", **meaning))


def test_assigned_over_pytorchs_it_still_serves_the_rest_of_a_program(monkeypatch):
    wide = oracle.random_qkv(40, 40, 512)
    oracle.assert_within_budget(sageattn(*wide), oracle.attention(*wide).out, None)
    q, k, v = oracle.random_qkv(40, 40)
    dropped = []
    for sdpa in (sageattn, F.scaled_dot_product_attention):
        torch.manual_seed(0)
        dropped.append(sdpa(q, k, v, None, 0.5))
    assert torch.equal(*dropped)

    layer, x = torch.nn.MultiheadAttention(128, 2), torch.randn(40, 1, 128)

    def gradient():
        return torch.autograd.grad(layer(x, x, x, need_weights=False)[0].sum(), layer.in_proj_weight)[0]

    expected = gradient()
    monkeypatch.setattr(F, "scaled_dot_product_attention", sageattn)
    torch.testing.assert_close(gradient(), expected)


def test_the_variable_selects_int4_and_a_keyword_overrides_it(monkeypatch):
    q, k, v = offset_qkv()
    int8, int4 = (tritonark.sageattn(q, k, v, qk_dtype=name) for name in ("int8", "int4"))
    monkeypatch.setenv("TRITONARK_QK_DTYPE", "int4")
    for out in (sageattn(q, k, v, None), *(function(q, k, v, "HND") for function in DENSE)):
        assert torch.equal(out, int4)
    for fourth in ("HND", None):
        assert torch.equal(sageattn(q, k, v, fourth, qk_dtype="int8"), int8)
    packed = *(x[0].transpose(0, 1) for x in (q, k, v)), torch.tensor([0, 70]), torch.tensor([0, 100]), 70, 100
    assert torch.equal(sageattention.sageattn_varlen(*packed), tritonark.sageattn_varlen(*packed, qk_dtype="int4"))
    monkeypatch.setenv("TRITONARK_QK_DTYPE", "4")
    with pytest.raises(ValueError, match="TRITONARK_QK_DTYPE is '4'; it must be 'int8' or 'int4'"):
        sageattn(q, k, v)


@pytest.mark.hardware
def test_both_call_styles_compile_whole():
    def model(q, k, v, mask):
        return sageattn(q, k, v, mask, 0.0), sageattn(q=q, k=k, v=v, tensor_layout="HND", is_causal=True)

    inputs = *offset_qkv(), torch.rand(70, 100) > 0.3
    assert all(map(torch.equal, torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs), model(*inputs)))

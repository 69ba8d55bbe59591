"""Bad arguments are refused by name, before any kernel starts."""

from unittest import mock

import pytest
import torch

import tritonark
from tritonark.backends import _isa

pytestmark = pytest.mark.cpu_only


def floats(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


@pytest.fixture(autouse=True)
def no_kernel_starts():
    with mock.patch("tritonark.kernels.cpu._launch._Runner.start", side_effect=AssertionError("a kernel started")):
        yield


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [[1.0]]}, TypeError, "q is a list; it must be a torch.Tensor"),
        ({"q": floats(1, 4, 20, 8, dtype=torch.float64)}, TypeError, "q has dtype torch.float64; it must be"),
        ({"q": floats(1, 4, 20, 8).to_sparse()}, TypeError, "q is a sparse or nested tensor"),
        ({"k": floats(1, 2, 30, 8, dtype=torch.float16)}, TypeError, "k has dtype torch.float16; .* torch.float32"),
        ({"v": torch.empty(1, 2, 30, 8, device="meta")}, ValueError, "v is on meta; it must be on cpu"),
        ({"q": floats(4, 20, 8)}, ValueError, r"q has shape \[4, 20, 8\]; it must be \[batch, heads, length"),
        ({"q": floats(2, 4, 20, 8)}, ValueError, "k has batch size 1; it must have q's, 2"),
        ({"q": floats(1, 3, 20, 8)}, ValueError, "q has 3 heads; it must have a multiple of k's 2"),
        ({"q": floats(1, 4, 20, 16)}, ValueError, "k has head dim 8; it must have q's, 16"),
        ({"v": floats(1, 2, 31, 8)}, ValueError, r"v has .* \[1, 2, 31\]; it must have k's, \[1, 2, 30\]"),
        ({"v": floats(1, 2, 30, 577)}, ValueError, "v has head dim 577; it must be from 1 to 576"),
        ({"softcap": 0.0}, ValueError, "softcap is 0.0; it must be positive"),
        ({"softcap": -1}, ValueError, "softcap is -1; it must be positive"),
        ({"softcap": float("nan")}, ValueError, "softcap is nan; it must be positive"),
        ({"softcap": float("inf")}, ValueError, "softcap is inf; it must be positive and finite"),
        ({"softcap": True}, TypeError, "softcap is a bool; it must be a float or None"),
        ({"sinks": floats(2)}, ValueError, r"sinks has shape \[2\]; it must be \[heads\] = \[4\]"),
        ({"sinks": [0.0] * 4}, TypeError, "sinks is a list"),
        ({"block_mask": floats(1, 1)}, TypeError, "block_mask has dtype torch.float32; it must be torch.bool"),
        ({"block_mask": floats(20, 30) == 0}, ValueError, r"block_mask has shape \[20, 30\]; .* \[1, 4, 1, 1\]"),
        ({"mask_block": (128, 96)}, ValueError, r"mask_block is \(128, 96\); .* multiples of 64"),
        ({"mask_block": (0, 64)}, ValueError, "mask_block is 0; it must be at least 64"),
        ({"mask_block": 64}, TypeError, r"mask_block is 64; it must be a pair \(queries, keys\)"),
        ({"pv_dtype": "int4"}, ValueError, "pv_dtype is 'int4'; it must be None, 'int8' or 'fp8'"),
        ({"tensor_layout": "hnd"}, ValueError, "tensor_layout is 'hnd'; it must be 'HND' or 'NHD'"),
        ({"qk_dtype": "fp8"}, ValueError, "qk_dtype is 'fp8'; it must be 'int8', 'int4' or None"),
        ({"qk_dtype": torch.int8}, TypeError, "qk_dtype is a dtype; it must be 'int8'"),
        ({"pv_dtype": "fp8"}, ValueError, "pv_dtype is 'fp8', but .* use None"),
        ({"is_causal": True}, ValueError, "causal_align is None, but 20 queries meet 30 keys"),
        ({"window_size": (4, 4)}, ValueError, "causal_align is None, but 20 queries meet 30 keys"),
        ({"causal_align": "bottom"}, ValueError, "causal_align is 'bottom'; it must be 'top_left'"),
        ({"is_causal": "False"}, TypeError, "is_causal is 'False'; it must be True or False"),
        ({"return_lse": None}, TypeError, "return_lse is None; it must be True or False"),
        ({"smooth_k": 2}, TypeError, "smooth_k is 2; it must be True or False"),
        ({"sm_scale": float("nan")}, ValueError, "sm_scale is nan; it must be finite"),
        ({"sm_scale": "0.1"}, TypeError, "sm_scale is a str; it must be a float or None"),
        ({"window_size": 4}, TypeError, r"window_size is 4; it must be a pair \(left, right\)"),
        ({"window_size": (-2, 0)}, ValueError, "window_size is -2; it must be at least -1"),
        ({"window_size": (1.5, 0)}, TypeError, "window_size is 1.5; it must be an int"),
        ({"attn_mask": floats(20, 31)}, ValueError, r"attn_mask has shape \[20, 31\]; .* \[1, 4, 20, 30\]"),
        ({"attn_mask": floats(20, 30, dtype=torch.int64)}, TypeError, "attn_mask has dtype torch.int64"),
        ({"config": 64}, TypeError, "config is a int; it must be a mapping"),
        ({"config": {"block_m": "64"}}, TypeError, "config maps 'block_m' to '64'"),
        ({"config": {"BLOCK": 64}}, ValueError, "config has the key 'BLOCK'; .* block_m, block_n"),
        ({"config": {"block_n": 48}}, ValueError, r"config\['block_n'\] is 48; .* in steps of 32"),
        ({"dropout_p": 0.1}, TypeError, "dropout_p"),
    ],
)
def test_sageattn(change, error, message):
    with pytest.raises(error, match=message):
        tritonark.sageattn(**{"q": floats(1, 4, 20, 8), "k": floats(1, 2, 30, 8), "v": floats(1, 2, 30, 8), **change})


@pytest.mark.parametrize(("op", "dtype"), [(tritonark.sage_s8, torch.int8), (tritonark.sage_s4, torch.uint8)])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": floats(1, 2, 100, 8)}, TypeError, "q has dtype torch.float32; it must be torch.u?int8"),
        ({"q_scale": floats(1, 2, 1, 1)}, ValueError, r"q_scale .* block_size=64 it must be \[1, 2, 2, 1\]"),
        ({"k_scale": floats(1, 2, 2, 1, dtype=torch.float16)}, TypeError, "k_scale has dtype torch.float16"),
        ({"k_scale": 0.5}, TypeError, "k_scale is a float"),
        ({"block_size": 32}, ValueError, r"block_size=32 it must be \[1, 2, 4, 1\]"),
        ({"block_size": 0}, ValueError, "block_size is 0; it must be at least 1"),
    ],
)
def test_prepacked(op, dtype, change, error, message):
    x, scale = floats(1, 2, 100, 8, dtype=dtype), floats(1, 2, 2, 1)
    with pytest.raises(error, match=message):
        op(**{"q": x, "k": x, "v": floats(1, 2, 100, 8), "q_scale": scale, "k_scale": scale, **change})


@pytest.mark.parametrize(
    ("op", "arguments", "error", "message"),
    [
        ("quantize_qk", (floats(1, 1, 4, 8),) * 2 + (None,), ValueError, "it must be 'int8' or 'int4'"),
        ("quantize_qk", (floats(1, 1, 4, 7),) * 2 + ("int4",), ValueError, "q has head dim 7; .* even"),
        ("pack_int4", (torch.tensor([8, 0]),), ValueError, "values from 0 to 8; they must lie from -8 to 7"),
        ("pack_int4", (torch.tensor([-256, 0]),), ValueError, "values from -256 to 0"),
        ("pack_int4", (torch.tensor([1, 2, 3]),), ValueError, "last axis must have an even length"),
        ("pack_int4", (floats(2),), TypeError, "x has dtype torch.float32"),
        ("unpack_int4", (floats(2, dtype=torch.int8),), TypeError, "packed has dtype torch.int8; .* torch.uint8"),
        ("backend_for", ("gpu",), ValueError, "device is 'gpu'; it must be a name such as 'cpu'"),
        ("backend_for", (None,), TypeError, "device is a NoneType"),
    ],
)
def test_other_ops(op, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(tritonark, op)(*arguments)


def test_an_unknown_cap_lists_the_levels(monkeypatch):
    monkeypatch.setenv("TRITONARK_CPU_ISA", "avx3")
    with pytest.raises(ValueError, match=r"TRITONARK_CPU_ISA is 'avx3'; .* portable, avx2"):
        tritonark.sageattn(*[floats(1, 1, 4, 8)] * 3)


@pytest.mark.parametrize(
    ("cpu", "cap", "chosen"),
    [("amx", "", "amx"), ("amx", " AVX512-VNNI", "avx512_vnni"), ("avx2", "amx", "avx2"), ("amx", "avx_vnni", "avx2")],
)
def test_a_cap_never_raises_the_level(cpu, cap, chosen, monkeypatch):
    monkeypatch.setenv("TRITONARK_CPU_ISA", cap)
    assert _isa.usable_levels(_isa.LEVELS[cpu].features, _isa.requested_cap())[-1].name == chosen


def test_a_wrong_shape_is_not_blamed_on_the_offsets():
    x, offsets = floats(40, 2, 32), torch.tensor([0, 10, 40])
    with pytest.raises(ValueError, match="v has batch size, heads and length"):
        tritonark.sageattn_varlen(x, x[:5], x, offsets, offsets, 30, 30)

"""Attention on the 4-bit matrix instruction, and the check on known integers that guards it."""

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests import devices
from tests.attention.oracle import check_prepacked, check_sageattn, prefill_launches, random_qkv
from tests.attention.strategies import problems
from tests.devices import interpreted
from tritonark.kernels.gpu import _int4_mma, _launch
from tritonark.kernels.gpu.attention import _int4_check

pytestmark = pytest.mark.gpu_only


@pytest.fixture(autouse=True)
def unchecked(device, monkeypatch):
    if not devices.kernels()._gpu.int4_mma:
        pytest.skip("this GPU has no 4-bit matrix instruction; on Hopper, pass --as-ampere")
    monkeypatch.setattr(_int4_check, "_refusals", {})
    monkeypatch.setattr(_int4_check, "_passed", set())
    yield
    _launch._variant.cache_clear()


def is_packed(launch):
    return launch.meta.nibbles and not launch.meta.unpacks


def prepacked(q, k, v):
    q, k, *scales = tritonark.quantize_qk(q, k, "int4")
    return q, k, v, *scales


@pytest.mark.parametrize("mask_dtype", [interpreted(None, intel=True), torch.bool, torch.float16], ids=str)
@given(data=st.data())
def test_both_forms_of_s4_equal_s8_bit_for_bit(mask_dtype, data):
    qkv, options = data.draw(problems(torch.float16, mask_dtype, dims=st.sampled_from([40, 64, 128, 256])))
    q, k, *rest = prepacked(*qkv)
    options["config"] = tile = {"block_m": 64, "block_n": 32, "warps": 8, "step": 32}
    expected = tritonark.sage_s8(*map(tritonark.unpack_int4, (q, k)), *rest, **options, return_lse=True)
    for int4_mma in (1, 0):
        with prefill_launches() as launches:
            results = check_prepacked(q, k, *rest, **options | {"config": {**tile, "int4_mma": int4_mma}})
        assert all(is_packed(launch) == int4_mma for launch in launches)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.interpreted(intel=True)
@pytest.mark.parametrize("dim", [64, 128])
def test_quantized_int4_takes_either_form(dim):
    qkv = random_qkv(70, 200, dim, heads=1, dtype=torch.float16)
    assert "to be checked" in devices.kernels().int4_form()
    for config in (None, {"int4_mma": 0}):
        with prefill_launches() as launches:
            check_sageattn(*qkv, qk_dtype="int4", attn_mask=torch.arange(200) < 170, config=config)
        assert [is_packed(launch) for launch in launches] == [not config]
    assert "instruction, checked" in devices.kernels().int4_form()


@pytest.mark.interpreted(intel=True)
def test_a_kernel_that_multiplies_bytes_is_caught_on_known_integers(monkeypatch):
    """The rewrite changes nothing, and claims to have worked."""
    _launch._variant.cache_clear()
    monkeypatch.setattr(_int4_mma, "renamed", lambda text, *_: text)
    if devices.is_interpreted():
        monkeypatch.setattr("tests.kernels.gpu.interpreter.as_nibbles", lambda *operands: operands)
    qkv = random_qkv(40, 100, heads=1, dtype=torch.float16)
    with pytest.warns(RuntimeWarning, match="on known integers") as warned, prefill_launches() as launches:
        check_prepacked(*prepacked(*qkv))
        check_sageattn(*qkv, qk_dtype="int4")
    assert len(warned) == 1 and len(launches) == 2 and not any(map(is_packed, launches))
    assert "failed a check: on known integers" in devices.kernels().int4_form()


@pytest.mark.interpreted(intel=True)
def test_a_first_call_inside_a_capture_unpacks_and_waits_for_nothing(monkeypatch):
    operands = prepacked(*random_qkv(40, 100, heads=1, dtype=torch.float16))
    with prefill_launches() as launches:
        with monkeypatch.context() as capturing:
            capturing.setattr(_int4_check, "is_capturing", lambda _: True)
            capturing.setattr(_int4_check, "_check", pytest.fail)
            check_prepacked(*operands)
        assert not is_packed(*launches)
        check_prepacked(*operands)
    assert is_packed(launches[-1])


@pytest.mark.hardware
def test_a_users_own_int8_dot_is_untouched():
    @triton.jit
    def square(x, out):
        places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(out + places, tl.dot(tl.load(x + places), tl.load(x + places)))

    check_prepacked(*prepacked(*random_qkv(40, 100, dtype=torch.float16)))
    x, out = torch.randint(-128, 128, (64, 64), dtype=torch.int8), torch.empty(64, 64, dtype=torch.int32)
    square[(1,)](x, out)
    assert torch.equal(out.cpu().long(), x.cpu().long() @ x.cpu().long())

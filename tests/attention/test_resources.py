"""What a call may touch, allocate and compile."""

import mmap
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import tritonark
from tests.attention import oracle
from tests.attention.strategies import problems
from tests.kernels.gpu.models import GPUS, pretending
from tests.memory import allocations, fenced, fenced_allocations, unreadable
from tritonark.attention import _tuning
from tritonark.attention._shape import AttentionShape
from tritonark.autotune._scratch import Draws
from tritonark.kernels._calls import AttentionCall, canonical
from tritonark.kernels.reference.attention import _attend

MODES = ["int8", "int4", None]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("dtype", "qk_dtype", "mask_dtype"), [(torch.float32, "int8", None), (torch.bfloat16, "int4", torch.bool)]
)
@given(data=st.data(), at_end=st.booleans())
def test_no_access_strays_past_a_tensor(level, dtype, qk_dtype, mask_dtype, data, at_end):
    qkv, options = data.draw(problems(dtype, mask_dtype))
    expected = tritonark.sageattn(*qkv, qk_dtype=qk_dtype, **options)
    if mask_dtype:
        options["attn_mask"] = fenced(options["attn_mask"], at_end)
    with fenced_allocations(at_end):
        out = tritonark.sageattn(*[fenced(x, at_end) for x in qkv], qk_dtype=qk_dtype, **options)
    assert torch.equal(out, expected)


@pytest.mark.cpu_only
@given(queries=st.integers(1, 70), keys=st.integers(1, 70), pairs=st.integers(1, 128), at_end=st.booleans())
def test_no_access_strays_past_packed_operands(queries, keys, pairs, at_end):
    def attend(q, k, v):
        q, k, *scales = tritonark.quantize_qk(q, k, "int4", block_size=7)
        return tritonark.sage_s4(tritonark.pack_int4(tritonark.unpack_int4(q)), k, v, *scales, block_size=7)

    qkv = oracle.random_qkv(queries, keys, 2 * pairs)
    with fenced_allocations(at_end):
        out = attend(*[fenced(x, at_end) for x in qkv])
    assert torch.equal(out, attend(*qkv))


@pytest.mark.cpu_only
def test_int4_memory_grows_linearly():
    short, long = [oracle.random_qkv(length, length) for length in (1024, 4096)]
    small, large = [sum(allocations(lambda x=qkv: tritonark.sageattn(*x, qk_dtype="int4"))) for qkv in (short, long)]
    assert long[0].nbytes < large <= 4.1 * small
    assert large < sum(x.nbytes for x in long)


@pytest.mark.cpu_only
@pytest.mark.parametrize("qk_dtype", MODES)
def test_a_window_reads_no_row_of_the_mask_that_is_far_from_every_key(qk_dtype):
    """The search for a query that sees a key fails here, and would be quadratic if it went beyond the band."""
    page = mmap.PAGESIZE
    qkv, mask = oracle.random_qkv(2 * page, 100, heads=1), fenced(torch.zeros(2 * page, 1, dtype=torch.bool), False)
    for align, far in (("top_left", mask[page:]), ("bottom_right", mask[:page])):
        with unreadable(far):
            out = tritonark.sageattn(*qkv, qk_dtype=qk_dtype, attn_mask=mask, window_size=(9, 9), causal_align=align)
        assert not out.any()


@pytest.mark.cpu_only
@pytest.mark.parametrize("qk_dtype", MODES)
def test_a_window_takes_a_linear_number_of_gpu_programs(qk_dtype):
    def programs(length):
        counts, q = [], torch.empty(1, 1, length, 64, dtype=torch.float16)
        mask = torch.ones(length, 1, dtype=torch.bool)
        with pretending(GPUS["bmg"], lambda _, count, *__: counts.append(count)):
            tritonark.sageattn(q, q, q, qk_dtype=qk_dtype, attn_mask=mask, window_size=(128, 0))
        return sum(counts)

    assert 0 < programs(100_000) <= 10.5 * programs(10_000)


@pytest.mark.cpu_only
def test_a_window_takes_linear_work_in_the_fallback():
    def work(length):
        q, k, v = oracle.random_qkv(length, length, 8, heads=1)
        call = canonical(AttentionCall(q, k, v, torch.rand(length, 1) < 0.5, left=100, right=0))
        with FlopCounterMode(display=False) as counter:
            _attend.attention(call, torch.empty_like(q), torch.empty(q.shape[:3]))
        return counter.get_total_flops()

    assert 0 < work(8192) <= 4.2 * work(2048)


@pytest.mark.cpu_only
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(900, 400), (400, 900)])
def test_the_fallbacks_blocks_cover_a_window(fallback, queries, keys, align):
    options = {"attn_mask": torch.randn(queries, keys), "window_size": (40, 7), "causal_align": align}
    oracle.check_sageattn(*oracle.random_qkv(queries, keys, 8), qk_dtype=None, **options)


@pytest.mark.cpu_only
def test_a_mask_of_queries_is_tuned_with_one_as_small():
    q, k, v = oracle.random_qkv(300, 300)
    shape = AttentionShape.of(canonical(AttentionCall(q, k, v, torch.ones(300, 1, dtype=torch.bool), left=9, right=0)))
    trial = _tuning._call(shape, Draws(q.device))
    assert trial.mask.numel() == 300
    assert AttentionShape.of(trial) == shape


@pytest.mark.cpu_only
@pytest.mark.parametrize("qk_dtype", MODES)
def test_new_lengths_compile_nothing(qk_dtype):
    from tritonark.kernels.cpu import _launch

    for queries in (1, 2, 17):
        tritonark.sageattn(*oracle.random_qkv(queries, 5), qk_dtype=qk_dtype)
    with mock.patch.object(_launch, "entry_of", wraps=_launch.entry_of) as compiles:
        for length in range(1, 201):
            qkv = oracle.random_qkv(length, 203 - length, 8 + length, batch=1 + length % 3)
            tritonark.sageattn(*qkv, qk_dtype=qk_dtype, is_causal=length % 2, causal_align="top_left")
    assert compiles.call_count == 0


@pytest.mark.hardware
def test_python_threads_do_not_disturb_each_other():
    inputs = [oracle.random_qkv(queries, 700) for queries in (1, 8, 100, 300) * 6]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda qkv: tritonark.sageattn(*qkv, qk_dtype="int4"), inputs))
    assert all(
        torch.equal(out, tritonark.sageattn(*qkv, qk_dtype="int4")) for out, qkv in zip(results, inputs, strict=True)
    )


COUNT_THREADS = """
import os, sys, torch, tritonark
torch.set_num_threads(int(sys.argv[1]))
q = torch.from_numpy(torch.empty(1, 8, 512, 64).numpy() * 0)
tritonark.sageattn(q[:, :1, :17], q[:, :1, :1], q[:, :1, :1])
before = len(os.listdir("/proc/self/task"))
tritonark.sageattn(q, q, q)
print(len(os.listdir("/proc/self/task")) - before)
"""


@pytest.mark.cpu_only
@pytest.mark.parametrize("threads", [1, 5])
def test_kernels_use_as_many_threads_as_torch(threads):
    environment = {**os.environ, "OMP_NUM_THREADS": "3"}
    started = subprocess.check_output([sys.executable, "-c", COUNT_THREADS, str(threads)], env=environment)
    assert int(started) == threads - 1

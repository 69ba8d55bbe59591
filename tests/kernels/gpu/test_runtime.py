"""The ops among a real GPU's streams, graphs and memory."""

import contextvars
import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tritonark
from tests.attention import oracle, test_tracing
from tests.launches import new_plans
from tests.nn.test_modules import Block
from tritonark.kernels.gpu import _launch, _runners

pytestmark = [pytest.mark.gpu_only, pytest.mark.hardware]
assert_same = test_tracing.assert_same


def varlen(q, k, v):
    offsets = [torch.arange(3, device=q.device) * (x.shape[2] // 2) for x in (q, k)]
    rows = [x[0].transpose(0, 1) for x in (q, k, v)]
    return tritonark.sageattn_varlen(*rows, *offsets, *[starts.diff().max() for starts in offsets])


def decode(q, k, v):
    return tritonark.sageattn(q[:, :, :1], k, v)


@pytest.fixture(
    params=[
        test_tracing.dense,
        test_tracing.rows_first,
        test_tracing.prepacked,
        test_tracing.merged,
        test_tracing.drop_in,
        varlen,
        decode,
        "w4a16",
        "w4a8",
    ]
)
def program(request, device):
    """A warm function and its inputs. There is no default device, whose mode would send every call through an op."""
    if callable(request.param):
        function, inputs = request.param, oracle.random_qkv(70, 600, dtype=torch.float16)
    else:
        function, inputs = (
            Block("int8" if request.param == "w4a8" else None, grouping="act-order"),
            [torch.randn(5, 300)],
        )
    torch.set_default_device(None)
    function(*inputs)
    return function, inputs


@pytest.fixture
def runtime(device):
    return getattr(torch, device)


def test_a_captured_graph_replays_on_changed_inputs(program, runtime):
    (function, inputs), graph = program, (getattr(runtime, "CUDAGraph", None) or runtime.XPUGraph)()
    with runtime.graph(graph):
        results = function(*inputs)
    for _ in range(2):
        for x in inputs:
            x.normal_()
        graph.replay()
        assert_same(results, function(*inputs))


def test_inductor_with_graphs(program):
    function, inputs = program
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        inputs = [torch.randn_like(x) for x in inputs]
        torch.testing.assert_close(compiled(*inputs), function(*inputs), rtol=2e-3, atol=2e-3)  # it fuses our torch ops


def test_work_goes_on_the_current_stream_and_the_host_never_waits(program, runtime):
    function, inputs = program
    expected, late, ballast = function(*inputs), [torch.zeros_like(x) for x in inputs], inputs[0].new_zeros(1 << 28)
    side = runtime.Stream()
    for _ in range(2):  # the first time, allocating for a new stream may wait
        runtime.synchronize()
        with runtime.stream(side):
            for _ in range(400):
                ballast.add_(1)
            for target, x in zip(late, inputs, strict=True):
                target.copy_(x)
            results, busy = function(*late), not side.query()
            for target in late:
                target.zero_()
        side.synchronize()
    assert busy
    assert_same(results, expected)


def test_a_gpu_that_is_not_the_current_one(program, runtime, device):
    if runtime.device_count() < 2:
        pytest.skip("there is one GPU")
    function, inputs = program
    moved = copy.deepcopy(function).to(f"{device}:1") if isinstance(function, Block) else function
    results = moved(*[x.to(f"{device}:1") for x in inputs])
    assert runtime.current_device() == 0 and all(x.device.index == 1 for x in tree_leaves(results))
    torch.testing.assert_close(results, function(*inputs), rtol=0, atol=0, check_device=False)


def test_a_new_thread_gets_the_same_bits(program):
    function, inputs = program
    with ThreadPoolExecutor(1) as pool:
        assert_same(pool.submit(function, *inputs).result(), function(*inputs))


def test_tritons_own_launcher_gives_the_same_bits(program, monkeypatch):
    """It is the only one on Intel."""
    function, inputs = program
    expected = function(*inputs)
    monkeypatch.setattr(_runners, "has_known_parameters", lambda *_: False)
    _launch._variant.cache_clear()
    with new_plans(), mock.patch.object(_runners.CudaRunner, "start", side_effect=AssertionError):
        assert_same(function(*inputs), expected)
    _launch._variant.cache_clear()


def test_the_users_allocator_is_neither_used_nor_replaced():
    import triton
    from triton.runtime import _allocation

    def call():
        triton.set_allocator(pytest.fail)
        tritonark.sageattn(*oracle.random_qkv(70, 70, dtype=torch.float16))
        assert _allocation._allocator.get() is pytest.fail

    contextvars.copy_context().run(call)


def test_weights_move_in_the_layout_of_their_device(device):
    block, x = Block(grouping="act-order"), torch.randn(5, 300)
    expected, layout = block(x), block.linear.weight._packed.format.layout
    assert block.to("cpu").linear.weight._packed.format.layout != layout
    by_hand = {name: each.to(device) for name, each in [*block.named_buffers(), *block.named_parameters()]}
    assert_same(torch.func.functional_call(block, by_hand, (x,)), expected)
    assert (
        block.linear.weight.to(device)._packed.format.layout
        == layout
        == block.to(device).experts.w2._packed.format.layout
    )
    assert_same(block(x), expected)


def peak_bytes(runtime, call):
    before = runtime.memory_allocated()
    runtime.reset_peak_memory_stats()
    call()
    return runtime.max_memory_allocated() - before


def test_int4_memory_grows_linearly(runtime):
    inputs = [oracle.random_qkv(length, length, dtype=torch.float16) for length in (4096, 16384)]
    small, large = [peak_bytes(runtime, lambda x=qkv: tritonark.sageattn(*x, qk_dtype="int4")) for qkv in inputs]
    assert large <= 4.1 * small and large < sum(x.nbytes for x in inputs[1])


def test_no_dequantized_copy_is_made(runtime):
    weight, x = tritonark.Int4Weight.quantize(torch.randn(4096, 8192).half()), torch.randn(200, 8192).half()
    assert peak_bytes(runtime, lambda: tritonark.w4a16_linear(x, weight)) < weight.nbytes


def test_outputs_past_two_to_the_31():
    weight, x = tritonark.Int4Weight.quantize(torch.randn(1 << 15, 128).half()), torch.randn(70_000, 128).half()
    assert_same(tritonark.w4a8_linear(x, weight)[-500:], tritonark.w4a8_linear(x[-500:], weight))
    q, k, v = oracle.random_qkv(128, 20, 128, heads=1, dtype=torch.float16)
    many = tritonark.sageattn(*[x.expand(140_000, -1, -1, -1) for x in (q, k, v)])
    assert_same(many[-1:], tritonark.sageattn(q, k, v))

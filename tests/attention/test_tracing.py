"""The ops under torch.compile, graph capture and autograd."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

import tritonark
from tests.attention import oracle
from tritonark.integrations import ark, sageattention

pytestmark = pytest.mark.hardware


def dense(q, k, v):
    options = {"qk_dtype": "int4", "causal_align": "bottom_right", "window_size": (30, 0), "config": {"block_n": 32}}
    return tritonark.sageattn(q, k, v, is_causal=True, return_lse=True, **options)


def rows_first(q, k, v):
    return tritonark.sageattn(*[x.transpose(1, 2) for x in (q, k, v)], "NHD", attn_mask=k[0, 0, :, 0] > 0).flatten(2)


def varlen(q, k, v):
    offsets = [torch.arange(3, device=q.device) * (x.shape[2] // 2) for x in (q, k)]
    longest = offsets[0].diff().max() if torch.compiler.is_dynamo_compiling() else q.shape[2]
    return tritonark.sageattn_varlen(*[x[0].transpose(0, 1) for x in (q, k, v)], *offsets, longest, k.shape[2])


def prepacked(q, k, v):
    q, k, *scales = tritonark.quantize_qk(q, k, "int4")
    q8, k8 = tritonark.unpack_int4(q), tritonark.unpack_int4(k)
    return tritonark.sage_s4(tritonark.pack_int4(q8), k, v, *scales), tritonark.sage_s8(q8, k8, v, *scales)


def merged(q, k, v):
    parts = [tritonark.sageattn(q, k[:, :, i::2], v[:, :, i::2], return_lse=True) for i in range(2)]
    return tritonark.merge_attention([out for out, _ in parts], [lse for _, lse in parts])


def drop_in(q, k, v):
    return tritonark.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.1)


PROGRAMS = [dense, rows_first, varlen, prepacked, merged, drop_in]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("program", PROGRAMS)
def test_one_full_graph_serves_every_length(program):
    compiled = torch.compile(program, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*oracle.random_qkv(70, 90))
    with torch.compiler.set_stance("fail_on_recompile"):
        for queries, keys in [(150, 131), (200, 301)]:
            qkv = oracle.random_qkv(queries, keys)
            assert_same(compiled(*qkv), program(*qkv))


def test_inductor():
    qkv = oracle.random_qkv(70, 90)
    assert_same(torch.compile(rows_first, fullgraph=True)(*qkv), rows_first(*qkv))


def test_the_drop_in_compiles_when_assigned_over_torchs(monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", tritonark.scaled_dot_product_attention)
    compiled = torch.compile(lambda *qkv: F.scaled_dot_product_attention(*qkv), fullgraph=True, backend="aot_eager")
    for dim in (64, 512):
        qkv = oracle.random_qkv(40, 40, dim)
        assert_same(compiled(*qkv), tritonark.scaled_dot_product_attention(*qkv))


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_captured_graph_replays_on_changed_inputs(program):
    qkv = oracle.random_qkv(70, 90)
    graph = make_fx(program)(*qkv)
    for x in qkv:
        x.normal_()
    assert_same(graph(*qkv), program(*qkv))


def check_ops_in(program, *inputs):
    """Runs `opcheck` on each of our ops that `program` calls, and counts them."""
    checked = []

    class Checker(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if str(target).startswith("tritonark."):
                checked.append(torch.library.opcheck(target, args, test_utils=("test_schema", "test_faketensor")))
            return target(*args, **kwargs)

    Checker(make_fx(program)(*inputs)).run(*inputs)
    return len(checked)


@pytest.mark.parametrize("program", [rows_first, prepacked])
def test_schemas_and_shape_functions_match_the_kernels(program):
    assert check_ops_in(program, *oracle.random_qkv(70, 90))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("sources", [[0], [1], [2], [0, 1, 2]])
def test_backward_is_refused(compiled, sources):
    qkv = oracle.random_qkv(70, 90)
    expected = tritonark.sageattn(*qkv)
    for source in sources:
        qkv[source].requires_grad_()
    op = torch.compile(tritonark.sageattn, fullgraph=True, backend="aot_eager") if compiled else tritonark.sageattn
    out = op(*qkv)
    assert_same(out, expected)
    with pytest.raises(RuntimeError, match="for inference and have no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_are_fine_without_grad(mode):
    qkv = oracle.random_qkv(70, 90)
    with mode():
        out = tritonark.sageattn(*[torch.nn.Parameter(x) for x in qkv])
    assert not out.requires_grad
    assert_same(out, tritonark.sageattn(*qkv))


def through_vmap(op, q):
    return torch.autograd.grad(torch.vmap(op)(q.requires_grad_()[None]).sum(), q)


def through_grad_of_vmap(op, q):
    return torch.func.grad(lambda x: torch.vmap(op)(x[None]).sum())(q)


def through_jvp(op, q):
    return torch.func.jvp(op, (q,), (q,))


def through_dual(op, q):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(op(forward_ad.make_dual(q, q.clone()))).tangent


@pytest.mark.parametrize("derivative", [through_vmap, through_grad_of_vmap, through_jvp, through_dual])
def test_no_transform_loses_a_derivative(derivative):
    q, k, v = oracle.random_qkv(20, 30)
    with pytest.raises(RuntimeError, match="for inference"):
        derivative(lambda x: tritonark.sageattn(x, k, v), q)
    with sdpa_kernel(SDPBackend.MATH):
        ours, theirs = [
            derivative(partial(op, key=k, value=v), q)
            for op in (tritonark.scaled_dot_product_attention, F.scaled_dot_product_attention)
        ]
    assert_same(ours, theirs)


def packed_by_data(op, **options):
    def program(q, k, v, offsets):
        q, k, v = [x[0].transpose(0, 1) for x in (q, k, v)]
        longest, end = offsets.diff().max().item(), offsets[-1].item()
        return op(q[:end], k[:end], v[: offsets[-1]], offsets, offsets, longest, longest, True, **options)

    return program


def dense_by_data(q, k, v, offsets):
    q, k, v, mask = q[:, :, : offsets[-1]], k[:, :, : offsets[-1]], v[:, :, : offsets[-1]], k[0, 0, :, 0] > 0
    return tritonark.sageattn(q, k, v, is_causal=True, attn_mask=mask[: offsets[-1]])


def prepacked_by_data(q, k, v, offsets):
    q, k, *scales = tritonark.quantize_qk(q, k[:, :, : offsets[-1]], "int8")
    return tritonark.sage_s8(q, k, v[:, :, : offsets[-1]], *scales)


def drop_in_by_data(q, k, v, offsets):
    return tritonark.scaled_dot_product_attention(*[x[:, :, : offsets[-1]] for x in (q, k, v)])


BY_DATA = {
    "varlen": packed_by_data(tritonark.sageattn_varlen, return_lse=True),
    "SageAttention's varlen": packed_by_data(sageattention.sageattn_varlen),
    "ARK's varlen": packed_by_data(ark.sageattn_varlen, return_lse=True),
    "dense": dense_by_data,
    "prepacked": prepacked_by_data,
    "drop-in": drop_in_by_data,
}


@pytest.fixture
def scalars_captured():
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        yield


@pytest.mark.parametrize("program", BY_DATA.values(), ids=BY_DATA)
def test_one_full_graph_serves_lengths_that_are_read_from_a_tensor(scalars_captured, program):
    compiled, qkv = torch.compile(program, fullgraph=True, backend="aot_eager"), oracle.random_qkv(90, 90)
    compiled(*qkv, torch.tensor([0, 30, 70]))
    with torch.compiler.set_stance("fail_on_recompile"):
        for starts in ([0, 50, 90], [0, 0, 20], [0, 1, 1], [0, 0, 0]):
            offsets = torch.tensor(starts)
            assert_same(compiled(*qkv, offsets), program(*qkv, offsets))


def test_lengths_that_a_trace_cannot_check_are_checked_when_it_runs(scalars_captured):
    def program(x, offsets, sizes):
        keys, values, longest = sizes.tolist()
        return tritonark.sageattn_varlen(x, x[:keys], x[:values], offsets, offsets, 70, longest)

    compiled = torch.compile(program, fullgraph=True, backend="aot_eager")
    for sizes, message in [([70, 60, 70], "v has batch size, heads and length"), ([70, 70, -1], "max_seqlen_k is -1")]:
        with pytest.raises(ValueError, match=message):
            compiled(torch.randn(70, 2, 64), torch.tensor([0, 30, 70]), torch.tensor(sizes))

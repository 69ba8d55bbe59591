"""Many threads: every launch has enough even work for them, by count, and results are right on them."""

import itertools

import pytest
import torch

import tritonark
from tests.attention import oracle, test_paged
from tests.kernels.cpu.work import counted
from tests.linear.oracle import OPS, Truth, check_linear, check_moe, random_experts, random_routing, without_ties
from tests.models import test_decoder
from tests.models.decoder import RandomLayer
from tritonark import Int4Weight, KVCache
from tritonark.models.decoder._store import Store
from tritonark.weights import _panels
from tritonark.weights._packed import PackedWeight, WeightFormat

pytestmark = pytest.mark.cpu_only

BUSY_SHARE = 0.7  # of the threads' time
BRIEF = 1 << 17  # unless no thread has more than this to do: see work.py


def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield count
    torch.set_num_threads(before)


@pytest.fixture
def sixteen_threads():
    yield from using_threads(16)


@pytest.fixture(params=[16, 64])
def threads(request):
    yield from using_threads(request.param)


def assert_shared_out(launches, threads, *kernels):
    assert {work.kernel for work in launches} == set(kernels)
    for work in launches:
        fair = sum(work.costs) / threads
        assert work.programs <= threads
        assert work.longest <= max(fair / BUSY_SHARE, BRIEF), (
            f"{work.kernel} keeps {fair / work.longest:.0%} of {threads} threads busy, with {len(work.costs)} items"
        )


def empty_qkv(heads, kv_heads, queries, keys):
    return torch.empty(1, heads, queries, 128), *torch.empty(2, 1, kv_heads, keys, 128)


def empty_weight(*shape):
    format = WeightFormat(*(1, *shape)[-3:], shape[-1], 64, _panels.LAYOUT)
    tensors = [
        torch.empty(format.experts, *sizes, dtype=dtype) for dtype, sizes in _panels.forms_of(format, torch.float32)
    ]
    return Int4Weight._around(PackedWeight(*tensors, None, format), shape, 64)


class EmptyLayer(RandomLayer):
    def _weight(self, *shape):
        return empty_weight(*shape)

    def _held(self, module, name):
        self.modules.append(module)
        return self.watch.weight(module, name)


@pytest.mark.parametrize(
    "sizes",
    [(1, 1, 4096, 4096), (1, 1, 32768, 32768), (8, 8, 4096, 4096), (32, 8, 1024, 1024), (1, 1, 128, 32768)],
    ids=str,
)
def test_prefill_is_shared_out(threads, sizes):
    qkv = empty_qkv(*sizes)
    with counted("avx2") as launches:
        for qk_dtype, is_causal in itertools.product(["int8", "int4", None], [False, True]):
            tritonark.sageattn(*qkv, is_causal=is_causal, causal_align="bottom_right", qk_dtype=qk_dtype)
        tritonark.sageattn(*qkv, pv_dtype="int8")
        tritonark.quantize_qk(*qkv[:2], "int8")
    assert_shared_out(launches, threads, "_smoothing", "_quantize", "_quantize_values", "_prefill", "_quantize_blocks")


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (8, 1), (16, 8), (32, 8)])
def test_one_query_is_shared_out(threads, heads, kv_heads):
    with counted("avx2") as launches:
        tritonark.sageattn(*empty_qkv(heads, kv_heads, 1, 32768))
    assert_shared_out(launches, threads, "_decode")


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (8, 1), (16, 8), (32, 8)])
@pytest.mark.parametrize("lengths", [[32768], [2048] * 32, [256] * 31 + [32768]], ids=["one", "equal", "unequal"])
def test_a_paged_cache_is_shared_out(threads, heads, kv_heads, lengths):
    table, seqlens = torch.zeros(len(lengths), 2048, dtype=torch.int32), torch.tensor(lengths, dtype=torch.int32)
    with counted("avx2") as launches:
        for kv_dtype, tokens in itertools.product([None, "int4"], [1, 4096]):
            cache = KVCache.empty(1, 16, kv_heads, 128, dtype=torch.float32, kv_dtype=kv_dtype)
            cache.write(*torch.empty(2, tokens, kv_heads, 128), torch.full([tokens], -1))
            tritonark.sageattn_paged(torch.empty(len(lengths), heads, 128), cache, table, seqlens)
    assert_shared_out(launches, threads, "_write_pages", "_paged_attention")


@pytest.mark.parametrize("isa", ["avx2", "avx512_bf16", "amx"])
@pytest.mark.parametrize("shape", [(4096, 4096), (4096, 1024), (1024, 4096)], ids=str)
@pytest.mark.parametrize("rows", [1, 16, 512])
def test_linear_layers_are_shared_out(threads, isa, shape, rows):
    with counted(isa) as launches:
        for op in OPS.values():
            op(torch.empty(rows, shape[1], dtype=torch.bfloat16), empty_weight(*shape))
    if (isa, rows, shape[0], threads) == ("amx", 16, 1024, 64):  # a tile takes as long for 8 rows as for 32
        assert [(work.programs, len(work.costs)) for work in launches[1::2]] == [(32, 32)] * 2
    else:
        assert_shared_out(launches, threads, "gemm")


@pytest.mark.parametrize("tokens", [1, 16, 512])
def test_experts_are_shared_out(threads, tokens):
    with counted("avx2") as launches:
        weights = empty_weight(32, 1536, 2048), empty_weight(32, 2048, 768)
        for act_dtype in OPS:
            tritonark.fused_moe(
                torch.empty(tokens, 2048), *weights, *random_routing(tokens, 32, 8), act_dtype=act_dtype
            )
    assert_shared_out(launches, threads, "_route", "gemm", "_combine")


LAYERS = {
    "llama-8b": (4096, 14336, 32, 8, 128),
    "smollm2": (576, 1536, 9, 3, 64),
    "qwen3-moe": (2048, 768, 32, 4, 128, 128, 8),
}


@pytest.mark.parametrize("model", LAYERS)
def test_a_fused_step_is_shared_out(threads, model):
    with counted("avx2") as launches:
        layer, store = EmptyLayer(*LAYERS[model]), Store(None, None)
        for tokens in (2047, 1):
            layer(torch.empty(1, tokens, layer.width), torch.zeros(1, tokens, layer.pairs), store)
    inner = ["choose_experts", "_route", "_combine"] if "moe" in model else ["gate_rows"]
    kernels = "add_and_normalize", "gemm", "rotate_heads", "_prefill", "_paged_attention", *inner
    assert_shared_out(launches, threads, *kernels)


# Below, the dtypes and masks are those of test_levels.py, whose kernels are compiled anyway.
@pytest.mark.levels("avx2", "amx")
@pytest.mark.parametrize(
    ("dtype", "qk_dtype", "mask_dtype"),
    [(torch.float32, "int8", None), (torch.bfloat16, "int4", torch.bool), (torch.float16, None, torch.float16)],
)
@pytest.mark.parametrize("queries", [1, 90])
def test_attention_with_split_keys_is_right(level, sixteen_threads, dtype, qk_dtype, mask_dtype, queries):
    qkv, mask = oracle.random_qkv(queries, 2100, 40, heads=2, kv_heads=1, dtype=dtype), None
    if mask_dtype:
        seen = torch.arange(2100) >= 700  # which hides whole runs and splits
        mask = seen if mask_dtype == torch.bool else torch.randn(2100).masked_fill(~seen, -torch.inf).to(mask_dtype)
    for window in ((None, None), (1100, 0)):
        oracle.check_sageattn(*qkv, qk_dtype=qk_dtype, attn_mask=mask, causal_align="bottom_right", window_size=window)


@pytest.mark.levels("avx2")
def test_statistics_of_many_runs_are_those_of_the_typical_rows(level, sixteen_threads):
    from tritonark.kernels.cpu.attention._int8_pv import MEAN

    q, k, v = oracle.random_qkv(600, 1300, 32, heads=2, kv_heads=1)
    q[:, :, 256:] *= 4 * torch.rand(32)
    k, v = (x + torch.linspace(0, 3, 1300)[:, None] * torch.randn(32) for x in (k, v))  # each run has its own mean
    k[:, :, 1280:] *= 1e6  # a whole run of outliers
    options = {"attn_mask": torch.arange(1300) >= 300, "softcap": 30.0}
    with oracle.prefill_launches() as launches:
        tritonark.sageattn(q, k, v, qk_dtype="int4", pv_dtype="int8", **options)
    problem, exact = launches[0].arguments[:2]
    key_mean, query_factors, _ = exact.statistics.channels.data[0, 0].double()

    keys = k[0, 0, 300:1280].double()
    queries = torch.cat([block - block.mean(1, True) for block in q[0].double().split(64, 1)], 1).flatten(0, 1)
    of_keys, of_queries = [x / x.mean() + 1e-4 for x in (keys.var(0), queries.square().mean(0))]
    assert exact.statistics.exact_keys == 300
    torch.testing.assert_close(key_mean, keys.mean(0), rtol=0, atol=1e-5)
    torch.testing.assert_close(query_factors, (of_keys / of_queries) ** 0.25, rtol=1e-5, atol=0)
    torch.testing.assert_close(problem.v_scales.channels.data[0, 0, MEAN.value], v[0, 0, 300:].mean(0))

    k[:, :, 1280:] /= 1e6
    oracle.check_sageattn(q, k, v, qk_dtype="int4", pv_dtype="int8", **options)


@test_paged.some_formats
def test_paged_sequences_of_unequal_lengths_are_right(sixteen_threads, kv_dtype):
    test_paged.check(test_paged.batch_of([(1, 3), (1, 3000), (0, 40), (1, 600), (1, 0)], kv_dtype))


@pytest.mark.levels("avx2", "amx")
@pytest.mark.parametrize("act_dtype", OPS)
@pytest.mark.parametrize("rows", [1, 11, 75, 300])
def test_sliced_rows_are_right_and_keep_their_bits(level, sixteen_threads, act_dtype, rows):
    x, truth = torch.randn(rows, 1024).bfloat16(), Truth.random(130, 1024, group_size=32)
    out = check_linear(x, truth, act_dtype)
    torch.set_num_threads(1)
    assert torch.equal(out, OPS[act_dtype](x, truth.weight()))


@pytest.mark.parametrize("act_dtype", OPS)
def test_experts_with_sliced_rows_are_right(sixteen_threads, act_dtype):
    first, second = random_experts(3, 192, 64, spread=0.3)
    check_moe(without_ties(torch.randn(60, 192), first), first, second, *random_routing(60, 3, 2), act_dtype)


@pytest.mark.parametrize("sizes", [(128, 8200, 4, 2, 32), (1024, 32, 4, 2, 32, 70)], ids=["dense", "moe"])
def test_a_fused_step_is_right(sixteen_threads, sizes):
    test_decoder.check(RandomLayer(*sizes), 1, [20, 1, 1])

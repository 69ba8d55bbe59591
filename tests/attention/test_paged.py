"""`KVCache` and `sageattn_paged`."""

import itertools
from typing import NamedTuple

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests import devices
from tests.attention import oracle
from tests.attention.oracle import relative_error
from tests.launches import bindings
from tritonark import KVCache, sageattn_paged

MIXED = ("int8", "int4")
FORMATS = [None, "int8", MIXED, "int4"]
formats = pytest.mark.parametrize("kv_dtype", FORMATS, ids=str)
some_formats = pytest.mark.parametrize("kv_dtype", [None, MIXED], ids=str)
# Relative RMS error of a stored Gaussian row.
STORED_BUDGET = {"int8": 0.0062, "int4": 0.093}


class Batch(NamedTuple):
    q: torch.Tensor
    cache: KVCache
    table: torch.Tensor
    seqlens: torch.Tensor
    starts: torch.Tensor
    k: list  # each sequence's, as written
    v: list

    def slots(self, sequence):
        key, size = torch.arange(len(self.k[sequence])), self.cache.page_size
        return self.table[sequence, key // size].long() * size + key % size

    def attend(self, **options):
        return sageattn_paged(*self[:5], return_lse=True, **options)


def batch_of(lengths, kv_dtype=None, *, size=16, heads=4, kv_heads=2, dims=(64, 64), dtype=None, offset=0, **options):
    """`lengths` has (queries, keys) for each sequence. Pages are shuffled, and what is not written is poison."""
    dtype = dtype or (torch.float16 if devices.is_gpu() else torch.float32)
    columns = max(-(-keys // size) for _, keys in lengths) + 1
    pages, seqlens = len(lengths) * columns, torch.tensor([keys for _, keys in lengths], dtype=torch.int32)
    cache = options.pop("cache", None) or KVCache.empty(
        pages, size, kv_heads, dims[0], dtype=dtype, kv_dtype=kv_dtype, value_dim=dims[1], **options
    )
    table = torch.randperm(pages).int().view(-1, columns)
    table[torch.arange(columns) * size >= seqlens[:, None]] = -7
    starts = torch.tensor([0, *itertools.accumulate(queries for queries, _ in lengths)], dtype=torch.int32)
    k = [(torch.randn(keys, kv_heads, dims[0]) + offset).to(dtype) for _, keys in lengths]
    v = [(torch.randn(keys, kv_heads, dims[1]) * (1 + torch.rand(keys, 1, 1))).to(dtype) for _, keys in lengths]
    batch = Batch(torch.randn(int(starts[-1]), heads, dims[0]).to(dtype), cache, table, seqlens, starts, k, v)
    cache.write(torch.cat(k), torch.cat(v), torch.cat([batch.slots(i) for i in range(len(lengths))]))
    return batch


def expected_of(batch, sequence, k, v, key_mask=None, **options):
    rows = slice(*batch.starts[sequence : sequence + 2].tolist())
    mask = None if key_mask is None else key_mask[sequence, : len(k)]
    options = {"is_causal": True, "causal_align": "bottom_right", "attn_mask": mask, **options}
    return rows, oracle.attention(*(x.transpose(0, 1)[None] for x in (batch.q[rows], k, v)), **options)


def check(batch, results=None, **options):
    """Against float64 on the stored values. Rotating back spreads a channel's error, so rows are held by their norms.

    A quantized cache rounds queries and weights: to float16 on a GPU, and to 15 and 16 bits on a CPU.
    """
    out, lse = results or batch.attend(**options)
    operands = 2**-10 if devices.is_gpu() else 2**-13
    weights = oracle.ALLOWANCES[out.dtype if devices.is_gpu() else torch.float32].magnitude
    kernel = 2 * operands if batch.cache.kv_dtype else weights
    for sequence in range(len(batch.k)):
        stored = batch.cache.read(batch.slots(sequence), torch.float64)
        rows, expected = expected_of(batch, sequence, *stored, **options)
        errors = (out[rows].transpose(0, 1) - expected.out).norm(dim=-1)
        allowed = kernel * expected.magnitude.norm(dim=-1) + torch.finfo(out.dtype).eps / 2 * expected.out.norm(dim=-1)
        assert (errors <= allowed).all(), (errors / allowed).max()
        slack = 4 * operands if batch.cache.kv_dtype else 2e-5
        torch.testing.assert_close(lse[:, rows].double(), expected.lse[0], atol=slack, rtol=1e-5)


lengths = st.lists(
    st.tuples(st.sampled_from([0, 1, 1, 2, 5, 40]), st.sampled_from([0, 1, 15, 16, 63, 129, 300, 700])),
    min_size=1,
    max_size=4,
)


@some_formats
@given(lengths=lengths, data=st.data())
def test_any_mix_of_sequences(either_backend, kv_dtype, lengths, data):
    """A GPU compiles the sizes and the options in, so there it meets few of them."""
    torch.manual_seed(data.draw(st.integers(0, 2**31)))
    sizes = {"size": 3, "heads": 6, "dims": (64, 50)}
    if not devices.is_gpu():
        sizes = {"size": data.draw(st.sampled_from([1, 3, 16, 256])), "heads": data.draw(st.sampled_from([4, 6, 14]))}
        sizes["dims"] = data.draw(st.sampled_from([(64, 64), (128, 50), (40, 192), (576, 512)]))
    options = {
        "is_causal": data.draw(st.booleans()) or devices.is_gpu(),
        "window_size": data.draw(st.sampled_from([None, (0, 0), (70, 1)])),
        "softcap": data.draw(st.sampled_from([None, 1.5])),
        "sinks": data.draw(st.sampled_from([None, torch.randn(sizes["heads"])])),
        "key_mask": data.draw(st.sampled_from([None, torch.rand(len(lengths), 700) < 0.7])),
    }
    mean = 0.1 * torch.randn(2, sizes["dims"][0])
    check(batch_of(lengths, kv_dtype, k_mean=mean, **sizes), **options)


@some_formats
@pytest.mark.interpreted(nvidia=True, intel=True)
def test_every_option_at_once(kv_dtype):
    batch = batch_of([(9, 40), (0, 2), (1, 7)], kv_dtype, size=3, heads=3, kv_heads=1, k_mean=torch.randn(1, 64) / 8)
    check(batch, window_size=(34, 0), softcap=1.5, sinks=torch.randn(3), key_mask=torch.rand(3, 40) < 0.8)


@formats
def test_decoding_with_splits_and_shared_pages(kv_dtype):
    batch = batch_of([(1, 1100), (1, 530), (1, 0)], kv_dtype, dims=(128, 128))
    batch.table[1, :20] = batch.table[0, :20]
    check(batch, sageattn_paged(*batch[:4], return_lse=True))
    check(batch, sageattn_paged(*batch[:4], return_lse=True, window_size=(100, 0)), window_size=(100, 0))


@pytest.mark.levels("portable", "avx2", "avx512bw")
@pytest.mark.parametrize("kv_dtype", [("int4", "int8")], ids=str)
def test_each_width_of_register_with_heads_that_are_padded(level, kv_dtype):
    check(batch_of([(3, 200), (1, 77)], kv_dtype, dims=(80, 20)))


@some_formats
def test_one_head_for_each_key_head_in_bfloat16(kv_dtype):
    batch = batch_of([(1, 300), (1, 17)], kv_dtype, heads=2, dtype=torch.bfloat16)
    check(batch, sageattn_paged(*batch[:4], return_lse=True))


@pytest.mark.gpu_only
@pytest.mark.hardware
@some_formats
@pytest.mark.parametrize(
    "sizes", [{"dims": (576, 512)}, {"dims": (256, 256), "size": 256}, {"dtype": torch.float32, "size": 1}], ids=str
)
def test_a_gpus_other_tiles(kv_dtype, sizes):
    check(batch_of([(20, 300), (1, 700)], kv_dtype, heads=40, **sizes))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1)], ids=["side by side", "transposed"])
def test_an_engines_own_pages_are_used_where_they_lie(order):
    dtype = torch.float16 if devices.is_gpu() else torch.float32
    memory = torch.empty_permuted((12, 16, 2, 131), order, dtype=dtype)
    batch = batch_of([(3, 70), (1, 20)], cache=KVCache(memory[..., 1:65], memory[..., 67:]))
    assert torch.equal(memory[batch.table[1, 0], :, :, 1:65], batch.k[1][:16])
    memory.mul_(0.5)
    assert torch.equal(batch.cache.read(batch.slots(0))[1], batch.v[0] / 2)
    check(batch)


@pytest.mark.parametrize(("kv_dtype", "budget"), [("int8", 0.009), (MIXED, 0.1), ("int4", 0.14)], ids=str)
@pytest.mark.parametrize("offset", [0, 20])
def test_against_full_precision_also_with_a_large_offset(either_backend, kv_dtype, budget, offset):
    mean = offset * torch.randn(2, 64)
    batch = batch_of([(30, 300)], kv_dtype, offset=mean, k_mean=mean)
    (out, lse), (_, expected) = batch.attend(), expected_of(batch, 0, batch.k[0], batch.v[0])
    assert relative_error(out.transpose(0, 1), expected.out[0]) < budget
    assert (lse - expected.lse[0]).abs().max() < budget


@pytest.mark.parametrize("name", STORED_BUDGET)
def test_rows_are_stored_as_documented_and_each_by_itself(either_backend, name):
    bits, (k, v) = int(name[3:]), torch.randn(2, 40, 2, 64) * torch.logspace(-20, 20, 40)[:, None, None]
    k[7], v[9, 1, 3] = 0, torch.inf
    together, apart = (KVCache.empty(3, 16, 2, 64, dtype=k.dtype, kv_dtype=name) for _ in range(2))
    together.write(k, v, slots := torch.arange(40))
    for token in (30, 8):
        apart.write(k[token : token + 2], v[token : token + 2], torch.tensor([token, -1]).int())
        assert all(map(torch.equal, apart.read(slots[token]), together.read(slots[token])))

    hadamard = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(6):
        hadamard = torch.kron(hadamard.new_tensor([[1, 1], [1, -1]]), hadamard) / 2**0.5
    words, scales = (x.flatten(0, 1)[:40] for x in (together._stored.k_pages, together._stored.k_scales))
    fields = (words.long()[..., None] >> torch.arange(0, 32, bits)) % 2**bits - 2 ** (bits - 1)
    stored, (read_k, read_v) = fields.flatten(2).double() @ hadamard * scales[..., None], together.read(slots)
    sizes = k.double().norm(dim=2, keepdim=True).clamp(min=1e-30)
    assert relative_error(read_k / sizes, stored / sizes) < 1e-6 and not stored[7].any()
    assert relative_error(stored / sizes, k / sizes) < STORED_BUDGET[name]
    assert (~read_v.isfinite().all(2)).nonzero().tolist() == [[9, 1]]


@pytest.mark.parametrize(("kv_dtype", "most"), [(None, 1), ("int8", 0.54), (MIXED, 0.42), ("int4", 0.29)], ids=str)
@pytest.mark.parametrize("dim", [64, 128])
def test_bytes(kv_dtype, most, dim):
    cache = KVCache.empty(64, 16, 3, dim, dtype=torch.float16, kv_dtype=kv_dtype, k_mean=torch.zeros(3, dim))
    assert most - 0.03 < cache.nbytes / (64 * 16 * 3 * dim * 4) <= most and cache.kv_dtype == kv_dtype


def test_a_huge_value_spoils_no_query_that_does_not_see_it():
    batch = batch_of([(30, 100)], MIXED, dtype=torch.bfloat16, heads=2)
    batch.cache.write(batch.k[0][-1:], 1e20 * batch.v[0][-1:], batch.slots(0)[-1:])
    check(batch)


@some_formats
def test_pages_before_the_window_may_be_freed_and_pages_may_be_copied(kv_dtype):
    batch = batch_of([(2, 100)], kv_dtype)
    expected, spare = batch.attend(window_size=(18, 0)), torch.tensor([*set(range(8)) - set(batch.table[0].tolist())])
    batch.cache.copy_pages(batch.table[0, 5:6], spare)
    batch.table[0, :5], batch.table[0, 5] = -1, spare[0]
    assert all(map(torch.equal, batch.attend(window_size=(18, 0)), expected))


@some_formats
def test_rows_of_no_sequence_are_zero(either_backend, kv_dtype):
    batch = batch_of([(4, 50), (3, 20)], kv_dtype)
    batch.starts[0], batch.starts[2] = 1, 5
    out, lse = batch.attend(sinks=(sinks := torch.zeros(4)))
    check(batch, (out, lse), sinks=sinks)
    assert not out[[0, 5, 6]].any() and (lse[:, [0, 5, 6]] == -torch.inf).all()
    assert not sageattn_paged(batch.q, batch.cache, batch.table[:0], batch.seqlens[:0], batch.starts[:1]).any()


@pytest.mark.parametrize("kv_dtype", [devices.interpreted(None, intel=True), MIXED], ids=str)
@pytest.mark.parametrize(
    ("field", "at", "value", "words"),
    [
        ("table", (1, 2), 12, r"block_table\[1, 2\] is 12"),
        ("table", (1, 0), -1, r"block_table\[1, 0\] is -1"),
        ("seqlens", 1, 65, r"seqlens\[1\] is 65"),
        ("seqlens", 1, -1, r"seqlens\[1\] is -1"),
        ("starts", 2, 900, r"cu_seqlens_q\[2\] is 900"),
    ],
)
def test_what_is_out_of_range_is_refused_or_nan(kv_dtype, field, at, value, words):
    batch = batch_of([(1, 9), (40, 40), (2, 30)], kv_dtype)
    expected = batch.attend()
    getattr(batch, field)[at] = value
    if not devices.is_gpu():
        with pytest.raises(ValueError, match=words):
            batch.attend()
        return
    broken = slice(None) if field == "starts" else slice(1, 41)
    expected[0][broken], expected[1][:, broken] = torch.nan, torch.nan
    torch.testing.assert_close(batch.attend(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("slot", [-2, 32, 2**40])
def test_a_slot_out_of_range_writes_nothing(slot):
    memory, x = torch.zeros(4, 16, 2, 8), torch.ones(1, 2, 8)
    cache = KVCache(memory[1:3], memory[1:3])
    if devices.is_gpu():
        cache.write(x, x, torch.tensor([slot]))
    else:
        with pytest.raises(ValueError, match=rf"slots\[1\] is {slot}"):
            cache.write(x.repeat(2, 1, 1), x.repeat(2, 1, 1), torch.tensor([0, slot]))
    assert not memory.any()


def step(batch, k, v, slots):
    batch.cache.write(k, v, slots)
    return sageattn_paged(*batch[:4], return_lse=True)


@some_formats
@pytest.mark.hardware
def test_a_step_compiles_whole(kv_dtype):
    batch = batch_of([(1, 40), (1, 20)], kv_dtype, dims=(128, 128))
    slots, new = torch.stack([batch.slots(i)[-1] for i in range(2)]), torch.randn(2, 2, 2, 128).to(batch.q.dtype)
    torch.compiler.reset()
    results = torch.compile(step, fullgraph=True, backend="aot_eager")(batch, *new, slots)
    assert relative_error(batch.cache.read(slots)[0], new[0]) < 0.01
    check(batch, results)


@some_formats
@pytest.mark.gpu_only
@pytest.mark.hardware
def test_a_captured_step_replays_with_new_lengths_and_tables(kv_dtype):
    if devices.NAME != "cuda":
        pytest.skip("it is written for CUDA's graphs")
    batch = batch_of([(1, 900), (1, 20)], kv_dtype, dims=(128, 128))
    slots, new = torch.tensor([-1, -1]), torch.randn(2, 2, 2, 128).to(batch.q.dtype)
    step(batch, *new, slots)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(batch, *new, slots)
    batch = batch._replace(k=[batch.k[1][:18], batch.k[0][:500]])
    batch.table.copy_(batch.table.flip(0))
    batch.seqlens.copy_(torch.tensor([18, 500]))
    slots.copy_(torch.stack([batch.slots(i)[-1] for i in range(2)]))
    graph.replay()
    assert relative_error(batch.cache.read(slots)[0], new[0]) < 0.01
    check(batch, results)


def test_new_lengths_and_a_larger_cache_bind_nothing():
    with bindings() as bound:
        for keys in (20, 300, 2000):
            for sequences in (2, 3):
                batch = batch_of([(1, keys)] * sequences, MIXED, dims=(128, 128))
                sageattn_paged(*batch[:4])
    assert bound.call_count == 2


def test_refusals():
    q, cache, table, seqlens, starts, (k, _), _ = batch_of([(3, 9), (1, 4)], MIXED)
    pages, slots, half = torch.zeros(2, 4, 2, 8), torch.arange(9), {"dtype": torch.float16}
    seen = torch.ones(2, 8, dtype=torch.bool)
    if not devices.is_gpu():
        with pytest.raises(ValueError, match="from 0 to 8, which key_mask has columns for"):
            sageattn_paged(q, cache, table, seqlens, starts, key_mask=seen)
    for error, message, call in [
        (TypeError, "cache is a tuple", lambda: sageattn_paged(q, (pages, pages), table, seqlens)),
        (TypeError, "q has dtype", lambda: sageattn_paged(q.bfloat16(), cache, table, seqlens, starts)),
        (ValueError, r"q has shape .* 64\]", lambda: sageattn_paged(q[..., :60], cache, table, seqlens, starts)),
        (ValueError, "q has 3 heads", lambda: sageattn_paged(q[:, :3], cache, table, seqlens, starts)),
        (ValueError, "q has 4 rows for 2 sequences", lambda: sageattn_paged(q, cache, table, seqlens)),
        (ValueError, "block_table has shape", lambda: sageattn_paged(q, cache, table[0], seqlens, starts)),
        (TypeError, "seqlens is a list", lambda: sageattn_paged(q, cache, table, [9, 4], starts)),
        (ValueError, "cu_seqlens_q has shape", lambda: sageattn_paged(q, cache, table, seqlens, starts[1:])),
        (ValueError, "sinks has shape", lambda: sageattn_paged(q, cache, table, seqlens, starts, sinks=q[0, 0])),
        (ValueError, "pv_dtype is 'fp8'", lambda: sageattn_paged(q, cache, table, seqlens, starts, pv_dtype="fp8")),
        (
            ValueError,
            "key_mask has shape",
            lambda: sageattn_paged(q, cache, table, seqlens, starts, key_mask=seen[0, 0]),
        ),
        (TypeError, "dtype is torch.int8", lambda: cache.read(slots, torch.int8)),
        (ValueError, "v has shape", lambda: cache.write(k, k[:, :1], slots)),
        (ValueError, "slots has shape", lambda: cache.write(k, k, slots[1:])),
        (TypeError, "slots has dtype", lambda: cache.write(k, k, slots.float())),
        (ValueError, "v_pages has shape", lambda: KVCache(pages, pages[:1])),
        (TypeError, "k_pages has dtype", lambda: KVCache(pages.int(), pages.int())),
        (ValueError, "kv_dtype is 'fp8'", lambda: KVCache.empty(1, 1, 1, 8, kv_dtype="fp8", **half)),
        (ValueError, "kv_dtype is", lambda: KVCache.empty(1, 1, 1, 8, kv_dtype=(None, "int8"), **half)),
        (ValueError, "page_size is 0", lambda: KVCache.empty(1, 0, 1, 8, **half)),
        (ValueError, "head_dim is 600", lambda: KVCache.empty(1, 1, 1, 600, **half)),
        (ValueError, "k_mean has shape", lambda: KVCache.empty(1, 1, 1, 8, k_mean=torch.zeros(8), **half)),
        (ValueError, "k_mean holds NaN", lambda: KVCache.empty(1, 1, 1, 8, k_mean=torch.zeros(1, 8) / 0, **half)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert "kv_dtype=('int8', 'int4')" in repr(cache) and isinstance(cache, tritonark.KVCache)

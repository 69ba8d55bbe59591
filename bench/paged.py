"""Times decoding and prefill on a paged KV cache in each format, on any device."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tritonark
from bench import runner
from bench.gpu_timing import gpu_seconds, serves
from bench.measure import Call, checked_errors, median_seconds
from bench.results import Entrant, Result, rows_of
from tritonark import KVCache

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
KEYS, PROMPT = 32768, 2048
FLOATS, CONTIGUOUS, SDPA = "float pages", "contiguous", "SDPA"
# Each format's name, and its error budget on Gaussian inputs.
FORMATS = {
    None: (FLOATS, 0.01),
    "int8": ("INT8", 0.015),
    ("int8", "int4"): ("INT8 and INT4", 0.11),
    "int4": ("INT4", 0.16),
}


def _sdpa(backend: SDPBackend | None, packs: bool, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """One query a head may be packed, as several queries of one head, which reads K and V once."""
    with sdpa_kernel(backend) if backend else contextlib.nullcontext():
        if packs:
            return F.scaled_dot_product_attention(q.reshape(len(q), KV_HEADS, -1, DIM), k, v).reshape(q.shape)
        return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def paged_calls(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> dict[str, Call]:
    """For [batch, head, row, channel] tensors. Pages lie in a random order."""
    (batch, _, keys, _), queries, calls = k.shape, q.shape[2], dict[str, Call]()
    with torch.device(q.device):
        table = torch.randperm(batch * keys // PAGE).int().view(batch, -1)
        slots, lengths = (table[..., None] * PAGE + torch.arange(PAGE)).flatten(1), torch.full([batch], keys).int()
        packing = () if queries == 1 else (torch.arange(batch + 1).int() * queries, queries)
    for kv_dtype, (name, _) in FORMATS.items():
        cache = KVCache.empty(table.numel(), PAGE, KV_HEADS, DIM, dtype=q.dtype, device=q.device, kv_dtype=kv_dtype)
        for each in range(batch):
            cache.write(k[each].transpose(0, 1), v[each].transpose(0, 1), slots[each])
        calls[name] = partial(
            tritonark.sageattn_paged, q.transpose(1, 2).flatten(0, 1), cache, table, lengths, *packing
        )
    return calls


def case_rows(batch: int, queries: int, keys: int, options: argparse.Namespace) -> Iterator[Result]:
    shapes = (batch, HEADS, queries, DIM), *[(batch, KV_HEADS, keys, DIM)] * 2
    q, k, v = (torch.randn(shape, device=options.device, dtype=options.dtype) for shape in shapes)
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION] if options.device == "cuda" else [None]
    peers = {
        f"{SDPA}{f' {backend.name[:5].lower()}' if backend else ''}{', packed' * packs}": partial(
            _sdpa, backend, packs, q, k, v
        )
        for backend in backends
        for packs in (False, True)[: 1 + (queries == 1)]
    }
    peers, paged = {name: call for name, call in peers.items() if serves(call)}, paged_calls(q, k, v)
    whole = {**peers, CONTIGUOUS: partial(tritonark.sageattn, q, k, v, is_causal=queries > 1, qk_dtype=None)}

    case, budgets = f"B={batch} S={queries}x{keys}", dict(FORMATS.values())
    results = [(name, call()[0]) for name, call in whole.items()]
    results += [(name, call()[:queries].transpose(0, 1)) for name, call in paged.items()]
    expected = _sdpa(None, queries == 1, *(x[:1].float() for x in (q, k, v)))[0]
    errors, calls = checked_errors(case, results, expected, lambda name: budgets.get(name, 0.01)), {**whole, **paged}
    if options.device == "cpu":
        times = median_seconds(calls, options.seconds)
    else:
        times = gpu_seconds({name: [call] for name, call in calls.items()}, options)
    entrants = [
        Entrant(
            name,
            [CONTIGUOUS] if name == FLOATS else [*peers, FLOATS],
            {},
            keys == KEYS,
            [*peers] * (name == FLOATS),
        )
        for name, _ in FORMATS.values()
    ]
    yield from rows_of(case, entrants, times, errors, {})


def paged_rows(options: argparse.Namespace) -> Iterator[Result]:
    yield (
        f"{HEADS} query heads on {KV_HEADS}, head dim {DIM}, shuffled pages of {PAGE}. "
        "Contiguous is `sageattn`, unquantized."
    )
    for case in (16, 1, KEYS), (1, 1, KEYS // 8), (1, PROMPT, PROMPT):
        yield from case_rows(*case, options)


SUITES = {"paged": paged_rows}

if __name__ == "__main__":
    runner.main(__doc__, SUITES)

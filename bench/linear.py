"""Times whole 4-bit linear and MoE calls against other libraries, on the same threads."""

from __future__ import annotations

import argparse
import copy
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tritonark
from bench import runner
from bench.measure import Call, checked_errors, median_seconds
from bench.peers import PEERS, Integers, Layer, our_weight
from bench.results import Entrant, Result, rows_of

SHAPES = ((4096, 4096), (4096, 11008), (11008, 4096))  # K, N
MIXTURES = ((32, 8, 1024, 512), (8, 2, 4096, 3584))  # experts, top k, hidden, inner
COLD_BYTES = 192 << 20  # several times a typical last-level cache
EXACT = "W4A16 float32"
OURS = {"W4A16": None, EXACT: None, "W4A8": "int8"}  # each one's act_dtype
HEADLINE_ROWS = (1, 16, 512)
BUDGETS = {"float32": 1e-5, "bfloat16": 0.005, "int8": 0.015}  # by what activations are rounded to
PEERS_HERE = {name: peer for name, peer in PEERS.items() if peer.installed}


def missing_peers() -> Iterator[str]:
    if missing := [name for name in PEERS if name not in PEERS_HERE]:
        yield f"Not compared, because not installed: {', '.join(missing)}. Install the `bench` extra."


def copies_for(nbytes: int) -> int:
    """With this many copies of a weight used in turn, each has left the cache before its next turn."""
    return max(1, -(-COLD_BYTES // nbytes))


def in_turn(functions: Iterable[Callable[..., Any]], *arguments: Any) -> Call:
    turns = itertools.cycle(list(functions))
    return lambda: next(turns)(*arguments)


def dtype_for(name: str, options: argparse.Namespace) -> torch.dtype:
    return torch.float32 if name == EXACT else options.dtype if name in OURS else PEERS[name].dtype


def precision_of(name: str, options: argparse.Namespace) -> str:
    if name in PEERS:
        return PEERS[name].precision
    return OURS[name] or ("float32" if dtype_for(name, options) == torch.float32 else "bfloat16")


def entrants_for(nbytes: float, operations: float, headline: bool, options: argparse.Namespace) -> list[Entrant]:
    """Each meets the peers' modes that are as precise or more. EXACT also shows the other float modes."""
    entrants = []
    for name in OURS:
        precision = precision_of(name, options)
        rivals = [peer for peer in PEERS if BUDGETS[PEERS[peer].precision] <= BUDGETS[precision]]
        others = [peer for peer in PEERS if PEERS[peer].precision == "bfloat16" and peer not in rivals]
        needs = {"read": nbytes, precision.replace("int8", "int4"): operations}
        entrants.append(Entrant(name, rivals, needs, headline and name != EXACT, others))
    return entrants


def timed(calls: Mapping[str, Call], rows: int, seconds: float) -> dict[str, float]:
    """Short calls run several times in a row, as in a model, so that each library's threads are awake."""
    threads = torch.get_num_threads()

    def hand_over_cores(name: str) -> None:
        """OpenMP's threads spin for some 10 ms after a call, which would slow ONNX Runtime's own threads."""
        torch.set_num_threads(1 if name.startswith("ORT") else threads)
        time.sleep(0.02)

    try:
        return median_seconds(calls, seconds, streak=max(1, 16 // rows, 3 * (rows <= 16)), before_turn=hand_over_cores)
    finally:
        torch.set_num_threads(threads)


def compared(
    case: str,
    calls: Mapping[str, Call],
    expected: torch.Tensor,
    entrants: Sequence[Entrant],
    products: int,
    options: argparse.Namespace,
) -> Iterator[Result]:
    from bench import limits

    results = ((name, call()) for name, call in calls.items())
    errors = checked_errors(case, results, expected, lambda name: products * BUDGETS[precision_of(name, options)])
    nbytes = int(entrants[0].needs["read"])
    readers = [limits.new_reader(nbytes) for _ in range(copies_for(nbytes))]
    read = limits.Probe(in_turn(reader.call for reader in readers), readers[0].amount)
    probes = limits.probes_for(*(entrant.needs for entrant in entrants), read=read)
    times = timed({**calls, **limits.calls_of(probes)}, len(expected), options.seconds)
    return rows_of(case, entrants, times, errors, limits.rates_of(probes, times))


def linear_rows(
    shapes: Sequence[tuple[int, int]], row_counts: Sequence[int], options: argparse.Namespace
) -> Iterator[Result]:
    yield from missing_peers()
    for inputs, outputs in shapes:
        integers = Integers.random(inputs, outputs, options.symmetric)
        weight, exact = our_weight(integers), integers.dequantize().double()
        count = copies_for(weight.nbytes)
        layers = {name: [peer.build(integers) for _ in range(count)] for name, peer in PEERS_HERE.items()}
        for name, act_dtype in OURS.items():
            linear = tritonark.w4a8_linear if act_dtype else tritonark.w4a16_linear
            layers[name] = [partial(linear, weight=copy.deepcopy(weight)) for _ in range(count)]
        for rows in row_counts:
            x = torch.randn(rows, inputs).bfloat16().float()
            calls = {name: in_turn(each, x.to(dtype_for(name, options))) for name, each in layers.items()}
            entrants = entrants_for(weight.nbytes, 2 * rows * exact.numel(), rows in HEADLINE_ROWS, options)
            yield from compared(f"{inputs} x {outputs}, M={rows}", calls, x.double() @ exact.T, entrants, 1, options)


def expert_loop(
    experts: Sequence[tuple[Layer, Layer]], x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    """Sorts the choices once, and calls only the experts in use."""
    order = ids.flatten().argsort(stable=True)
    tokens, counts = order // ids.shape[1], ids.flatten().bincount().tolist()
    downs = []
    for (gate_up, down), rows in zip(experts, x[tokens].split(counts), strict=False):
        if len(rows):
            gate, up = gate_up(rows).chunk(2, 1)
            downs.append(down(F.silu(gate) * up))
    scaled = torch.cat(downs) * weights.flatten()[order, None]
    return torch.zeros_like(x, dtype=scaled.dtype).index_add_(0, tokens, scaled).to(x.dtype)


def mixture_rows(experts: int, top: int, hidden: int, inner: int, options: argparse.Namespace) -> Iterator[Result]:
    shapes = ((hidden, 2 * inner), (inner, hidden))
    pairs = [[Integers.random(*shape, options.symmetric) for shape in shapes] for _ in range(experts)]
    w1, w2 = (our_weight(*stack) for stack in zip(*pairs, strict=True))
    copies = range(copies_for(w1.nbytes + w2.nbytes))
    layers = {
        name: [partial(expert_loop, [tuple(map(peer.build, pair)) for pair in pairs]) for _ in copies]
        for name, peer in PEERS_HERE.items()
    }
    for name, act_dtype in OURS.items():
        layers[name] = [tritonark.nn.Int4Experts(*copy.deepcopy((w1, w2)), act_dtype=act_dtype) for _ in copies]
    exact = [tuple(lambda x, w=w: x @ w.dequantize().double().T for w in pair) for pair in pairs]
    for tokens in (1, 256):
        x = torch.randn(tokens, hidden).bfloat16().float()
        weights, ids = torch.randn(tokens, experts).softmax(1).topk(top)
        ids[0] = torch.arange(top)  # so that a lone token's turns go through every expert of every copy
        routings = [(ids + shift) % experts for shift in range(0, experts, top)]
        calls = {}
        for name, each in layers.items():
            arguments = (x.to(dtype_for(name, options)), weights)
            calls[name] = in_turn(partial(layer, *arguments, routing) for routing in routings for layer in each)
        nbytes = (w1.nbytes + w2.nbytes) * len(ids.unique()) / experts
        entrants = entrants_for(nbytes, 6 * tokens * top * hidden * inner, True, options)
        case = f"{top} of {experts} experts of {hidden} x {inner}, M={tokens}"
        yield from compared(case, calls, expert_loop(exact, x.double(), weights, ids), entrants, 2, options)


def moe_rows(options: argparse.Namespace) -> Iterator[Result]:
    yield from missing_peers()
    for mixture in MIXTURES:
        yield from mixture_rows(*mixture, options)


SUITES = {
    "linear": partial(linear_rows, SHAPES, HEADLINE_ROWS),
    "rows": partial(linear_rows, SHAPES[:1], (2, 4, 8, 32, 128)),
    "moe": moe_rows,
}

if __name__ == "__main__":
    runner.main(__doc__, SUITES)

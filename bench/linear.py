"""Times whole 4-bit linear and MoE calls against other libraries, on the same threads. Prints Markdown tables."""

from __future__ import annotations

import argparse
import copy
import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tritonark
from bench import limits
from bench.measure import Call, median_seconds, print_row, relative_error, require_native
from bench.peers import PEERS, Integers, Layer, our_weight
from tritonark import Int4Weight

SHAPES = ((4096, 4096), (4096, 11008), (11008, 4096))  # K, N
MIXTURES = ((32, 8, 1024, 512), (8, 2, 4096, 3584))  # experts, top k, hidden, inner
OURS = {"W4A16": None, "W4A8": "int8"}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
PEERS_HERE = {name: peer for name, peer in PEERS.items() if peer.installed}


def copies_for(nbytes: int) -> int:
    """With this many copies of a weight used in turn, each has left the cache before its next turn."""
    return max(1, -(-limits.COLD_BYTES // nbytes))


def in_turn(functions: Iterable[Callable[..., Any]], *arguments: Any) -> Call:
    turns = itertools.cycle(list(functions))
    return lambda: next(turns)(*arguments)


def check(calls: Mapping[str, Call], expected: torch.Tensor, products: int = 1) -> None:
    for name, call in calls.items():
        out = call()
        rounds = name == "W4A8" or (name in PEERS and PEERS[name].quantizes)
        budget = products * (0.015 if rounds else 1e-5 if out.dtype == torch.float32 and "bf16" not in name else 0.005)
        if not (error := relative_error(out, expected)) <= budget:
            raise SystemExit(f"{name} is off by {error:.3g}, over its budget of {budget}")


def compared(times: Mapping[str, float]) -> list[str]:
    """W4A16 meets the peers' float modes, and W4A8 all their modes."""
    cells = []
    for ours, act_dtype in OURS.items():
        rival = min((name for name, peer in PEERS_HERE.items() if act_dtype or not peer.quantizes), key=times.get)
        cells += [f"{times[ours] * 1e3:.3g}", f"{times[rival] / times[ours]:.2f}x {rival}"]
    return cells


COLUMNS = [f"{ours}{what}" for ours in OURS for what in (", ms", " over the fastest peer")]


def print_linear(shapes: Sequence[tuple[int, int]], row_counts: Sequence[int], options: argparse.Namespace) -> None:
    print_row("K x N", "M", *COLUMNS, "W4A8's share of read bandwidth", header=True)
    for inputs, outputs in shapes:
        integers = Integers.random(inputs, outputs, options.symmetric)
        weight, exact = our_weight(integers), integers.dequantize().double()
        count = copies_for(weight.nbytes)
        layers = {name: [peer.build(integers) for _ in range(count)] for name, peer in PEERS_HERE.items()}
        for name, linear in zip(OURS, (tritonark.w4a16_linear, tritonark.w4a8_linear), strict=True):
            layers[name] = [partial(linear, weight=copy.deepcopy(weight)) for _ in range(count)]
        reads = [limits.reader(weight.nbytes) for _ in range(count)]
        for rows in row_counts:
            x = torch.randn(rows, inputs).bfloat16().float()
            calls = {name: in_turn(each, x.to(dtype_for(name, options))) for name, each in layers.items()}
            check(calls, x.double() @ exact.T)
            times = timed({**calls, "read": in_turn(reads)}, rows, options.seconds)
            share = f"{times['read'] / times['W4A8']:.0%} of {weight.nbytes / times['read'] / 1e9:.0f} GB/s"
            print_row(f"{inputs} x {outputs}", rows, *compared(times), share if rows == 1 else "")


def dtype_for(name: str, options: argparse.Namespace) -> torch.dtype:
    return DTYPES[options.dtype] if name in OURS else PEERS[name].dtype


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


def print_mixture(experts: int, top: int, hidden: int, inner: int, options: argparse.Namespace) -> None:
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
        check(calls, expert_loop(exact, x.double(), weights, ids), products=2)
        print_row(f"{experts}, {top}, {hidden} x {inner}", tokens, *compared(timed(calls, tokens, options.seconds)))


def print_moe(options: argparse.Namespace) -> None:
    print_row("Experts, top, hidden x inner", "Tokens", *COLUMNS, header=True)
    for mixture in MIXTURES:
        print_mixture(*mixture, options)


def print_tiny(options: argparse.Namespace) -> None:
    weight, x = Int4Weight.quantize(torch.randn(64, 128)), torch.randn(1, 128).to(DTYPES[options.dtype])
    bias = torch.randn(64)
    calls = {
        "a plain `kernel[grid](...)` launch": limits.plain_launch(),
        "`w4a16_linear`": partial(tritonark.w4a16_linear, x, weight),
        "`w4a8_linear`": partial(tritonark.w4a8_linear, x, weight),
        "`w4a8_linear` with a bias": partial(tritonark.w4a8_linear, x, weight, bias),
        "`Int4Linear`, W4A8": partial(tritonark.nn.Int4Linear(weight, act_dtype="int8"), x),
    }
    print_row("K = 128, N = 64, M = 1", "µs", header=True)
    for name, seconds in median_seconds(calls, min(options.seconds, 5), streak=100).items():
        print_row(name, f"{seconds * 1e6:.1f}")


SUITES = {
    "linear": partial(print_linear, SHAPES, (1, 16, 512)),
    "rows": partial(print_linear, SHAPES[:1], (2, 4, 8, 12, 13, 32, 96, 97)),
    "moe": print_moe,
    "tiny": print_tiny,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="may be repeated; the default is all")
    parser.add_argument("--seconds", type=float, default=30, help="least time to spend on each case")
    parser.add_argument("--dtype", choices=DTYPES, default="float32", help="of tritonark's inputs")
    parser.add_argument("--symmetric", action="store_true", help="make every zero point 8, which some peers exploit")
    options = parser.parse_args()
    print(require_native())
    if missing := [name for name in PEERS if name not in PEERS_HERE]:
        print(f"Not compared, because not installed: {', '.join(missing)}. Install the `bench` extra.")
    torch.manual_seed(0)
    for name in options.suite or SUITES:
        print(f"\n{name}\n")
        SUITES[name](options)


if __name__ == "__main__":
    main()

"""One gloo rank of test_distributed.py. Its arguments are FOLDER RANK WORLD_SIZE FIRST_MEMBER.

The ranks from FIRST_MEMBER on form the group. Each saves what it got, or the error, under the case's name.
"""

import datetime
import json
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from tests.attention import oracle
from tests.linear.oracle import Truth
from tritonark import Int4Weight, distributed
from tritonark.distributed import ColumnParallelLinear, RowParallelLinear, ring_attention
from tritonark.kernels.cpu import _config

# qk_dtype, dtype, layout, is_causal, and the queries and keys on each of three ranks.
RINGS = {
    "unquantized": (None, torch.float32, "HND", False, [40, 1, 70], [33, 90, 5]),
    "unquantized causal": (None, torch.float32, "NHD", True, [50, 70, 33], [50, 70, 33]),
    "a rank without keys": (None, torch.float32, "HND", False, [20, 20, 0], [0, 50, 20]),
    "causal, a rank without rows": (None, torch.float32, "HND", True, [40, 0, 30], [40, 0, 30]),
    "int8": ("int8", torch.float16, "NHD", False, [64, 64, 64], [100, 100, 100]),
    "int8 causal": ("int8", torch.float32, "HND", True, [80, 80, 80], [80, 80, 80]),
    "int4 causal": ("int4", torch.float32, "HND", True, [80, 80, 80], [80, 80, 80]),
}
LINEARS = [(None, torch.float32), (None, torch.bfloat16), ("int8", torch.float32), ("int8", torch.float16)]


def ring_inputs(name, ranks):
    _, dtype, _, _, queries, keys = RINGS[name]
    torch.manual_seed(0)
    q, k, v = oracle.random_qkv(sum(queries[:ranks]), sum(keys[:ranks]), batch=2, heads=4, kv_heads=2, value_dim=32)
    return q.to(dtype), (k + 3 * torch.randn(64)).to(dtype), v.to(dtype)


def linear_inputs(dtype):
    torch.manual_seed(0)
    return torch.randn(2, 3, 384).to(dtype), Truth.random(120, 384, group_size=64), torch.randn(120)


def cancelling_inputs(ranks):
    """The first two ranks' sums overflow float16, though the whole sum is small."""
    x = torch.zeros(1, ranks, 128, dtype=torch.float16)
    x[0, 0], x[0, 1], x[0, 1, 0] = 1024, -1024, -1023
    return x.flatten(1), Int4Weight.quantize(torch.full((32, 128 * ranks), 15.0))


def results(group, rank, ranks):
    for name, (qk_dtype, _, layout, is_causal, queries, keys) in RINGS.items():
        pairs = zip(ring_inputs(name, ranks), (queries, keys, keys), strict=True)
        own = [x.split(lengths[:ranks], 2)[rank].transpose(1, 2 if layout == "NHD" else 1) for x, lengths in pairs]
        out, lse = ring_attention(*own, layout, is_causal, 0.1, True, qk_dtype=qk_dtype, group=group)
        yield from ((name, out.transpose(1, 2 if layout == "NHD" else 1)), (f"{name} lse", lse))
    with mock.patch.object(distributed, "sageattn", wraps=distributed.sageattn) as spy:
        ring_attention(*torch.randn(3, 1, 1, 40, 64), is_causal=True, qk_dtype=None, group=group)
    sizes = [(q.shape[2], k.shape[2], causal) for (q, k, _, _, causal, *_), _ in spy.call_args_list]
    yield "scores", torch.tensor(sum(m * (m + 1) // 2 if causal else m * n for m, n, causal in sizes))
    for act_dtype, dtype in LINEARS:
        x, truth, bias = linear_inputs(dtype)
        whole, options, case = (truth.weight(), bias), {"group": group, "act_dtype": act_dtype}, (act_dtype, dtype)
        yield f"column {case}", ColumnParallelLinear(*whole, parts=2, **options)(x)
        yield f"gathered {case}", ColumnParallelLinear(*whole, parts=2, gather_output=True, **options)(x)
        yield f"row {case}", RowParallelLinear(*whole, **options)(x.chunk(ranks, -1)[rank])
    x, weight = cancelling_inputs(ranks)
    yield "cancelling", RowParallelLinear(weight, group=group)(x.chunk(ranks, -1)[rank])
    if group is None:  # compiling on every rank is slow, so the smaller run does it alone
        yield from compiled(rank, ranks)


def compiled(rank, ranks):
    x, truth, bias = linear_inputs(torch.float32)
    for name, layer, share in [
        ("row", RowParallelLinear(truth.weight(), bias), x.chunk(ranks, -1)[rank]),
        ("gathered", ColumnParallelLinear(truth.weight(), bias, parts=2, gather_output=True), x),
    ]:
        with torch.no_grad():
            out = torch.compile(layer, fullgraph=True, backend="aot_eager")(share)
        yield f"compiled {name}", out


def errors(group, rank, ranks):
    x, truth, bias = linear_inputs(torch.float32)
    q, weight, share = torch.randn(1, 2, 20, 64), truth.weight(), x.chunk(ranks, -1)[rank].clone().requires_grad_()
    gathering = ColumnParallelLinear(weight, group=group, gather_output=True)
    for name, call in {
        "dtypes": lambda: ring_attention(*[q.half() if rank else q] * 3, group=group),
        "heads": lambda: ring_attention(q, *[q[:, : 1 + bool(rank)]] * 2, group=group),
        "causality": lambda: ring_attention(q, q, q, is_causal=rank == 0, group=group),
        "lengths": lambda: ring_attention(q[:, :, rank:], q, q, is_causal=True, group=group),
        "qk_dtype": lambda: ring_attention(q, q, q, qk_dtype="int2", group=group),
        "group": lambda: ring_attention(q, q, q, group=[0, 1]),
        "parts": lambda: ColumnParallelLinear(weight, group=group, parts=7),
        "bias": lambda: ColumnParallelLinear(weight, bias[: 120 // ranks], group=group),
        "whole input": lambda: RowParallelLinear(weight, group=group)(x),
        "row backward": lambda: RowParallelLinear(weight, group=group)(share).sum().backward(),
        "gathered backward": lambda: gathering(x.clone().requires_grad_()).sum().backward(),
        "ring backward": lambda: ring_attention(q, q.clone().requires_grad_(), q, group=group).sum().backward(),
    }.items():
        try:
            call()
        except (TypeError, ValueError, RuntimeError) as error:
            yield name, f"{type(error).__name__}: {error}"


def main():
    folder, (rank, world_size, first) = Path(sys.argv[1]), map(int, sys.argv[2:])
    torch.set_num_threads(1)
    _config._SCORES_PER_ROW = 0  # so that short shards are quantized too
    store, timeout = dist.FileStore(str(folder / "store"), world_size), datetime.timedelta(minutes=10)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size, timeout=timeout)
    group = dist.new_group(list(range(first, world_size)), timeout) if first else None
    if rank >= first:
        place = group, rank - first, world_size - first
        (folder / f"{rank - first}.json").write_text(json.dumps(dict(errors(*place))), encoding="utf-8")
        save_file({name: x.contiguous() for name, x in results(*place)}, folder / f"{rank - first}.safetensors")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

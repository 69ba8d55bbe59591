"""What the tuner tries on a CPU. Tile sizes are run-time arguments here, so a candidate seldom needs a compile."""

from __future__ import annotations

import importlib.metadata

import torch

from tritonark.backends._cpu import host_name
from tritonark.backends._isa import Isa
from tritonark.common._sizes import ceil_div, power_of_two
from tritonark.kernels._space import (
    DEFAULT,
    REFERENCE_TILE,
    Machine,
    Settings,
    Shape,
    distinct,
    grid,
    source_digest,
)
from tritonark.kernels.cpu._config import ATTENTION_SETTINGS, LINEAR_SETTINGS, check_settings

_ALWAYS_STREAM = LINEAR_SETTINGS["stream_rows"][-1]

# A stand-in keeps at least this much for each thread, and no more than these lengths.
_SCORES, _QUERIES, _PRODUCTS, _OUTPUTS = 1 << 25, 1 << 13, 1 << 32, 1 << 10
_LONGEST_SEQUENCE, _MOST_ROWS = 8192, 2048
_ROWS_PER_READ = 16  # reading a weight from memory takes about as long as multiplying it this often


class CpuSpace:
    compiles_configs = False

    def __init__(self, isa: Isa) -> None:
        self._isa = isa
        self._triton = f"fbtriton {importlib.metadata.version('fbtriton')}"

    def machine(self) -> Machine:
        device, source = f"{host_name()} {self._isa.name}", source_digest("cpu")
        return Machine("triton-cpu", device, torch.get_num_threads(), self._triton, source)

    def bucket(self, shape: Shape) -> Shape:
        if shape.op == "attention":
            return shape.bucket()
        return shape.bucket()._replace(scale_dtype=shape.dtype, act_order=False)  # neither reaches the inner loops

    def check(self, op: str, settings: Settings) -> None:
        check_settings(settings, ATTENTION_SETTINGS if op == "attention" else LINEAR_SETTINGS)

    def candidates(self, shape: Shape) -> list[Settings]:
        if shape.op == "attention":
            return [] if shape.decodes else distinct(self._attention(shape))
        return distinct(self._linear(shape))

    def _attention(self, shape: Shape) -> list[Settings]:
        heights = _up_to(shape.seq, (512, 1024, 256, 2048, 128, 64))
        float32_pv = [{"bfloat16_pv": 0}] if self._isa.vnni else []
        return [REFERENCE_TILE, DEFAULT, *grid(block_n=(64, 128, 96, 256, 32), block_m=heights), *float32_pv]

    def _linear(self, shape: Shape) -> list[Settings]:
        if shape.op == "moe":  # experts get unequal numbers of rows, so the threshold itself matters
            streaming = grid(stream_rows=(*_up_to(min(4 * shape.rows, shape.tokens), (2, 4, 8, 16, 32, 96)), 0))
        else:
            streaming = grid(stream_rows=(_ALWAYS_STREAM, 0) if shape.rows <= 256 else ())
        float32 = [{"bfloat16": 0}] if self._isa.bf16 and shape.dtype == "bfloat16" and not shape.act_dtype else []
        if shape.rows <= 4:
            return [DEFAULT, *streaming, *float32]
        heights = _up_to(max(shape.rows, 64), (256, 512, 128, 1024, 64))
        as_gemm = {"stream_rows": 0} if shape.op == "linear" else {}
        tiles = [{**as_gemm, **tile} for tile in grid(block_n=(128, 256, 64, 512, 32), block_m=heights)]
        return [DEFAULT, *streaming, *tiles, *float32]

    def stand_in(self, shape: Shape) -> Shape:
        """Heads, outputs and experts are worked through one after another, so a few tell as much as all."""
        threads = torch.get_num_threads()
        if shape.op == "attention":
            return _fewer_heads(shape, threads)
        if shape.op == "moe":
            return _fewer_experts(shape, threads)
        tokens = min(shape.tokens, _MOST_ROWS)
        enough = max(_PRODUCTS // (max(tokens, _ROWS_PER_READ) * shape.in_features), _OUTPUTS) * threads
        return shape._replace(tokens=tokens, out_features=min(shape.out_features, power_of_two(enough)))


def _up_to(size: int, sizes: tuple[int, ...]) -> list[int]:
    """Larger ones would all do the same."""
    return [each for each in sizes if each <= max(power_of_two(size), min(sizes))]


def _fewer_heads(shape: Shape, threads: int) -> Shape:
    seq, kv_seq = min(shape.seq, _LONGEST_SEQUENCE), min(shape.kv_seq, _LONGEST_SEQUENCE)
    enough = ceil_div(max(_SCORES // kv_seq, _QUERIES) * threads, seq * (_ROWS_PER_READ if shape.decodes else 1))
    group = shape.heads // shape.kv_heads
    group = group if shape.decodes else min(group, enough)
    kv_heads = min(shape.kv_heads, ceil_div(enough, group))
    batch = min(shape.batch, ceil_div(enough, group * kv_heads))
    return shape._replace(batch=batch, heads=group * kv_heads, kv_heads=kv_heads, seq=seq, kv_seq=kv_seq)


def _fewer_experts(shape: Shape, threads: int) -> Shape:
    rows = min(shape.rows, _MOST_ROWS)
    enough = ceil_div(_PRODUCTS * threads, 3 * shape.hidden * shape.intermediate * max(rows, _ROWS_PER_READ))
    experts = min(shape.experts, max(enough, 2 * shape.top_k))
    tokens = min(ceil_div(shape.tokens * experts, shape.experts), ceil_div(rows * experts, shape.top_k))
    return shape._replace(tokens=tokens, experts=experts)

"""Groups the tokens' choices of experts into rows, and the rows into tiles."""

from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import smallest
from tritonark.kernels._buffers import Buffer
from tritonark.kernels._plan import Plan
from tritonark.kernels.gpu._launch import Kernel

_STEP = tl.constexpr(1024)


class Routes(NamedTuple):
    ids: tl.tensor
    rows: tl.tensor
    top: tl.tensor
    experts: tl.tensor


def tile_count(choices: int, experts: int, block_m: int) -> int:
    """`_first_tile` after the last expert."""
    return smallest(choices, choices // block_m + experts)


@triton.jit
def _first_tile(before: tl.tensor, expert: tl.tensor, block_m: tl.tensor) -> tl.tensor:
    """Either term leaves room for the tiles of all earlier experts, however their `before` choices are shared."""
    return tl.minimum(before, before // block_m + expert)


@triton.jit
def route_of(routes: Routes, choice: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The expert and the row, which is -1 if there is no such expert."""
    expert = tl.load(routes.ids + choice).to(tl.int64)
    return expert, tl.load(routes.rows + choice, (expert >= 0) & (expert < routes.experts), -1).to(tl.int64)


@Kernel
@triton.jit
def _route(
    routes: Routes, choices: tl.tensor, block_m: tl.tensor, tiles: tl.tensor, tile_total: tl.tensor, META: tl.constexpr
) -> None:
    """Counting sort of the choices by expert, padded to whole tiles. A program takes an expert.

    routes.ids: [token * top], each choice's expert
    routes.rows: int32 [token * top], each choice's row, if its expert exists. Each expert starts a new tile
    tiles: see `gemm`. There is room for any routing, so some are empty
    """
    expert, lane = tl.program_id(0), tl.arange(0, _STEP)
    earlier = tl.zeros([_STEP], tl.int32)
    for first in range(0, choices, _STEP):
        ids = tl.load(routes.ids + first + lane, first + lane < choices, -1)
        earlier += ((ids >= 0) & (ids < expert)).to(tl.int32)
    before = tl.sum(earlier)
    first_tile = _first_tile(before, expert, block_m)

    count = tl.zeros([], tl.int32)
    for first in range(0, choices, _STEP):
        own = tl.load(routes.ids + first + lane, first + lane < choices, -1) == expert
        tl.store(routes.rows + first + lane, first_tile * block_m + count + tl.cumsum(own.to(tl.int32)) - 1, own)
        count += tl.sum(own.to(tl.int32))

    end_tile = tl.where(expert == routes.experts - 1, tile_total, _first_tile(before + count, expert + 1, block_m))
    for first in range(first_tile, end_tile, _STEP):
        tile = first + lane
        tl.store(tiles + 2 * tile, expert, tile < end_tile)
        tl.store(tiles + 2 * tile + 1, tl.minimum(count - (tile - first_tile) * block_m, block_m), tile < end_tile)


def launch_routing(plan: Plan, ids: Buffer, experts: int, block_m: int, gpu: Gpu) -> tuple[Routes, Buffer]:
    routes = Routes(plan.contiguous(ids), plan.empty(ids.numel(), dtype=torch.int32), ids.shape[1], experts)
    tiles = plan.empty(tile_count(ids.numel(), experts, block_m), 2, dtype=torch.int32)
    _route.on(gpu, None).launch(plan, experts, routes, ids.numel(), block_m, tiles, tiles.shape[0])
    return routes, tiles

"""The tiles of linear layers. Hopper's are measured, and Intel's chosen to spill least. The rest only fit."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import ceil_div, largest, round_up, smallest
from tritonark.kernels.gpu._config import COMMON_SETTINGS, FLAG, INTEL_THREADS, is_like_hopper
from tritonark.weights._k_tiles import K_TILE, UNITS
from tritonark.weights._packed import PackedWeight

MOST_SPLITS = 8
PRESCALES_ABOVE = 96  # rows
UNPACKS_ONCE_FROM = 256  # rows
STRIP_ROWS = 128  # whose products fit NVIDIA's registers beside the sums of two such strips
_FULL = 0.7  # programs for each processor
_SETTINGS = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (32, 64, 128, 256),
    "depth": (32, 64, 128),
    "splits": tuple(range(1, MOST_SPLITS + 1)),
    **COMMON_SETTINGS,
    "prescale": FLAG,
    "gemv": FLAG,
    "unpack_once": FLAG,
}


class LinearConfig(NamedTuple):
    block_m: int  # rows in a tile
    block_n: int  # outputs in a tile
    warps: int
    stages: int
    splits: int = 1  # programs that share a tile's inputs
    depth: int = K_TILE  # the most inputs in one dot
    registers: int = 0
    descriptors: int = 0
    prescale: int = 0  # 1 rounds scaled weights to x's dtype, if that is the scales' own
    gemv: int = 0  # 1 takes one row through linear/_gemv.py
    unpack_once: int = 0  # 1 takes a linear layer through linear/_dense.py


def linear_settings(gpu: Gpu) -> Mapping[str, tuple[int, ...]]:
    return _SETTINGS if gpu.intel else {**_SETTINGS, "block_m": (8, *_SETTINGS["block_m"])}


def linear_config(
    choices: int, weight: PackedWeight, dtype: torch.dtype, prescales: bool, settings: Mapping[str, int], gpu: Gpu
) -> LinearConfig:
    """For `choices` rows in `dtype`, shared among the weight's experts. `prescales` is whether they allow that."""
    used = smallest(choices, weight.format.experts)
    rows = ceil_div(choices, used)
    prescales = prescales and bool(settings.get("prescale", 1))

    def tiles(config: LinearConfig) -> int:
        return used * ceil_div(rows, config.block_m) * ceil_div(weight.format.outputs, config.block_n)

    def fills(config: LinearConfig) -> bool:
        if config.block_m > STRIP_ROWS and not config.prescale:
            chosen = settings.get("block_m")
            return chosen > STRIP_ROWS if chosen else _fills_waves(config, rows, weight, gpu)
        return tiles(config) >= math.ceil(_FULL * gpu.processors)

    if gpu.intel:
        *larger, least = [_intel_linear(rows, dtype, gpu)]
    else:  # experts get uneven shares, and each further tile reads their weights again
        *larger, least = _nvidia_linear(rows, smallest(choices, 2 * rows), dtype, prescales, gpu)
    config = next(filter(fills, larger), least)._replace(**settings)
    if "splits" in settings or (config.prescale and fills(config)):
        return config
    return _filling(config, tiles(config), weight, gpu)


def _fills_waves(config: LinearConfig, rows: int, weight: PackedWeight, gpu: Gpu) -> bool:
    """Tiles in strips run two to a processor. They save a tenth, which idle processors or padded rows soon outweigh."""
    columns = ceil_div(weight.format.outputs, config.block_n)
    room = round_up(ceil_div(rows, config.block_m) * columns, 2 * gpu.processors) * config.block_m
    return weight.format.experts == 1 and bool(5 * rows * columns >= 4 * room)


def _filling(config: LinearConfig, tiles: int, weight: PackedWeight, gpu: Gpu) -> LinearConfig:
    """With K split until there are programs enough."""
    wanted = gpu.processors * (INTEL_THREADS if gpu.intel else 8) // config.warps
    most = min(MOST_SPLITS, weight.format.slots // ((8 if config.prescale else 4) * K_TILE))
    return config._replace(splits=largest(1, smallest(wanted // tiles, most)))


def gemv_config(weight: PackedWeight, settings: Mapping[str, int], gpu: Gpu) -> LinearConfig | None:
    """For one row, if it is to skip the matrix units."""
    if not settings.get("gemv", gpu.intel and "block_m" not in settings):
        return None
    config = LinearConfig(1, 64, 4, 1, registers=256 * gpu.intel)._replace(**settings)._replace(block_m=1)
    tiles = ceil_div(weight.format.outputs, config.block_n)
    return config if "splits" in settings else _filling(config, tiles, weight, gpu)


def dense_config(rows: int, dtype: torch.dtype, settings: Mapping[str, int], gpu: Gpu) -> LinearConfig | None:
    """For a linear layer, if its weights are to be unpacked once. An Intel warp takes 32 outputs of 32 rows, or 16."""
    usual = gpu.intel and gpu.matrix_units and rows >= UNPACKS_ONCE_FROM and not settings.keys() & {"splits", "depth"}
    if dtype == torch.float32 or not settings.get("unpack_once", usual):
        return None
    block_m = 128 if dtype == torch.int8 else 256  # rows have scales too, which take registers
    tile = LinearConfig(block_m, 128, 32, 2, registers=256, descriptors=1) if gpu.intel else LinearConfig(64, 64, 4, 2)
    return tile._replace(**settings)._replace(splits=1)


def _intel_linear(rows: int, dtype: torch.dtype, gpu: Gpu) -> LinearConfig:
    """Warps lie along the outputs, so that none unpacks another's weights."""
    if not gpu.matrix_units:
        return LinearConfig(16 if rows <= 16 else 32, 32, 8, 1, depth=UNITS, registers=256)
    block_m = 16 if rows <= 16 or dtype == torch.float32 else 32 if rows <= 32 else 64
    return LinearConfig(block_m, 128, 16, 2, depth=UNITS, registers=256, descriptors=1)


def _nvidia_linear(rows: int, most_rows: int, dtype: torch.dtype, prescales: bool, gpu: Gpu) -> list[LinearConfig]:
    """Largest first. The first whose tiles fill the GPU is best."""
    if dtype == torch.float32:
        return [LinearConfig(16 if rows <= 16 else 64, 64, 4, 2, depth=UNITS)]
    if most_rows <= 8:  # two warps use the older matrix instructions, which wait less
        return [LinearConfig(8, 64, 2, 4)]
    if rows <= 16:
        return [LinearConfig(16, 64, 2, 4, depth=K_TILE if dtype == torch.int8 else UNITS)]
    if rows <= PRESCALES_ABOVE or not is_like_hopper(gpu):
        return [LinearConfig(32 if rows <= 32 else 64, 128, 4, 4 if is_like_hopper(gpu) else 3)]
    if dtype == torch.int8:
        return [LinearConfig(256, 64, 4, 3, descriptors=1), LinearConfig(128, 64, 4, 3, registers=168, descriptors=1)]
    if not prescales:  # which needs a second set of sums
        return [LinearConfig(64, 128, 4, 4, descriptors=1)]
    tall = [(256, 128, 8)] if rows > 384 or 128 < rows <= 256 else []
    return [LinearConfig(*tile, 3, descriptors=1, prescale=1) for tile in (*tall, (128, 128, 4), (128, 64, 4))]

"""Attention's tiles. Hopper's are measured, and Intel's chosen to spill least. The rest only fit."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import largest, power_of_two, smallest
from tritonark.kernels.gpu._config import COMMON_SETTINGS, FLAG, INTEL_THREADS, is_like_hopper
from tritonark.kernels.gpu._launch import Options

MOST_PREFILL_SPLITS, MOST_DECODE_SPLITS = 16, 64
WIDE_ABOVE = 256  # channels of a head: see attention/_scores.py
_SETTINGS = {
    "block_m": (64, 128, 256),
    "block_n": (32, 64, 128, 256),
    "step": (32, 64, 128, 256),
    **COMMON_SETTINGS,
    "fixed_max": FLAG,
    "quick": FLAG,  # another name for fixed_max
    "splits": tuple(range(1, MOST_PREFILL_SPLITS + 1)),
    "bfloat16_pv": FLAG,
    "decode_block_n": (16, 32, 64, 128),
    "decode_warps": COMMON_SETTINGS["warps"],
    "decode_stages": COMMON_SETTINGS["stages"],
    "decode_programs": tuple(range(1, INTEL_THREADS + 1)),
}


class AttentionConfig(NamedTuple):
    block_m: int  # queries in a tile
    block_n: int  # keys in a tile
    warps: int
    stages: int
    step: int = 256  # the most keys in one step of softmax
    registers: int = 0
    descriptors: int = 0
    fixed_max: int = 1  # 0 tracks each row's maximum through all its keys
    programs: int = 2  # decoding splits the keys until each processor has this many
    depth: int = 0  # wide heads: the most elements of Q and K in one piece, or 0 to hold Q's tile

    @property
    def options(self) -> Options:
        return Options(self.warps, self.stages, self.registers)


# Triton unrolls a dot into multiply-adds there, and has no block reads.
_WITHOUT_MATRIX_UNITS = AttentionConfig(32, 16, 8, 1, registers=256, fixed_max=0)


class Shape(NamedTuple):
    """What attention's tiles depend on."""

    key_bytes: int  # of a padded row of K, unpacked, so that S4 and S8 sum in the same order
    value_bytes: int  # this and the next two are of one slice
    value_dim: int
    out_bytes: int  # of a padded row
    float32: bool  # some product is
    masked: bool
    mask_bytes: int  # of an element, if the mask differs between queries
    wide: bool  # Q and K are
    int8_pv: bool
    corrected: bool  # scores have INT4's correction
    block: tuple[int, int] | None  # of a block mask


def slice_channels(dim: int, dtype: torch.dtype, gpu: Gpu) -> int:
    """Of a V of `dim` channels in `dtype`, those that one program sums. Bytes need a second set of sums."""
    if dtype == torch.int8 or (dim > WIDE_ABOVE and (gpu.intel or dtype.itemsize != 2)):
        return min(power_of_two(dim, 32), 128)
    return min(power_of_two(dim, 32), WIDE_ABOVE)


def may_split(gpu: Gpu) -> bool:
    """Of prefill's keys. Intel's few cores are soon filled, and its parts would overfill shared memory."""
    return not gpu.intel


def attention_settings(gpu: Gpu) -> Mapping[str, tuple[int, ...]]:
    own = {"splits": (1,), "step": (16, *_SETTINGS["step"])} if gpu.intel else {}
    return {**_SETTINGS, **own, "int4_mma": FLAG if gpu.int4_mma else (0,)}


def prefill_config(shape: Shape, settings: Mapping[str, int], gpu: Gpu) -> AttentionConfig:
    """The default, overridden by the user's checked `settings`."""
    config = _intel_prefill(shape, gpu) if gpu.intel else _nvidia_prefill(shape, gpu)
    if "block_m" in settings:
        config = config._replace(warps=min(config.warps * settings["block_m"] // config.block_m, 32))
    config = config._replace(fixed_max=settings.get("quick", config.fixed_max))
    config = config._replace(**{key: value for key, value in settings.items() if key in config._fields})
    if shape.int8_pv:  # the least depth of a product of integers
        config = config._replace(block_n=max(config.block_n, 32), step=max(config.step, 32))
    return _within(config, shape.block) if shape.block else config


def _within(config: AttentionConfig, block: tuple[int, int]) -> AttentionConfig:
    """With tiles that divide a block mask's blocks."""
    block_m, block_n = math.gcd(config.block_m, block[0]), math.gcd(config.block_n, block[1])
    warps = max(config.warps * block_m // config.block_m, min(config.warps, 4))
    return config._replace(block_m=block_m, block_n=block_n, warps=warps)


def prefill_splits(tiles: int, keys: int, settings: Mapping[str, int], gpu: Gpu) -> int:
    """Among how many programs each tile of queries shares its keys."""
    room = 2 * gpu.processors // tiles if may_split(gpu) else 1
    least_keys = largest(512, 16 * tiles)  # that repay combining so many rows
    return settings.get("splits", largest(smallest(room, keys // least_keys, MOST_PREFILL_SPLITS), 1))


def _intel_prefill(shape: Shape, gpu: Gpu) -> AttentionConfig:
    """The reference tile, in halves or quarters. A warp has registers for 8 queries, and for 32 keys at the most."""
    if not gpu.matrix_units:
        return _WITHOUT_MATRIX_UNITS._replace(depth=32 * shape.wide)
    if shape.wide:
        block_m = 64 if shape.float32 else 128
        return AttentionConfig(block_m, 32, block_m // 8, 2, 16, 256, descriptors=1, fixed_max=0, depth=64)
    large = shape.float32 or shape.value_dim > 128 or shape.key_bytes > 256
    block_m, block_n = (128, 32) if large or shape.key_bytes > 128 or shape.mask_bytes else (256, 64)
    block_m = min(block_m, gpu.shared_bytes // 2 // shape.out_bytes)  # the output may pass through shared memory
    block_m = power_of_two(block_m + 1) // 2
    step = 16 if large or (shape.masked and shape.value_dim > 64) else 32
    if shape.int8_pv:  # each step converts all its sums
        step = block_n
    return AttentionConfig(block_m, block_n, block_m // 8, 2, step=step, registers=256, descriptors=1)


def _nvidia_prefill(shape: Shape, gpu: Gpu) -> AttentionConfig:
    """On Hopper, two programs of one warp group share a multiprocessor, so one's softmax overlaps the other's dots."""
    row_bytes = shape.key_bytes + shape.value_bytes + 64 * shape.mask_bytes
    if shape.wide:
        return _nvidia_wide(shape, gpu)
    if shape.float32:
        return (
            AttentionConfig(64, 32, 4, 1, fixed_max=0)
            if row_bytes <= 1024
            else AttentionConfig(32, 32, 2, 1, fixed_max=0)
        )
    if not is_like_hopper(gpu):
        small = row_bytes <= 384 and shape.value_dim <= 128 and not shape.mask_bytes
        return AttentionConfig(128, 64, 8, 2) if small else AttentionConfig(64, 32, 4, 2)
    block_n = 128 if row_bytes <= 384 and shape.value_dim <= 128 and not shape.mask_bytes else 64
    if block_n == 128 and shape.block and shape.block[1] % 128:  # three or four programs make up for short tiles
        registers = 0 if shape.value_bytes == shape.value_dim else 128 if shape.value_dim <= 64 else 168
        return AttentionConfig(64, 64, 4, 2 if registers else 3, registers=registers, descriptors=1)
    if block_n == 128 and shape.corrected and shape.value_dim <= 64:  # a third program hides the longer softmax
        return AttentionConfig(64, block_n, 4, 2, registers=168, descriptors=1)
    return AttentionConfig(64, block_n, 4, 3 if block_n * row_bytes <= 32 << 10 else 2, descriptors=1)


def _nvidia_wide(shape: Shape, gpu: Gpu) -> AttentionConfig:
    """Hopper's dots read Q from shared memory, where it can stay. The others' would hold it in registers."""
    if shape.float32:
        return AttentionConfig(64, 32, 4, 2, fixed_max=0, depth=32)
    if not is_like_hopper(gpu):
        return AttentionConfig(64, 64, 4, 2, fixed_max=0, depth=64)
    if shape.key_bytes <= 576 and not shape.mask_bytes:
        return AttentionConfig(128, 64, 8, 2, descriptors=1)
    return AttentionConfig(64, 32, 4, 2, descriptors=1)


def decode_config(shape: Shape, rows: int, settings: Mapping[str, int], gpu: Gpu) -> AttentionConfig:
    """The default, overridden by the user's checked `settings`."""
    own = {key.removeprefix("decode_"): value for key, value in settings.items() if key.startswith("decode_")}
    config = _default_decode(shape, rows, gpu)._replace(depth=64 * shape.wide, **own)
    return config._replace(block_n=math.gcd(config.block_n, shape.block[1])) if shape.block else config


def _intel_decode(shape: Shape, rows: int) -> AttentionConfig:
    """A warp takes 8 rows, and any further warp would repeat its work. So splits of the keys fill a core's threads."""
    warps = 1 if rows <= 8 else 2 if rows <= 16 or shape.float32 or shape.value_dim > 128 else 8
    programs = INTEL_THREADS // warps
    return AttentionConfig(8 * warps, 16, warps, 2, registers=256, descriptors=1, fixed_max=0, programs=programs)


def _default_decode(shape: Shape, rows: int, gpu: Gpu) -> AttentionConfig:
    row_bytes = shape.key_bytes + shape.value_bytes
    block_m = 16 if rows <= 16 or shape.float32 or row_bytes > 512 else 64
    if gpu.intel:
        return (
            _intel_decode(shape, rows) if gpu.matrix_units else _WITHOUT_MATRIX_UNITS._replace(block_m=16, programs=4)
        )
    if shape.float32:
        return AttentionConfig(block_m, 32 if row_bytes <= 1024 else 16, 4, 2, fixed_max=0)
    return AttentionConfig(block_m, 64 if row_bytes <= 512 else 32, 4, 3 if is_like_hopper(gpu) else 2, fixed_max=0)

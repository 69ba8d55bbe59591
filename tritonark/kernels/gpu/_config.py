"""Tile settings of the GPU kernels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import torch

from tritonark._gpus import Gpu
from tritonark.kernels.gpu._launch import Options, ceil_div, power_of_two
from tritonark.weights._panels import Panels


class AttentionConfig(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    steps: int = 1
    registers: int = 0
    descriptors: int = 0
    fast: int = 0
    magic: int = 0
    ws: int = 0

    @property
    def options(self) -> Options:
        return Options(self.warps, self.stages, self.registers)


class LinearConfig(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    splits: int = 1
    depth: int = 128
    registers: int = 0
    descriptors: int = 0
    unroll: int = 1
    magic: int = 0
    pdl: int = 0

    @property
    def options(self) -> Options:
        return Options(self.warps, self.stages, self.registers, self.pdl)


def prefill_config(keys, values, width, value_dim, wide_mask, settings, gpu):
    config = AttentionConfig(256, 64, 16, 2, 2, 256, 1) if gpu.intel else AttentionConfig(64, 64, 4, 2, fast=int(values in (torch.bfloat16, torch.float16)))
    return config._replace(**{k: v for k, v in settings.items() if k != "bfloat16_pv"})


def decode_config(rows, row_bytes, gpu):
    return AttentionConfig(16 if rows <= 16 else 64, 64 if row_bytes <= 512 else 32, 4, 2, descriptors=gpu.intel, registers=256 * gpu.intel)


def linear_config(rows, experts, weight, dtype, settings, gpu):
    return LinearConfig(16, 64, 4, 3, 2, depth=32 if gpu.intel else 128, descriptors=3 * gpu.intel, registers=256 * gpu.intel)._replace(**settings)

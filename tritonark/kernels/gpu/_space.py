"""What the tuner tries on a GPU. Each candidate is a compile, so the likeliest winners come first."""

from __future__ import annotations

import triton

from tritonark.backends._gpus import Gpu
from tritonark.common._sizes import power_of_two
from tritonark.kernels._space import (
    DEFAULT,
    REFERENCE_TILE,
    Machine,
    Settings,
    Shape,
    bucket_ends,
    distinct,
    grid,
    source_digest,
)
from tritonark.kernels.gpu._config import check_settings, is_like_hopper
from tritonark.kernels.gpu.attention._config import attention_settings
from tritonark.kernels.gpu.linear._config import PRESCALES_ABOVE, UNPACKS_ONCE_FROM, linear_settings


class GpuSpace:
    compiles_configs = True

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def machine(self) -> Machine:
        source = source_digest("gpu")
        return Machine(f"triton-{self._gpu.device_type}", self._gpu.name, 0, f"triton {triton.__version__}", source)

    def bucket(self, shape: Shape) -> Shape:
        return shape.bucket()

    def check(self, op: str, settings: Settings) -> None:
        check_settings(settings, attention_settings(self._gpu) if op == "attention" else linear_settings(self._gpu))

    def stand_in(self, shape: Shape) -> Shape:
        """How programs fill the GPU depends on every size."""
        return shape

    def candidates(self, shape: Shape) -> list[Settings]:
        if not self._gpu.matrix_units:
            return distinct([DEFAULT, *_without_matrix_units(shape)])
        if shape.op != "attention":
            return distinct([DEFAULT, *(_intel_linear(shape) if self._gpu.intel else _nvidia_linear(shape, self._gpu))])
        if shape.decodes:
            return distinct([DEFAULT, *_decode(self._gpu)])
        reference, *others = _intel_prefill() if self._gpu.intel else _nvidia_prefill(self._gpu)
        unpacking = [{"int4_mma": 0}] * (shape.qk_dtype == "int4" and self._gpu.int4_mma)
        return distinct([reference, DEFAULT, *unpacking, *others])


def _tiles(keys: str, *rows: tuple[int, ...], **shared: int) -> list[Settings]:
    return [{**dict(zip(keys.split(), row, strict=True)), **shared} for row in rows]


def _decode(gpu: Gpu) -> list[Settings]:
    if gpu.intel:
        return [*grid(decode_programs=(32, 16, 8, 4)), *grid(decode_block_n=(32, 16), decode_warps=(1, 2, 4))]
    sizes = [(64, 4, 3), (64, 8, 3), (128, 8, 3), (32, 2, 2), (128, 4, 2), (64, 4, 2), (32, 4, 3), (64, 4, 4)]
    tiles = _tiles("decode_block_n decode_warps decode_stages", *sizes)
    return [{**tile, "decode_programs": count} for count in (2, 1, 3, 4, 8) for tile in tiles]


def _intel_prefill() -> list[Settings]:
    """Nothing is measured here, so these vary the reference tile one way at a time."""
    reference = {**REFERENCE_TILE, "step": 32, "warps": 32, "stages": 2}
    changes = [
        *_tiles("block_m block_n warps", (256, 32, 32), (128, 32, 16), (128, 64, 16), (64, 32, 8), (64, 64, 8)),
        *_tiles("block_m warps step", (256, 32, 64), (256, 16, 32), (256, 16, 64), (128, 16, 64), (128, 8, 64)),
        {"step": 16},
        *grid(stages=(3, 1)),
        {"fixed_max": 0},
        {"descriptors": 0},
        {"registers": 128},
    ]
    return [reference, *({**reference, **change} for change in changes)]


def _nvidia_prefill(gpu: Gpu) -> list[Settings]:
    tiles = _tiles(
        "block_m block_n warps stages",
        *[(64, 128, 4, 3), (128, 64, 4, 3), (128, 64, 4, 2), (64, 64, 4, 3), (128, 32, 4, 3), (64, 128, 4, 2)],
        *[(64, 64, 4, 2), (128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 8, 2), (64, 32, 4, 2), (64, 32, 4, 1)],
    )
    pointers = [{**tile, "descriptors": 0} for tile in tiles[:4]] if gpu.capability >= 90 else []
    return [{**REFERENCE_TILE, "warps": 16, "stages": 2}, *tiles[:6], *pointers, *tiles[6:]]


def _without_matrix_units(shape: Shape) -> list[Settings]:
    if shape.op != "attention":
        return [*grid(warps=(4, 16)), *grid(splits=(1, 2, 4, 8)), {"block_n": 64, "warps": 16}]
    if shape.decodes:
        return grid(decode_warps=(8, 4, 16), decode_programs=(4, 8))
    return _tiles("block_m warps", (64, 16), (64, 8), (128, 32))


def _intel_linear(shape: Shape) -> list[Settings]:
    """A linear layer has a choice of kernels, so the others' tiles come before those of `gemm`."""
    others: list[Settings] = []
    if shape.op == "linear" and shape.rows == 1:
        others = [*_tiles("block_n warps", (32, 2), (32, 4), (128, 8), (64, 8)), {"gemv": 0}]
    elif (
        shape.op == "linear" and shape.rows >= UNPACKS_ONCE_FROM // 2 and (shape.act_dtype or shape.dtype != "float32")
    ):
        sizes = [(128, 128, 32), (128, 256, 32), (128, 128, 16), (64, 256, 32), (64, 128, 16)]
        others = [{"unpack_once": 0}, *_tiles("block_m block_n warps", *sizes, unpack_once=1)]
    return [*others, *_intel_gemm(shape)]


def _intel_gemm(shape: Shape) -> list[Settings]:
    tallest = min(max(power_of_two(shape.rows), 16), 256)
    heights = [height for height in (64, 128, 32, 256, 16) if min(tallest // 2, 32) <= height <= tallest]
    widths = _tiles("block_n warps", (128, 16), (256, 32), (64, 8), (256, 16), (128, 8), (64, 4))
    fused = {"unpack_once": 0} if shape.op == "linear" and shape.rows >= UNPACKS_ONCE_FROM else {}
    tiles = [{"block_m": height, **width, **fused} for width in widths for height in heights]
    depths = grid(depth=(128,) if shape.act_dtype else (128, 64))  # triton-xpu 3.3 cannot join two pieces of int8
    changes = [*depths, *grid(stages=(3, 1)), {"descriptors": 0}, {"registers": 128}]
    return [*grid(splits=(1, 2, 4, 8)), *tiles[: len(heights)], *changes, *tiles]


def _nvidia_linear(shape: Shape, gpu: Gpu) -> list[Settings]:
    """The tiles that win most often on Hopper in `bench/tuning.py`'s grid."""
    height = max(power_of_two(shape.rows), 8)
    if height <= 32:
        widths = [(64, 2, 3), (64, 2, 5), (64, 4, 4), (64, 4, 5), (128, 4, 4), (64, 2, 4), (32, 2, 3), (32, 4, 3)]
        tiles = _tiles("block_n warps stages", *widths, (128, 4, 5), block_m=height, depth=128)
        if height <= 16 and not shape.act_dtype:
            shallow = [(64, 2, 3), (64, 2, 5), (128, 4, 3), (128, 2, 4), (128, 4, 4)]
            tiles = [*_tiles("block_n warps stages", *shallow, block_m=height, depth=32), *tiles]
    else:
        sizes = [(128, 64, 4, 3), (64, 64, 4, 4), (64, 128, 4, 4), (128, 64, 4, 4), (256, 128, 8, 3), (128, 64, 8, 3)]
        sizes += (
            [(64, 64, 8, 4)] if height > 128 else [(64, 128, 4, 3), (32, 64, 4, 4), (32, 128, 4, 3), (64, 64, 8, 4)]
        )
        if prescale := int(is_like_hopper(gpu) and _may_prescale(shape)):  # which leaves room for more sums
            sizes = [(256, 64, 4, 3), (128, 128, 4, 3), *sizes]
        elif shape.act_dtype:  # in strips
            sizes = [(256, 64, 4, 3), *sizes]
        tiles = [
            {**tile, "descriptors": described, "registers": 0, "prescale": prescale}
            for tile in _tiles("block_m block_n warps stages", *sizes)
            for described in ((1, 0) if gpu.capability >= 90 else (0,))
            if tile["block_m"] <= height
        ]
    # One split needs a kernel of its own, and all other numbers share one.
    splits = (1, 2) if height > 512 else (4, 1, 2, 3) if height > 64 else (4, 1, 8, 2, 3, 6)
    return [{**tile, "splits": count} for count in splits for tile in tiles]


def _may_prescale(shape: Shape) -> bool:
    """Tuning must not round weights for a call whose default does not."""
    fewest = shape._replace(tokens=bucket_ends(shape.tokens)[0]).rows
    return fewest > PRESCALES_ABOVE and not shape.act_dtype and shape.dtype == shape.scale_dtype != "float32"

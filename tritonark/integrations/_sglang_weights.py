"""An Int4Weight as the three tensors that SGLang keeps for a layer, and back.

SGLang rewraps the tensors and replaces their attributes, so their shapes must say everything. They are the CPU
kernels' own words, zeros and scales. As in SGLang's layout, a matrix's scales are [N / 32, blocks, 32]: its graph
compiler reads N from them.
"""

from __future__ import annotations

import math

import torch

from tritonark.common import _checks
from tritonark.common._sizes import ceil_div
from tritonark.weights import Int4Weight
from tritonark.weights._packed import PackedWeight, WeightFormat
from tritonark.weights._panels import BLOCKS, CHUNK, LAYOUT, PANEL, PLANES

_EIGHTS = 0x88888888 - 2**32  # a word of symmetric zero points, as an int32


def from_checkpoint(
    qweight: torch.Tensor, qzeros: torch.Tensor, scales: torch.Tensor, is_gptq: bool, is_symmetric: bool
) -> Int4Weight:
    given = (
        ("qweight", qweight, (torch.int32,)),
        ("qzeros", qzeros, (torch.int32,)),
        ("scales", scales, _checks.FLOATS),
    )
    for name, x, dtypes in given:
        _on_cpu(name, x, dtypes)
        if x.ndim not in (2, 3) or not x.numel():
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be a matrix, or one for each expert")
    inputs, (groups, outputs) = qweight.shape[-2] * (8 if is_gptq else 1), scales.shape[-2:]
    size, rest = divmod(inputs, groups)
    if outputs % PANEL or rest or size % CHUNK:
        raise ValueError(
            f"qweight of shape {list(qweight.shape)} and scales of shape {list(scales.shape)} make {outputs} outputs "
            f"and {groups} groups for {inputs} inputs; outputs and the inputs of each group must be multiples of 32"
        )
    if groups > 1 and (block := math.gcd(size, BLOCKS[0])) < size:  # so that a group of 96 needs no order of inputs
        qzeros, scales = (x.repeat_interleave(size // block, -2) for x in (qzeros, scales))
    if not is_gptq:
        return Int4Weight.from_awq(qweight, qzeros, scales)
    if is_symmetric:
        return Int4Weight.from_gptq(qweight, torch.full_like(qzeros, _EIGHTS), scales, version=2)
    if (qzeros == _EIGHTS).all():
        raise ValueError("qzeros holds only 8s, as a symmetric GPTQ version 2 checkpoint does; pass is_symmetric=True")
    return Int4Weight.from_gptq(qweight, qzeros, scales, version=1)


def to_tensors(weight: Int4Weight) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    words, scales, zeros, _ = weight._packed.tensors
    return (words, zeros, scales) if len(weight.shape) == 3 else (words[0], zeros[0], scales[0])


def from_tensors(has_experts: bool, **named: torch.Tensor) -> Int4Weight:
    """Takes the words, zeros and scales under the caller's names for them. Nothing is copied."""
    for (name, x), dtypes in zip(named.items(), ((torch.int32,), (torch.uint8,), _checks.FLOATS), strict=True):
        try:
            _on_cpu(name, x, dtypes)
        except TypeError as error:
            raise TypeError(f"{error}, as from tritonark's convert_weight_packed_scale_zp") from None
    words, zeros, scales = named.values()
    if words.ndim == 4 + has_experts and words.numel():
        *experts, planes, panels, chunks, width = words.shape
        outputs, inputs = PANEL * panels, CHUNK * chunks
        for block in BLOCKS if (planes, width) == (PLANES, PANEL) else ():  # if two sizes fit, both mean one block
            if zeros.shape == scales.shape == (*experts, panels, ceil_div(inputs, block), PANEL):
                words, scales, zeros = (x.contiguous() for x in (words, scales, zeros))
                if not has_experts:
                    words, scales, zeros = words[None], scales[None], zeros[None]
                packed = PackedWeight(
                    words, scales, zeros, None, WeightFormat(len(words), outputs, inputs, inputs, block, LAYOUT)
                )
                return Int4Weight._around(packed, (*experts, outputs, inputs), block)
    raise ValueError(
        f"{', '.join(named)} have shapes {[list(x.shape) for x in named.values()]}; they must be the results of one "
        f"call of tritonark's convert_weight_packed_scale_zp, {'with' if has_experts else 'without'} an axis of experts"
    )


def _on_cpu(name: str, x: torch.Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    _checks.tensor(name, x, dtypes)
    if not x.is_cpu:
        raise ValueError(f"{name} is on {x.device}; it must be on the CPU. tritonark.Int4Weight serves other devices")

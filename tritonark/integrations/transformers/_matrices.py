"""Turns the tensors that a checkpoint has for one matrix, or for a layer's experts, into an Int4Weight."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from tritonark.integrations.transformers._schemes import Rule, Scheme
from tritonark.weights import Int4Weight, _formats, _saved
from tritonark.weights._integers import WHOLE_ROW, Integers, group_count, joined, pack, unpack

_GPTQ = (("qweight", "qzeros", "scales"), ("g_idx",))
# For each layout, the tensors that a matrix must have and those that it may have. None is tritonark's own.
_FIELDS: dict[str | None, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "awq": (_GPTQ[0], ()),
    "gptq": _GPTQ,
    "gptq_v2": _GPTQ,
    "compressed-tensors": (("weight_packed", "weight_scale", "weight_shape"), ("weight_zero_point", "weight_g_idx")),
    "mxfp4": (("blocks", "scales"), ()),  # which follow an underscore, not a dot
    None: (_saved.REQUIRED, ("groups",)),
}

_ONE_TO_A_BYTE = (("weight", "weight_scale"), _FIELDS["compressed-tensors"][1])  # its "int-quantized" format


class Matrix(NamedTuple):
    stem: str  # a tensor's key is the stem, a dot and a field
    shape: tuple[int, ...]  # that the model needs


def _fields(scheme: Scheme | None, present: Collection[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    layout = scheme.layout if scheme else None
    is_unpacked = layout == "compressed-tensors" and "weight" in present and "weight_packed" not in present
    return _ONE_TO_A_BYTE if is_unpacked else _FIELDS[layout]


def fields_of(scheme: Scheme | None, present: Collection[str] = ()) -> tuple[str, ...]:
    """Those of a matrix that has the fields `present`."""
    required, optional = _fields(scheme, present)
    return required + optional


def required_fields(scheme: Scheme | None, stem: str, present: Collection[str]) -> list[str]:
    """Without its optional tensors, a matrix whose settings call for them would load and be wrong."""
    required, optional = _fields(scheme, present)
    if scheme is None:
        return list(required)
    rule = scheme.rule_for(stem)
    needed = {"weight_zero_point": not rule.symmetric}
    return [*required, *(field for field in optional if needed.get(field, rule.act_order and rule.group_size != -1))]


def _words(field: str, x: torch.Tensor, bits: int) -> torch.Tensor:
    middle = 2 ** (bits - 1)
    if x.dtype != torch.int8 or x.ndim < 2 or not -middle <= int(x.min()) <= int(x.max()) < middle:
        raise ValueError(
            f"{field} must be a matrix of int8 values from {-middle} to {middle - 1}; it is {x.dtype} {list(x.shape)}"
        )
    return pack(x.view(torch.uint8) + middle, bits)


def _as_pack_quantized(found: dict[str, torch.Tensor], bits: int) -> dict[str, torch.Tensor]:
    values = found["weight"]
    packed = {"weight_packed": _words("weight", values, bits), "weight_shape": torch.tensor(values.shape)}
    if (zeros := found.get("weight_zero_point")) is not None:
        packed["weight_zero_point"] = _words("weight_zero_point", zeros.mT if zeros.ndim > 1 else zeros, bits).mT
    return found | packed


def _gptq_version(layout: str, rule: Rule, qzeros: torch.Tensor, outputs: int, bits: int) -> int:
    """Labels can be wrong. Symmetric zero points are all the middle value, so what is stored shows the version."""
    is_words, middle = qzeros.dtype == torch.int32 and qzeros.ndim, 2 ** (bits - 1)
    stored = unpack(qzeros, bits)[..., :outputs].unique().tolist() if is_words else []
    if stored == [middle]:
        return 2
    return 1 if layout == "gptq" or (rule.symmetric and stored == [middle - 1]) else 2


def _bits_of(field: str, words: torch.Tensor, shape: tuple[int, ...], served: tuple[int, ...]) -> int:
    stored = 32 * words.numel() / math.prod(shape)
    if abs(stored / (bits := min(served, key=lambda bits: abs(bits - stored))) - 1) > 8 / min(shape[-2:]):
        raise ValueError(
            f"{field} has shape {list(words.shape)}, which does not hold {list(shape)} values of "
            f"{' or '.join(map(str, served))} bits"
        )
    return bits


def _decoded(matrix: Matrix, found: Mapping[str, torch.Tensor], scheme: Scheme) -> Integers:
    (*_, outputs, inputs), rule, fields = matrix.shape, scheme.rule_for(matrix.stem), fields_of(scheme)
    by_rows = scheme.layout == "compressed-tensors"
    words, scales = found[fields[0]], found["weight_scale" if by_rows else "scales"]
    bits = _bits_of(fields[0], words, matrix.shape, (4,) if scheme.layout == "awq" else (4, 8))
    size = rule.group_size or WHOLE_ROW
    fits = size >= WHOLE_ROW and scales.ndim > 1 and group_count(inputs, size) == scales.shape[-1 if by_rows else -2]
    group_size = size if fits else None  # the tensors overrule the settings
    if by_rows:
        optional = found.get("weight_zero_point"), found.get("weight_g_idx")
        return _formats.from_compressed_tensors(words, scales, found["weight_shape"], *optional, group_size, bits)
    if scheme.layout == "awq":
        return _formats.from_awq(words, found["qzeros"], scales, group_size)
    version = _gptq_version(scheme.layout, rule, found["qzeros"], outputs, bits)
    return _formats.from_gptq(words, found["qzeros"], scales, found.get("g_idx"), version, group_size, bits)


def _read(matrix: Matrix, tensors: Mapping[str, torch.Tensor], scheme: Scheme | None) -> Integers:
    stem = matrix.stem
    if scheme and scheme.layout == "mxfp4":
        return _formats.from_mxfp4(*(tensors[f"{stem}_{field}"] for field in fields_of(scheme)))
    found = {field: tensors[key] for field in (*fields_of(scheme), "weight") if (key := f"{stem}.{field}") in tensors}
    if scheme is None:
        return _saved.load(found)[0]
    return _decoded(
        matrix, _as_pack_quantized(found, scheme.rule_for(stem).bits) if "weight" in found else found, scheme
    )


def _integers(matrix: Matrix, tensors: Mapping[str, torch.Tensor], scheme: Scheme | None) -> Integers:
    try:
        integers = _read(matrix, tensors, scheme)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{matrix.stem} cannot be loaded: {error}") from error
    shape = (*integers.words.shape[:2], integers.inputs)
    if shape not in (matrix.shape, (1, *matrix.shape)):
        raise ValueError(
            f"{matrix.stem} has shape {list(shape[shape[0] == 1 :])}; the model needs {list(matrix.shape)}"
        )
    return integers


def weight_of(
    experts: Sequence[Sequence[Matrix]], tensors: Mapping[str, torch.Tensor], scheme: Scheme | None, stacked: bool
) -> Int4Weight:
    """`experts` has the parts of each expert, such as gate and up. A whole matrix or stack is one part of one."""
    decoded = [[_integers(matrix, tensors, scheme) for matrix in parts] for parts in experts]
    for matrices, parts in zip(experts, decoded, strict=True):
        for matrix, part in zip(matrices, parts, strict=True):
            same_count = part.scales.shape[2] == decoded[0][0].scales.shape[2]
            if not (same_count and torch.equal(part.input_groups(), parts[0].input_groups())):
                raise ValueError(
                    f"{matrix.stem} groups its inputs unlike {(matrices if same_count else experts[0])[0].stem}; a "
                    "layer's experts must have one group size, and each one's gate and up the same act-order"
                )
    return Int4Weight._of(joined(decoded), stacked)

"""SGLang's three CPU INT4 ops, with its signatures. `register` also makes them `torch.ops.sgl_kernel.*`."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tritonark.common import _checks
from tritonark.integrations import _sglang_weights
from tritonark.kernels._calls import MoeCall
from tritonark.linear import w4a8_linear
from tritonark.moe._op import moe
from tritonark.moe._validation import checked_gate

__all__ = ["convert_weight_packed_scale_zp", "fused_experts_cpu", "int4_scaled_mm_cpu", "register"]

_AWQ, _GPTQ = 0, 1
_INT4_W4A8 = 3


def convert_weight_packed_scale_zp(
    qweight: torch.Tensor,
    qzeros: torch.Tensor,
    scales: torch.Tensor,
    quant_method_4bit: int = _AWQ,
    is_symmetric: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Packs a checkpoint's tensors, with or without a leading axis of experts, for the other two ops.

    Args:
        quant_method_4bit: 0 for AWQ, or 1 for GPTQ version 1 without act-order.
        is_symmetric: for GPTQ, makes every zero point 8 whatever `qzeros` holds. AWQ always reads `qzeros`.

    Returns:
        (weight, zeros, scales). They are opaque, and their layout may change between releases.
    """
    if (method := _checks.integer("quant_method_4bit", quant_method_4bit, _AWQ)) > _GPTQ:
        raise ValueError(f"quant_method_4bit is {method}; it must be {_AWQ} for AWQ or {_GPTQ} for GPTQ")
    is_symmetric = _checks.flag("is_symmetric", is_symmetric)
    weight = _sglang_weights.from_checkpoint(qweight, qzeros, scales, method == _GPTQ, is_symmetric)
    return _sglang_weights.to_tensors(weight)


def int4_scaled_mm_cpu(
    x: torch.Tensor, w: torch.Tensor, w_zeros: torch.Tensor, w_scales: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`tritonark.w4a8_linear` on the results of `convert_weight_packed_scale_zp`."""
    return w4a8_linear(x, _sglang_weights.from_tensors(False, w=w, w_zeros=w_zeros, w_scales=w_scales), bias)


def fused_experts_cpu(
    hidden_states: torch.Tensor,
    w1: torch.Tensor,
    w2: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    inplace: bool,
    moe_comp_method: int,
    w1_scale: torch.Tensor,
    w2_scale: torch.Tensor,
    w1_zero: torch.Tensor,
    w2_zero: torch.Tensor,
    block_size: list[int] | None = None,
    w1_bias: Any = None,
    w2_bias: torch.Tensor | None = None,
    alpha: float | None = None,
    limit: float | None = None,
    is_vnni: bool = True,
    activation: str | None = None,
) -> torch.Tensor:
    """`tritonark.fused_moe` in W4A8, on the results of `convert_weight_packed_scale_zp`.

    Args:
        inplace: writes the result over `hidden_states`, and returns that.
        moe_comp_method: 3, which is SGLang's INT4_W4A8.
        block_size: None.
        w1_bias, w2_bias: as `fused_moe`'s. Older callers pass `is_vnni` in the place of `w1_bias`.
        alpha, limit: together they mean gpt-oss's gate, and that w1's rows are a gate's and an up projection's in turn.
        is_vnni: says that the weights are packed, which is checked anyway.
        activation: None or "silu", or "gelu" or "gelu_tanh".
    """
    if (method := _checks.integer("moe_comp_method", moe_comp_method, 0)) != _INT4_W4A8:
        raise ValueError(f"moe_comp_method is {method}; it must be {_INT4_W4A8}, since only INT4_W4A8 is served")
    if isinstance(w1_bias, bool):
        w1_bias, is_vnni = None, w1_bias
    if block_size is not None:
        raise ValueError(f"block_size is a {type(block_size).__name__}; with INT4 experts it must be None")
    is_gpt_oss = alpha is not None or limit is not None
    if is_gpt_oss and (alpha is None or limit is None):
        raise ValueError(f"alpha is {alpha} and limit is {limit}; both must be given, or neither")
    _checks.one_of("activation", activation, (None, "silu") if is_gpt_oss else (None, "silu", "gelu", "gelu_tanh"))
    activation = "gpt_oss" if is_gpt_oss else activation or "silu"
    alpha, limit = checked_gate(activation, alpha, limit)
    _checks.flag("is_vnni", is_vnni)
    inplace = _checks.flag("inplace", inplace)
    first = _sglang_weights.from_tensors(True, w1=w1, w1_zero=w1_zero, w1_scale=w1_scale)
    second = _sglang_weights.from_tensors(True, w2=w2, w2_zero=w2_zero, w2_scale=w2_scale)
    shared = hidden_states, topk_weights, topk_ids, True, (), first._packed, second._packed
    [out] = moe(MoeCall(*shared, activation, w1_bias, w2_bias, alpha, limit, interleaved=is_gpt_oss))
    return hidden_states.copy_(out) if inplace else out


_EXPERTS = (
    "Tensor(a!) hidden_states, Tensor w1, Tensor w2, Tensor topk_weights, Tensor topk_ids, bool inplace, "
    "int moe_comp_method, Tensor? w1_scale, Tensor? w2_scale, Tensor? w1_zero, Tensor? w2_zero, int[]? block_size"
)
_SCHEMAS = (
    "convert_weight_packed_scale_zp(Tensor qweight, Tensor qzeros, Tensor scales, int quant_method_4bit=0, "
    "bool is_symmetric=False) -> (Tensor, Tensor, Tensor)",
    "int4_scaled_mm_cpu(Tensor x, Tensor w, Tensor w_zeros, Tensor w_scales, Tensor? bias=None) -> Tensor",
    f"fused_experts_cpu({_EXPERTS}, Tensor? w1_bias, Tensor? w2_bias, float? alpha, float? limit, bool is_vnni, "
    "str? activation=None) -> Tensor",
    f"fused_experts_cpu.older({_EXPERTS}, bool is_vnni) -> Tensor",
)


def register() -> None:
    """Defines the three ops in `torch.ops.sgl_kernel`, for the life of the process. A second call does nothing.

    Raises:
        RuntimeError: another library has defined one of them. Then none is defined or replaced.
    """
    _library()


@functools.cache  # also keeps the library alive, and its ops with it
def _library() -> torch.library.Library:
    functions = {op.__name__: op for op in (convert_weight_packed_scale_zp, int4_scaled_mm_cpu, fused_experts_cpu)}
    if taken := [name for name in functions if hasattr(torch.ops.sgl_kernel, name)]:
        raise RuntimeError(
            f"torch.ops.sgl_kernel already has {', '.join(taken)}, probably from SGLang's own kernels; use a process "
            "that does not load those, or call the functions of tritonark.integrations.sglang directly"
        )
    library = torch.library.Library("sgl_kernel", "FRAGMENT")
    for schema in _SCHEMAS:
        library.define(schema)
        name = schema.partition("(")[0]
        # As composites, they are traced down to tritonark's own ops, which compile and see to gradients.
        library.impl(name, functions[name.partition(".")[0]], "CompositeImplicitAutograd")
    return library

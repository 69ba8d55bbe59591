"""Where each family of transformers' models keeps the parts of a decoder layer, and how those are read."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn import Module

from tritonark.kernels._calls import MAX_HEAD_DIM, LinearCall, MoeCall
from tritonark.kernels._decoder import Norm, Router
from tritonark.kernels._gating import ACTIVATIONS, Gating
from tritonark.linear._validation import rounds
from tritonark.models.decoder._layer import Attention, Dense, Layer, Mixture
from tritonark.models.decoder._watch import UnfusedError, Watch
from tritonark.nn import Int4Experts, Int4Linear


class Family(NamedTuple):
    """The defaults are Llama's. QK-norms, sinks and a residual multiplier are found by their usual names."""

    norms: tuple[str | None, ...] = ("input_layernorm", None, "post_attention_layernorm", None)  # as in `Layer`
    norm_offset: float = 0.0
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    window_in_config: bool = False  # for every layer; else each attention module says whether it has it
    softcap: str | None = None
    doubles_angles: bool = True  # its cosines hold each pair's angle twice
    feed_forward: str = "mlp"
    gate_and_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    router: str = "gate"


_GEMMA = Family(
    ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"), 1.0
)
# By the class of the model that holds the layers.
FAMILIES = {
    **dict.fromkeys(("LlamaModel", "Qwen2Model", "Qwen3Model", "GraniteModel", "Qwen3MoeModel"), Family()),
    **dict.fromkeys(("MistralModel", "MixtralModel"), Family(window_in_config=True)),
    "Phi3Model": Family(
        qkv=("qkv_proj",), window_in_config=True, gate_and_up=("gate_up_proj",), activation="activation_fn"
    ),
    "Gemma2Model": _GEMMA._replace(softcap="attn_logit_softcapping"),
    "Gemma3TextModel": _GEMMA,
    "GraniteMoeModel": Family(feed_forward="block_sparse_moe", router="router"),
    "GptOssModel": Family(doubles_angles=False, router="router"),
}
_NOISES = ("attention_dropout", "resid_pdrop", "router_jitter_noise")
_PROBES = (-40.0, -2.5, -0.7, 0.3, 1.0, 2.7, 12.0)


def family_of(model: Module) -> Family | None:
    return FAMILIES.get(type(model).__name__) if _is_stock(model) else None


def _is_stock(module: Module) -> bool:
    return type(module).__module__.startswith("transformers.")


class Reader:
    """Turns one model's modules into data, or raises `UnfusedError`."""

    def __init__(self, family: Family, watch: Watch) -> None:
        self._family, self._watch = family, watch

    def layer(self, layers: Module, key: str, index: int) -> Layer:
        module, family = self._child(layers, key, "it"), self._family
        attention = self._attention(self._child(module, "self_attn"), index)
        width = attention.output.weight.format.outputs
        norms: list[Any] = [name and self.norm(module, name, width) for name in family.norms]
        feed_forward = self._child(module, family.feed_forward)
        inner = self._mixture(feed_forward) if "experts" in feed_forward._modules else self._dense(feed_forward)
        if any(self._watch.value(module.self_attn.config, name) for name in _NOISES):
            for part in module.modules():
                if self._watch.value(part, "training"):
                    raise UnfusedError("it is in training mode, with dropout")
        multiplier = self._number(module, "residual_multiplier", 1.0)
        return Layer(norms[0], attention, norms[1], norms[2], inner, norms[3], multiplier)

    def norm(self, owner: Module, name: str, width: int) -> Norm:
        module = self._child(owner, name)
        weight = self._watch.parameter(module, "weight")
        if not type(module).__name__.endswith("RMSNorm") or weight is None or weight.shape != (width,):
            raise UnfusedError(f"{name} is not an RMSNorm of {width} channels")
        epsilon = self._number(module, "eps" if hasattr(module, "eps") else "variance_epsilon", None)
        return Norm(weight, epsilon, self._family.norm_offset)

    def _child(self, owner: Module, key: str, name: str | None = None, kind: type | None = None) -> Any:
        """Of that class, or else one of transformers' own."""
        child = self._watch.child(owner, key)
        if not (type(child) is kind if kind else _is_stock(child)):
            is_adapted = hasattr(child, "base_layer")
            raise UnfusedError(f"{name or key} {'has an adapter' if is_adapted else f'is a {type(child).__name__}'}")
        self._watch.plain(child, name or key)
        return child

    def _number(self, owner: object, name: str, default: float | None) -> Any:
        value = self._watch.value(owner, name)
        return default if value is None else float(value)

    def _linear(self, owner: Module, name: str) -> LinearCall:
        module, watch = self._child(owner, name, kind=Int4Linear), self._watch
        weight = watch.weight(module, "weight")
        return LinearCall(None, watch.parameter(module, "bias"), rounds(watch.value(module, "act_dtype")), (), weight)

    def _linears(self, owner: Any, names: tuple[str, ...]) -> tuple[LinearCall, ...]:
        """They have one input. Those that take it in the first one's order share that buffer."""
        calls = [self._linear(owner, name) for name in names]
        orders = [owner._modules[name]._packed("weight").order for name in names]
        for index, (call, order) in enumerate(zip(calls, orders, strict=True)):
            if order is not None and orders[0] is not None and torch.equal(order, orders[0]):
                calls[index] = call._replace(weight=call.weight._replace(order=calls[0].weight.order))
        return tuple(calls)

    def _attention(self, module: Any, index: int) -> Attention:
        family, watch = self._family, self._watch
        qkv, output = self._linears(module, family.qkv), self._linear(module, "o_proj")
        dim, group = module.head_dim, module.num_key_value_groups
        heads = output.weight.format.inputs // dim
        if not watch.value(module, "is_causal") or dim > MAX_HEAD_DIM:
            raise UnfusedError("its attention is not causal, or its heads are too wide")
        q_norm, k_norm = (self.norm(module, x, dim) if x in module._modules else None for x in ("q_norm", "k_norm"))
        has_window = family.window_in_config or watch.value(module, "sliding_window") is not None
        window = watch.value(module.config, "sliding_window") if has_window else None  # which makes the masks
        kinds = None if family.window_in_config else watch.value(module.config, "layer_types")
        if watch.value(module, "layer_idx") != index or (kinds and (kinds[index] == "sliding_attention") != has_window):
            raise UnfusedError("it was made for another place in the model")
        softcap = self._number(module, family.softcap, None) if family.softcap else None
        sizes, scale = (heads, heads // group, dim), self._number(module, "scaling", None)
        return Attention(qkv, output, q_norm, k_norm, *sizes, scale, window, softcap, watch.parameter(module, "sinks"))

    def _dense(self, module: Module) -> Dense:
        gate_and_up, name = self._linears(module, self._family.gate_and_up), self._family.activation
        self._watch.plain(activation := self._watch.child(module, name), name)
        return Dense(gate_and_up, _gating_like(activation), self._linear(module, "down_proj"))

    def _mixture(self, module: Module) -> Mixture:
        watch, router = self._watch, self._child(module, self._family.router)
        experts = self._child(module, "experts", kind=Int4Experts)
        choice = int(watch.value(router, "top_k")), watch.value(router, "norm_topk_prob") is not False
        options: dict[str, Any] = {name: watch.value(experts, name) for name in ("activation", "alpha", "limit")}
        options |= {name: watch.parameter(experts, name) for name in ("bias1", "bias2")}
        options |= {name: watch.weight(experts, name) for name in ("w1", "w2")}
        call = MoeCall(None, None, None, rounds(watch.value(experts, "act_dtype")), (), **options)
        return Mixture(Router(watch.parameter(router, "weight"), watch.parameter(router, "bias"), *choice), call)


def _gating_like(activation: Module) -> Gating:
    """Found by trying it, since models spell the same one in many ways."""
    x = torch.tensor(_PROBES, dtype=torch.float32, device="cpu")
    for name in () if [*activation.parameters()] else ("silu", "gelu", "gelu_tanh"):
        if torch.allclose(ACTIVATIONS[name](torch.cat([x, torch.ones_like(x)])), activation(x.clone()), 1e-5, 1e-5):
            return ACTIVATIONS[name]
    raise UnfusedError(f"its activation is {type(activation).__name__}")

"""The forward method that `optimize` gives the module that holds a model's decoder layers.

It runs the class's own forward, so embeddings, rotary angles and any layer that is not fused are transformers' code.
Only the layers are swapped: the last of each fused run computes all of it, and the others pass their input on.
"""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import wrapt
from torch.nn.modules import module as torch_modules
from transformers.cache_utils import DynamicCache
from transformers.generation.utils import DeferredStopCheck

from tritonark.attention._cache import KVDtype
from tritonark.common._checks import FLOATS, bits_of
from tritonark.integrations.transformers._attention import QK_DTYPES
from tritonark.integrations.transformers._cache import REPLACEABLE, PagedLayer
from tritonark.integrations.transformers._fusing import Fused, StandIn, fuse, unchanged
from tritonark.integrations.transformers._stored_states import as_key_mask
from tritonark.models.decoder._binding import Angles
from tritonark.models.decoder._families import family_of
from tritonark.models.decoder._run import Run

_SERVED = {"input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache", "return_dict"}
_FLASH = ("flash_attention", "kernels-community/")
_ATTENTIONS = ("eager", "sdpa", "flex_attention", "tritonark", *_FLASH)
_RECORDED = ("output_hidden_states", "output_attentions", "output_router_logits")


class OptimizedForward:
    def __init__(self, model: Any, kv_dtype: KVDtype) -> None:
        self._model, self._kv_dtype, self._fusing = weakref.ref(model), kv_dtype, threading.Lock()
        self._fused: Fused | None = None
        self._verdicts: dict[Hashable, str | None] = {}

    def __getstate__(self) -> tuple[Any, KVDtype]:
        return self._model(), self._kv_dtype

    def __setstate__(self, state: tuple[Any, KVDtype]) -> None:
        OptimizedForward.__init__(self, *state)

    @property
    def __signature__(self) -> inspect.Signature:
        model: Any = self._model()
        return inspect.signature(type(model).forward.__get__(model))

    def current(self) -> tuple[Fused, list[torch.Tensor]]:
        """With its weights. It reads the model again if that has changed."""
        while True:
            if (fused := self._fused) and (weights := fused.watch.tensors()) is not None:
                return fused, weights
            with self._fusing:
                if self._fused is fused:
                    model: Any = self._model()
                    self._fused = fuse(model, family_of(model), self._verdicts)  # type: ignore[arg-type]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        model: Any = self._model()
        if not (torch.compiler.is_compiling() or torch.is_grad_enabled() or model.training) and len(arguments) <= 1:
            given = dict(zip(["input_ids"], arguments, strict=False), **keywords)
            if (out := self._fast(model, given)) is not None:
                return out
            keywords = {**keywords, "cache": given["cache"]} if "cache" in given else keywords
        elif not torch.compiler.is_compiling() and torch.is_grad_enabled() and self._kv_dtype is None:
            _give_back(keywords.get("cache"))
        return type(model).forward(model, *arguments, **keywords)

    def _fast(self, model: Any, given: dict[str, Any]) -> Any:
        """None for a call that it cannot serve. Either way an empty cache gets our layers."""
        config, cache = model.config, given.get("cache")
        uses_cache = config.use_cache if given.get("use_cache") is None else given["use_cache"]
        if cache is None and uses_cache and given.get("past_key_values") is None:
            cache = given["cache"] = DynamicCache(config=config)
        if (
            type(cache) is DynamicCache
            and not cache.offloading
            and type(next(iter(cache.layers), None)) is not PagedLayer
        ):
            self._adopt(cache, config)
        if not _is_plain(given, config) or config.num_hidden_layers != len(model.layers):  # as for an early exit
            return None
        ids, embedded = given.get("input_ids"), given.get("inputs_embeds")
        inputs: Any = embedded if ids is None else ids
        fused, weights = self.current()
        if (ids is None) == (embedded is None) or inputs.ndim != 2 + (ids is None) or not inputs.numel():
            return None
        dtype = model.embed_tokens.weight.dtype if embedded is None else embedded.dtype
        if not fused.runs or dtype not in FLOATS or inputs.device != fused.watch.device:
            return None
        stores: Any = getattr(cache, "layers", ())
        if cache is not None and not _fit(stores, fused, len(model.layers), len(inputs), dtype):
            return None
        mask, keys = given.get("attention_mask"), inputs.shape[1] + (stores[0].length if stores else 0)
        if (real := _real_tokens(mask, len(inputs), inputs.shape[1], keys)) is False:
            return None
        if _may_be_packed(given.get("position_ids"), mask, cache, config):
            return None

        qk_bits, layers = bits_of(QK_DTYPES.get(config._attn_implementation)), list(model.layers)
        for stretch, run in fused.runs.items():
            own = stores[stretch.start : stretch.stop]
            layers[stretch.start : stretch.stop] = [_stand_in(run, own, real, qk_bits, weights)] * len(stretch)
        if fused.is_whole:  # transformers takes four axes for a finished mask, and makes none
            mask = inputs.new_empty(0, 0, 0, 0)
        out = StandIn(model, layers, unchanged if fused.has_norm else model.norm).forward(
            input_ids=ids,
            attention_mask=mask,
            position_ids=given.get("position_ids"),
            cache=cache,
            inputs_embeds=embedded,
            use_cache=uses_cache,
        )
        return out.to_tuple() if given.get("return_dict", config.return_dict) is False else out

    def _adopt(self, cache: Any, config: Any) -> None:
        """A cache that was made without a config has no layers yet, and would know no windows."""
        layers: Any = cache.layers or DynamicCache(config=config).layers
        if all(type(layer) in REPLACEABLE and not layer.get_seq_length() for layer in layers):
            cache.layers[:] = [PagedLayer(layer, self._kv_dtype, keeps_all=not cache.layers) for layer in layers]


def _give_back(cache: Any) -> None:
    if type(cache) is DynamicCache:
        cache.layers[:] = [x.as_stock() if isinstance(x, PagedLayer) else x for x in cache.layers]


def _may_be_packed(positions: torch.Tensor | None, mask: Any, cache: Any, config: Any) -> bool:
    """Masks keep packed sequences apart only without a cache. Flash attention does so for any one row."""
    if positions is None or positions.shape[-1] == 1:
        return False
    if config._attn_implementation.startswith(_FLASH):
        return len(positions) == 1 and bool((positions.diff() != 1).any())
    return mask is None and cache is None


def _is_plain(given: dict[str, Any], config: Any) -> bool:
    """Whether the call asks for nothing but the last hidden states, and nobody else is watching it."""
    asks = any(
        value is not None and not (value is False and name in _RECORDED)
        for name, value in given.items()
        if name not in _SERVED
    )
    records = any(vars(config).get(name) or vars(config).get(f"_{name}") for name in _RECORDED)
    is_watched = torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks
    is_traced = torch._C._is_any_autocast_enabled() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
    attends = str(config._attn_implementation).startswith(_ATTENTIONS) and vars(config).get("is_causal") is not False
    return attends and not (asks or records or is_watched or is_traced)


def _fit(stores: Any, fused: Fused, layers: int, batch: int, dtype: torch.dtype) -> bool:
    if len(stores) != layers or set(map(type, stores)) != {PagedLayer}:
        return False
    return all(run.fits(stores[each.start : each.stop], batch, dtype) for each, run in fused.runs.items())


def _real_tokens(mask: Any, batch: int, tokens: int, keys: int) -> Any:
    """[batch, keys], which is zero for padding; None if there is none; or False if the mask says more than that."""
    if isinstance(mask, dict) and tokens == 1 and "full_attention" in mask:  # as from a multimodal model
        mask = mask["full_attention"]
        mask = mask if mask is None else False if (real := as_key_mask(mask)) is None else real
    if mask is None:
        return None
    if type(mask) is not torch.Tensor or mask.shape != (batch, keys):
        return False
    return None if mask.is_cpu and mask.all() else mask


def _stand_in(run: Run, stores: Any, mask: Any, qk_bits: int, weights: list[torch.Tensor]) -> Callable[..., Any]:
    angles: list[Angles] = []

    def layer(hidden: torch.Tensor, position_embeddings: Angles, **_: Any) -> torch.Tensor:
        angles.append(position_embeddings)
        return run(hidden, angles, stores, mask, qk_bits, weights) if len(angles) == len(run.stack.layers) else hidden

    return layer


@wrapt.patch_function_wrapper(DeferredStopCheck, "is_supported")
def _defers(is_supported: Callable[..., bool], _: Any, arguments: Any, keywords: Any) -> bool:
    """As for a compiled model, `generate` queues the next step before it waits for the GPU to say whether to stop."""
    cache = arguments[1] if len(arguments) > 1 else None
    is_fused = type(cache) is DynamicCache and any(isinstance(layer, PagedLayer) for layer in cache.layers)
    can_pin = torch.get_default_device().type == "cpu"  # it makes its pinned tensors on the default device
    return is_supported(*arguments, **({**keywords, "is_compiled": True} if is_fused and can_pin else keywords))

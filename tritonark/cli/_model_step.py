"""Compiles what `optimize` runs for a Hugging Face model, by running one layer of each kind on random weights."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from tritonark.autotune._scratch import Draws
from tritonark.autotune._shape_files import read_shape
from tritonark.cli._model_shapes import Model, lengths_to, numerics_of
from tritonark.integrations._pretrained import optimize
from tritonark.kernels._interface import kernels_on
from tritonark.linear._tuning import drawn_weight
from tritonark.models import _layers
from tritonark.models.decoder._families import family_of
from tritonark.weights import Int4Weight

_ATTENTIONS = {"int8": "tritonark", "int4": "tritonark_int4", None: "eager"}


@torch.no_grad()
def warm_step(model: Model, device: torch.device) -> bool:
    """False if `optimize` does not know the model."""
    if (empty := next(filter(family_of, model.empty.modules()), None)) is None:
        return False
    for options in model.combinations:
        numerics = numerics_of(model, options)
        for coding in numerics["weight_dtype"]:
            decoder = _small_decoder(empty, {**numerics, "weight_dtype": coding}, device)
            for name in {"eager", _ATTENTIONS[options["qk_dtype"]]}:
                decoder.set_attn_implementation(name)
                _generate(optimize(decoder, kv_dtype=options.get("kv_dtype")), options)
    return True


def _small_decoder(empty: Any, numerics: Mapping[str, Any], device: torch.device) -> Any:
    kinds = {tuple(map(type, layer.modules())): index for index, layer in enumerate(empty.layers)}
    no_tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
    config = empty.config.from_dict({**empty.config.to_dict(), "vocab_size": 1, **no_tokens})
    with torch.device("meta"):
        decoder = type(empty)(config)
    decoder.layers = torch.nn.ModuleList([decoder.layers[index] for index in kinds.values()])
    for index, layer in enumerate(decoder.layers):
        layer.self_attn.layer_idx = index
    if types := vars(config).get("layer_types"):
        config.layer_types = [types[index] for index in kinds.values()]
    config.num_hidden_layers, dtype = len(kinds), getattr(torch, numerics["dtype"])

    shape, draws = read_shape({"op": "linear", "tokens": 1, "k": 1, "n": 1, **numerics}, device)[0], Draws(device)
    for name, layer in _layers.layers_to_convert(decoder).items():
        sizes = [x.shape for x in _layers.matrices_of(layer)]
        drawn = [drawn_weight(shape, (1, *size)[-3:], kernels_on(device), draws) for size in sizes]  # type: ignore[arg-type]
        weights = [Int4Weight._around(x, tuple(size), x.format.block) for x, size in zip(drawn, sizes, strict=True)]
        biases = [torch.zeros(getattr(layer, x).shape, device=device) for x in _layers.names_of(layer)[1]]
        decoder.set_submodule(name, _layers.module_for(layer, weights, biases, dtype, numerics["act_dtype"]))
    for module in decoder.modules():
        for name, x in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(draws.normal(numerics["dtype"], *x.shape), False))
    decoder.embed_tokens = torch.nn.Embedding(1, config.hidden_size, device=device, dtype=dtype)
    decoder.rotary_emb = type(decoder.rotary_emb)(config).to(device)
    return decoder.eval()


def _generate(decoder: Any, options: Mapping[str, Any]) -> None:
    """A prompt and one more token, with padding and without. A GPU's tiles also change between powers of two."""
    lengths = lengths_to(options["max_tokens"])
    lengths += [] if decoder.device.type == "cpu" else [length * 3 // 4 for length in lengths[4:]]
    for batch, length, is_padded in itertools.product(lengths_to(options["batch"]), lengths, (False, True)):
        ids = torch.zeros(batch, length + 1, dtype=torch.int64, device=decoder.device)
        mask = torch.arange(length + 1, device=decoder.device).expand(batch, -1) > 0 if is_padded else None
        cache = decoder(ids[:, 1:], attention_mask=None if mask is None else mask[:, :-1], use_cache=True).cache
        decoder(ids[:, :1], attention_mask=mask, cache=cache)

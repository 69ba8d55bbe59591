"""Has `save_pretrained` label a model by the layers that it holds. Its own config, which others may share, stays."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import wrapt
from transformers import PreTrainedModel

from tritonark.integrations import _staging
from tritonark.integrations._settings import is_ours
from tritonark.integrations.transformers._quantizer import Quantizer, TritonarkConfig, untie
from tritonark.integrations.transformers._sharding import is_sharded


def check_not_foreign(model: Any) -> None:
    if (quantizer := getattr(model, "hf_quantizer", None)) is not None and not isinstance(quantizer, Quantizer):
        raise ValueError(
            f"model was loaded by {type(quantizer).__name__}; it must be a float model. Load 4-bit checkpoints with "
            "tritonark.from_pretrained"
        )


@wrapt.patch_function_wrapper(PreTrainedModel, "save_pretrained")
def _save_pretrained(save: Callable[..., Any], model: Any, arguments: Any, keywords: Any) -> Any:
    layers = _staging.converted(model)
    if not layers and not is_ours(getattr(model.config, "quantization_config", None)):
        return save(*arguments, **keywords)
    check_not_foreign(model)
    if layers and is_sharded(model):
        raise ValueError("this 4-bit model is sharded over ranks; to save it, load it without tp_plan")
    untie(model, layers)
    config, settings = copy.copy(model.config), TritonarkConfig()
    config.quantization_config, settings.format_version = settings, _staging.format_version(model)
    if not layers:
        del config.quantization_config
    # With conversions, saving would go back to the names of the checkpoint that the model came from.
    unconverted: dict[str, Any] = {"_weight_conversions": []} if layers else {}
    with _staging.attributes_of(model, config=config, hf_quantizer=Quantizer(settings), **unconverted):
        return save(*arguments, **keywords)

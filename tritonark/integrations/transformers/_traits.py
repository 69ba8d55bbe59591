"""What a model's source file shows of how it attends. transformers accepts a registered name for any model."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
import wrapt
from transformers import PreTrainedModel


@functools.cache
def _traits_of(source: str) -> tuple[bool, bool]:
    """A file that we cannot see gets the benefit of the doubt."""
    if (module := sys.modules.get(source.replace(".configuration_", ".modeling_"))) is None:
        return True, True
    classes = [x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__]
    supports = [x._supports_sdpa for x in classes if hasattr(x, "_supports_sdpa")]
    has_attention = any("Attention" in x.__name__ and issubclass(x, torch.nn.Module) for x in classes)
    return hasattr(module, "ALL_ATTENTION_FUNCTIONS") or not has_attention, any(supports) or not supports


@torch.compiler.assume_constant_result
def calls_us(source: str) -> bool:
    """Models that compute attention by themselves would ignore our name, and misread our masks."""
    return _traits_of(source)[0]


@torch.compiler.assume_constant_result
def is_like_sdpa(source: str) -> bool:
    """Whether its models expect SDPA's masks, which are bool, or None for causality alone."""
    return _traits_of(source)[1]


def warn_when_ignored(names: Collection[str]) -> None:
    """Not an error, since the other parts of a composite model may use our attention."""

    @wrapt.patch_function_wrapper(PreTrainedModel, "get_correct_attn_implementation")
    def _chosen(choose: Callable[..., str], model: Any, arguments: Any, keywords: Any) -> str:
        name = choose(*arguments, **keywords)
        if name in names and not calls_us(type(model).__module__):
            warnings.warn(
                f"{model.config.model_type} models compute attention by themselves, so those layers ignore "
                f"attn_implementation={name!r}",
                RuntimeWarning,
                stacklevel=1,
            )
        return name

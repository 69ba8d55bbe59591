"""An embedding that looks its rows up in the quantized output head that it is tied to, and so holds no memory."""

from __future__ import annotations

import functools
from typing import Any

import torch

from tritonark.nn import Int4Linear
from tritonark.nn._offload import HOOK
from tritonark.weights import _layouts


class TiedEmbedding(torch.nn.Embedding):
    """`tie` puts this class under an embedding's own, so one that also scales its rows goes on doing that."""

    _head: Int4Linear  # not a child, so that it is moved and saved once
    _float_class: type[torch.nn.Embedding] = torch.nn.Embedding

    @property
    def weight(self) -> Any:  # type: ignore[override]
        return self._head.weight

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = self._head.weight
        ids = input.flatten().to(weight.device)
        ids.new_empty(1).expand(self.num_embeddings).index_select(0, ids)  # refuses ids as a float embedding does
        rows = _layouts.float_rows(weight._packed, ids)
        return rows.to(input.device, weight.dtype).reshape(*input.shape, self.embedding_dim)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return _empty, (self._float_class,), self.__getstate__()


@functools.cache
def _class_for(kind: type[torch.nn.Embedding]) -> type[TiedEmbedding]:
    if kind is torch.nn.Embedding:
        return TiedEmbedding
    return type(f"Tied{kind.__name__}", (kind, TiedEmbedding), {"_float_class": kind})


def _empty(kind: Any) -> TiedEmbedding:
    return object.__new__(_class_for(kind))


def can_tie(embedding: torch.nn.Module) -> bool:
    return isinstance(embedding, torch.nn.Embedding) and embedding.max_norm is None


def tie(embedding: Any, head: Int4Linear) -> None:
    """In place. Its float weight is dropped."""
    if hasattr(embedding, HOOK):  # which would go on calling the float class's forward
        for name in (HOOK, "_old_forward", "forward"):
            vars(embedding).pop(name, None)
    for holder in (embedding._parameters, vars(embedding)):
        holder.pop("weight", None)
    vars(embedding)["_head"] = head
    embedding.__class__ = _class_for(embedding.__class__)


def untie(embedding: Any, weight: torch.Tensor) -> None:
    del vars(embedding)["_head"]
    embedding.__class__ = embedding._float_class
    embedding.weight = weight

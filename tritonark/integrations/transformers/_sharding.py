"""Shards 4-bit layers by a model's own `tp_plan`. transformers shards the float ones, and does the communication."""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate
from transformers.distributed import tensor_parallel
from transformers.distributed.parallel_utils import ALL_PARALLEL_STYLES

from tritonark.nn import Int4Linear
from tritonark.weights import Int4Weight

_AXES = {
    tensor_parallel.ColwiseParallel: "out",
    tensor_parallel.PackedColwiseParallel: "out",
    tensor_parallel.RowwiseParallel: "in",
}


def is_sharded(model: Any) -> bool:
    return bool(getattr(model, "is_distributed_loading_by_transformers", False))


def check_parallelism(config: Any, is_quantized: bool) -> None:
    """Of a model's `distributed_config`, which may be None."""
    if config is None:
        return
    if max(config.dp_size, config.pp_size, config.ep_size) > 1:
        raise ValueError(
            "distributed_config asks for more than tensor parallelism, which is all that 4-bit layers have"
        )
    if config.tp_size > 1 and not is_quantized:
        raise ValueError(
            "tp_plan cannot be combined with quantizing while loading; save the 4-bit model, and load that"
        )


class Share:
    """This rank's part of one linear layer."""

    def __init__(self, model: Any, name: str, style: Any) -> None:
        self._config, self._manager, self._name, self._style = model.config, model._mesh_manager, name, style
        self._mesh, self._axis = self._manager.get_mesh("tp"), _AXES[type(style)]
        self._place, self._parts = (self._mesh.get_local_rank(), self._mesh.size()), getattr(style, "split_factor", 1)

    @classmethod
    def of(cls, model: Any, name: str) -> Share | None:
        """None if every rank holds it whole."""
        if not is_sharded(model) or (style := model.tp_plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))) is None:
            return None
        if type(ALL_PARALLEL_STYLES[style]) not in _AXES:
            raise ValueError(f"tp_plan shards {name} as {style!r}; a 4-bit layer can be sharded by rows or by columns")
        return cls(model, name, ALL_PARALLEL_STYLES[style])

    def weight(self, whole: Int4Weight) -> Int4Weight:
        self._shape = whole.shape
        try:
            return whole.shard(self._axis, *self._place, parts=self._parts)
        except ValueError as error:
            raise ValueError(f"tp_plan cannot shard {self._name}: {error}") from None

    def bias(self, whole: torch.Tensor) -> torch.Tensor:
        rank, ranks = self._place
        return whole if self._axis == "in" else whole.view(self._parts, ranks, -1)[:, rank].flatten()

    def connect(self, layer: Int4Linear) -> None:
        """transformers takes a layer's features for the whole one's."""
        layer.out_features, layer.in_features = self._shape
        if self._axis == "in" and layer.bias is not None:  # it is added to the ranks' sum, which is distributed
            layer.bias = torch.nn.Parameter(DTensor.from_local(layer.bias.data, self._mesh, [Replicate()]), False)
        vars(layer)["_hf_quantized_needs_local_tp"] = True
        self._style.install_forward(
            layer, self._mesh, config=self._config.get_text_config(), mesh_manager=self._manager
        )

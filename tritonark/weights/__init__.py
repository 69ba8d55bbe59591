"""`Int4Weight`: a matrix, or a stack of experts' matrices, held at 4 bits or at 8."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tritonark.common import _checks
from tritonark.weights import _formats, _integers, _layouts, _rounding, _saved, _shards
from tritonark.weights._as_tensor import WAY_OUT, AsTensor
from tritonark.weights._integers import Integers
from tritonark.weights._packed import PackedWeight

__all__ = ["Int4Weight"]


class Int4Weight(AsTensor):
    """A weight [N, K], or experts' weights [E, N, K], in the layout that the kernels read.

    Each value is `(q - zero) * scale`, with q and zero from 0 to 15, or to 255; or it is MXFP4. Inputs in one group
    share an output's scale and zero. Make one with `quantize` or a `from_` method, which copy what they are given.

    Code that expects a tensor reads a float copy. Only a module's weight can be written to, which rounds it again.
    """

    _packed: PackedWeight
    _shape: tuple[int, ...]
    _group_size: int
    _dtype: torch.dtype | None = None
    _place: tuple[Any, str] | None = None  # the module that holds it, and its name there

    def __init__(self, *_: Any, **__: Any) -> None:
        raise TypeError(
            "make an Int4Weight with Int4Weight.quantize, from_awq, from_gptq, from_compressed_tensors or from_mxfp4"
        )

    @classmethod
    def quantize(
        cls,
        weight: torch.Tensor,
        group_size: int = 128,
        *,
        symmetric: bool = False,
        importance: torch.Tensor | None = None,
        bits: int = 4,
    ) -> Int4Weight:
        """Rounds each value to the nearest of 16 levels that span its group. Scales keep `weight`'s dtype.

        Args:
            weight: [N, K] or [E, N, K], in float16, bfloat16 or float32.
            group_size: 32, 64, 128 or a larger power of two, or -1 for whole rows. The last group may be short.
            symmetric: fixes every zero point at 8.
            importance: [K] or [E, K], the mean squares of the layer's inputs. Each group then takes the range that
                gives the least squared error under these weights.
            bits: 4, or 8 for 256 levels.
        """
        _checks.tensor("weight", weight, _checks.FLOATS)
        if weight.ndim not in (2, 3) or not weight.numel():
            raise ValueError(f"weight has shape {list(weight.shape)}; it must be [N, K] or [E, N, K], not empty")
        if not _integers.is_group_size(size := _checks.integer("group_size", group_size, -(2**62))) or size > 2**62:
            raise ValueError(
                f"group_size is {size}; it must be 32, 64, 128, a larger power of two, or -1 for whole rows"
            )
        experts = weight.detach() if weight.ndim == 3 else weight.detach()[None]
        grid = _rounding.Grid(size, _checks.flag("symmetric", symmetric), _bits(bits))
        importance = None if importance is None else _checked_importance(importance, weight)
        return cls._of(_rounding.quantize(experts, grid, importance), weight.ndim == 3)

    @classmethod
    def from_awq(
        cls, qweight: torch.Tensor, qzeros: torch.Tensor, scales: torch.Tensor, *, group_size: int | None = None
    ) -> Int4Weight:
        """Reads AWQ's GEMM layout: `qweight` [K, N / 8], `qzeros` [G, N / 8] and `scales` [G, N].

        In each reader, `group_size` is needed only if it is not 32, 64, 128 or whole rows.
        """
        return cls._of(_formats.from_awq(qweight, qzeros, scales, group_size), qweight.ndim == 3)

    @classmethod
    def from_gptq(
        cls,
        qweight: torch.Tensor,
        qzeros: torch.Tensor,
        scales: torch.Tensor,
        g_idx: torch.Tensor | None = None,
        *,
        version: int,
        group_size: int | None = None,
        bits: int = 4,
    ) -> Int4Weight:
        """Reads GPTQ's layout: `qweight` [K / 8, N], `qzeros` [G, N / 8], `scales` [G, N] and `g_idx` [K].

        `version` is 1 for the checkpoint format "gptq", which stores each zero point less one, and 2 for "gptq_v2".
        With `bits=8`, a word holds 4 values.
        """
        return cls._of(
            _formats.from_gptq(qweight, qzeros, scales, g_idx, version, group_size, _bits(bits)), qweight.ndim == 3
        )

    @classmethod
    def from_compressed_tensors(
        cls,
        weight_packed: torch.Tensor,
        weight_scale: torch.Tensor,
        weight_shape: torch.Tensor | Sequence[int],
        weight_zero_point: torch.Tensor | None = None,
        weight_g_idx: torch.Tensor | None = None,
        *,
        group_size: int | None = None,
        bits: int = 4,
    ) -> Int4Weight:
        """Reads the "pack-quantized" layout of compressed-tensors. Without zero points it is symmetric."""
        tensors = (weight_packed, weight_scale, weight_shape, weight_zero_point, weight_g_idx)
        return cls._of(_formats.from_compressed_tensors(*tensors, group_size, _bits(bits)), weight_packed.ndim == 3)

    @classmethod
    def from_mxfp4(cls, blocks: torch.Tensor, scales: torch.Tensor) -> Int4Weight:
        """Reads MXFP4 as gpt-oss stores it: uint8 `blocks` [N, K / 32, 16], low nibble first, and `scales` [N, K / 32].

        Both may have a leading axis of experts.
        """
        return cls._of(_formats.from_mxfp4(blocks, scales), blocks.ndim == 4)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    @property
    def group_size(self) -> int:
        """The most inputs in one group, or -1 for whole rows."""
        return self._group_size

    @property
    def coding(self) -> str:
        """One of "int4", "int8" and "mxfp4"."""
        return self._packed.format.weight_dtype

    @property
    def device(self) -> torch.device:
        device: torch.device = self._packed.words.device
        return device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the float weight that this stands for: its scales', or the one that its module was cast to.

        Model code reads it to cast a layer's input.
        """
        dtype: torch.dtype = self._dtype or self._packed.scales.dtype
        return dtype

    @property
    def nbytes(self) -> int:
        """The memory that it holds, scales, zero points and padding included."""
        return sum(x.nbytes for x in self._packed.tensors if x is not None)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values, as a new tensor. In float64 they are exact."""
        if dtype not in (*_checks.FLOATS, torch.float64):
            raise TypeError(f"dtype is {dtype!r}; it must be torch.float16, bfloat16, float32 or float64")
        return _integers.dequantize(self._integers(), dtype).view(self._shape)

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> Any:
        """The same weight on `device`. A module's weight also takes a dtype, as a tensor does: that gives floats."""
        if isinstance(device, torch.dtype) and self._place:
            return self.dequantize(device)
        if dtype is not None:
            return self.dequantize(dtype).to(device)
        device = _checks.device(device)
        return self._mapped(lambda x: x.to(device))._settled()

    def shard(self, axis: str, rank: int, world_size: int, *, parts: int = 1) -> Int4Weight:
        """Piece `rank` of `world_size` equal pieces, with the same values.

        Args:
            axis: "in" (K), "out" (N) or "expert" (E). A cut may fall inside a group.
            parts: the axis holds this many equal parts, each cut alike. With 2, a piece has its gate and its up rows.
        """
        _checks.one_of("axis", axis, ("in", "out", "expert")[: len(self._shape)])
        world_size, parts = _checks.integer("world_size", world_size, 1), _checks.integer("parts", parts, 1)
        if (rank := _checks.integer("rank", rank, 0)) >= world_size:
            raise ValueError(f"rank is {rank}; it must be less than world_size, {world_size}")
        if self.device.type == "meta":
            raise ValueError("this weight is on the meta device; make one of the shard's shape with quantize instead")
        return self._of(_shards.shard(self._integers(), axis, rank, world_size, parts), len(self._shape) == 3)

    def __getattr__(self, name: str) -> Any:
        """Tools follow the keys of a state dict as attributes."""
        return self.__getstate__().get(name) if name in _saved.KEYS else super().__getattr__(name)

    def __repr__(self) -> str:
        coding = f"coding={self.coding!r}, " * (self.coding != "int4")
        return f"Int4Weight(shape={list(self._shape)}, group_size={self._group_size}, {coding}device='{self.device}')"

    def __deepcopy__(self, _memo: object) -> Int4Weight:
        return self._mapped(torch.clone)

    def __getstate__(self) -> dict[str, torch.Tensor]:
        """`torch.save` takes the versioned form, never the kernels' layout."""
        return _saved.save(self._integers(), len(self._shape) == 3)

    def __setstate__(self, state: Mapping[str, torch.Tensor]) -> None:
        self.__dict__.update(self._of(*_saved.load(state)).__dict__)

    @classmethod
    def _of(cls, integers: Integers, has_experts: bool) -> Int4Weight:
        shape = (*integers.words.shape[not has_experts : 2], integers.inputs)
        return cls._around(_layouts.packed(integers), shape, integers.group_size)._settled()

    @classmethod
    def _around(cls, packed: PackedWeight, shape: tuple[int, ...], group_size: int) -> Int4Weight:
        weight = object.__new__(Int4Weight)
        weight._packed, weight._shape, weight._group_size = packed, shape, group_size
        return weight

    def _floats(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.dequantize(dtype or self.dtype)

    def _write(self, values: torch.Tensor) -> None:
        module, name = self._holder()
        if values.shape != self.shape:
            raise ValueError(
                f"a 4-bit weight of shape {list(self._shape)} cannot take the shape {list(values.shape)}; {WAY_OUT}"
            )
        old = self._integers()
        size = self._group_size if _integers.is_group_size(self._group_size) else _integers.SMALLEST_GROUP
        symmetric = not old.zeros.is_meta and bool((old.zeros == 2 ** (old.bits - 1)).all())
        new = Int4Weight.quantize(values.to(self.device, old.scales.dtype), size, symmetric=symmetric, bits=old.bits)
        warnings.warn(
            "a 4-bit weight was changed, as by merging an adapter, and rounded to 4 bits again. That loses part of the "
            "change, and cannot be undone exactly. Leave the adapter unmerged, or merge it before quantizing",
            stacklevel=1,
        )
        module._hold(name, new)
        self._packed, self._group_size = new._packed, size

    def _rescale(self, factor: float) -> None:
        """The scales become float32 if their own dtype would round them."""
        (module, name), old = self._holder(), self._integers()
        exact = old.scales.float() * factor
        if exact.is_meta or torch.equal(exact.to(old.scales.dtype).float(), exact):
            exact = exact.to(old.scales.dtype)
        module._dtype = self._dtype = self.dtype
        module._hold(name, new := self._of(old._replace(scales=exact), len(self._shape) == 3))
        self._packed = new._packed

    def _holder(self) -> tuple[Any, str]:
        if self._place is None:
            raise TypeError("this Int4Weight belongs to no module, and never changes; quantize new values instead")
        return self._place

    def _mapped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Int4Weight:
        return self._around(self._packed.mapped(function), self._shape, self._group_size)

    def _settled(self) -> Int4Weight:
        """In the layout of its device."""
        return self._around(_layouts.for_its_device(self._packed), self._shape, self._group_size)

    def _integers(self) -> Integers:
        return _layouts.integers_of(self._packed, self._group_size)


def _bits(bits: int) -> int:
    if (checked := _checks.integer("bits", bits, 0)) not in (4, 8):
        raise ValueError(f"bits is {checked}; it must be 4 or 8")
    return checked


def _checked_importance(importance: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """As float32 [E, K]."""
    _checks.tensor("importance", importance, (*_checks.FLOATS, torch.float64), weight.device)
    *experts, _, inputs = weight.shape
    if list(importance.shape) not in ([inputs], [*experts, inputs]):
        raise ValueError(f"importance has shape {list(importance.shape)}; it must be [K] = [{inputs}], or [E, K]")
    importance = importance.detach().float()
    if not importance.is_meta and not (importance.isfinite() & (importance >= 0)).all():
        raise ValueError("importance holds NaN, infinity or a negative number; it must hold mean squares")
    return importance.expand(experts[0] if experts else 1, inputs)

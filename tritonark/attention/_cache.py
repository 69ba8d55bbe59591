"""`KVCache`: keys and values in pages, as floats or in 8 or 4 bits."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from tritonark.attention._paged_checks import check_pages
from tritonark.attention._paged_ops import write_pages
from tritonark.common import _checks
from tritonark.kernels import _pages
from tritonark.kernels._buffers import LINE
from tritonark.kernels._calls import MAX_HEAD_DIM, WriteCall
from tritonark.kernels.reference.attention import _paged

KVDtype = str | tuple[str, str] | None
_BITS = {"int8": 8, "int4": 4}
_HUGE_BYTES = 1 << 22


class _Stored(NamedTuple):
    """In the order of the calls' fields."""

    k_pages: torch.Tensor
    v_pages: torch.Tensor
    k_scales: torch.Tensor | None = None
    v_scales: torch.Tensor | None = None
    k_mean: torch.Tensor | None = None
    k_bits: int = 0
    v_bits: int = 0


def kv_bits_of(kv_dtype: KVDtype) -> tuple[int, int]:
    if kv_dtype is None:
        return 0, 0
    pair = tuple(kv_dtype) if isinstance(kv_dtype, (tuple, list)) else (kv_dtype, kv_dtype)
    if len(pair) != 2 or not all(isinstance(each, str) and each in _BITS for each in pair):
        raise ValueError(
            f"kv_dtype is {kv_dtype!r}; it must be None, 'int8', 'int4', or a pair of those two for K and V"
        )
    return _BITS[pair[0]], _BITS[pair[1]]


def _checked_dim(name: str, dim: int) -> int:
    if (dim := _checks.integer(name, dim, 1)) > MAX_HEAD_DIM:
        raise ValueError(f"{name} is {dim}; it must be from 1 to {MAX_HEAD_DIM}")
    return dim


def _checked_mean(k_mean: torch.Tensor, shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    _checks.tensor("k_mean", k_mean, _checks.FLOATS)
    if k_mean.shape != shape:
        raise ValueError(f"k_mean has shape {list(k_mean.shape)}; it must be [kv_heads, head_dim] = {list(shape)}")
    if not (k_mean.is_meta or k_mean.isfinite().all()):
        raise ValueError("k_mean holds NaN or infinity; it must be finite")
    return k_mean.detach().to(device, torch.float32, copy=True).contiguous()


def _allocated(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Scattered pages miss a CPU's TLB, which costs a fifth of the time. NumPy asks Linux for huge pages."""
    if device.type != "cpu" or (nbytes := math.prod(shape) * dtype.itemsize) < _HUGE_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(nbytes + LINE, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % LINE :][:nbytes]).view(dtype).view(shape)


class KVCache:
    """One layer's keys and values, for `sageattn_paged`. A *slot* is `page * page_size + row`.

    Args:
        k_pages, v_pages: an engine's own [pages, page_size, kv_heads, head dim] floats, of any strides. They are used
            where they lie. For a quantized cache, see `empty`.
    """

    def __init__(self, k_pages: torch.Tensor, v_pages: torch.Tensor) -> None:
        check_pages(k_pages, v_pages, _checks.FLOATS)
        self._stored = _Stored(k_pages.detach(), v_pages.detach())
        self._dims, self._dtype = (k_pages.shape[3], v_pages.shape[3]), k_pages.dtype

    @classmethod
    def empty(
        cls,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        *,
        dtype: torch.dtype,
        device: torch.device | str | None = None,
        kv_dtype: KVDtype = None,
        k_mean: torch.Tensor | None = None,
        value_dim: int | None = None,
    ) -> KVCache:
        """A cache whose rows hold anything until they are written.

        Args:
            dtype: of the queries, and of the keys and values that are written.
            kv_dtype: None to store that dtype; or "int8", "int4", or a pair of those two for K and V.
            k_mean: [kv_heads, head_dim], taken off keys before they are rounded. It changes only the rounding error.
            value_dim: V's head dim, if it is not K's.
        """
        sizes = {"pages": (pages, 0), "page_size": (page_size, 1), "kv_heads": (kv_heads, 1)}
        shape = tuple(_checks.integer(name, *each) for name, each in sizes.items())
        head_dim, bits = _checked_dim("head_dim", head_dim), kv_bits_of(kv_dtype)
        dims = head_dim, head_dim if value_dim is None else _checked_dim("value_dim", value_dim)
        if dtype not in _checks.FLOATS:
            raise TypeError(f"dtype is {dtype!r}; it must be torch.float32, torch.float16 or torch.bfloat16")
        device = torch.get_default_device() if device is None else _checks.device(device)
        mean = None if k_mean is None else _checked_mean(k_mean, (shape[2], head_dim), device)

        def new(dtype: torch.dtype, *last: int) -> torch.Tensor:
            """A head's rows of a page lie together."""
            return _allocated((shape[0], shape[2], shape[1], *last), dtype, device).transpose(1, 2)

        if kv_dtype is None:
            return cls(new(dtype, dims[0]), new(dtype, dims[1]))
        k, v = (new(torch.int32, _pages.words_of(*each)) for each in zip(dims, bits, strict=True))
        cache = cls.__new__(cls)
        cache._stored = _Stored(k, v, new(torch.float32), new(torch.float32), mean, *bits)
        cache._dims, cache._dtype = dims, dtype
        return cache

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self._stored if isinstance(x, torch.Tensor))

    @property
    def pages(self) -> int:
        return self._stored.k_pages.shape[0]

    @property
    def page_size(self) -> int:
        return self._stored.k_pages.shape[1]

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def device(self) -> torch.device:
        return self._stored.k_pages.device

    @property
    def kv_dtype(self) -> KVDtype:
        k, v = (f"int{bits}" for bits in (self._stored.k_bits, self._stored.v_bits))
        return None if not self._stored.k_bits else k if k == v else (k, v)

    def write(self, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        """Stores each token, rounded by itself. No gradient passes through a cache.

        Args:
            k, v: [tokens, kv_heads, head dim].
            slots: int32 or int64 [tokens], all different. -1 is skipped. Any other that is out of range is refused on
                a CPU, and skipped on a GPU.
        """
        self._check_rows("k", k, self._dims[0])
        self._check_rows("v", v, self._dims[1])
        if k.requires_grad or v.requires_grad:
            k, v = k.detach(), v.detach()
        write_pages(WriteCall(k, v, slots, *self._stored))

    def read(self, slots: torch.Tensor, dtype: torch.dtype | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of what attention sees there: K and V as [*slots, kv_heads, head dim]. It runs in PyTorch."""
        _checks.tensor("slots", slots, _checks.INDICES, self.device)
        if dtype not in (None, *_checks.FLOATS, torch.float64):
            raise TypeError(f"dtype is {dtype!r}; it must be None, torch.float16, bfloat16, float32 or float64")
        if slots.is_cpu and slots.numel() and not 0 <= slots.min() <= slots.max() < self.pages * self.page_size:
            raise ValueError(f"slots holds one that is not among the cache's {self.pages * self.page_size}")
        return self._read(0, slots).to(dtype or self._dtype), self._read(1, slots).to(dtype or self._dtype)

    def copy_pages(self, source: torch.Tensor, target: torch.Tensor) -> None:
        """Copies whole pages as they are stored, as when a sequence forks. Both are vectors of page numbers."""
        for name, x in (("source", source), ("target", target)):
            _checks.tensor(name, x, _checks.INDICES, self.device)
            if x.ndim != 1 or x.shape != source.shape:
                raise ValueError(f"{name} has shape {list(x.shape)}; source and target must be vectors of one length")
            if x.is_cpu and len(x) and not 0 <= x.min() <= x.max() < self.pages:
                raise ValueError(f"{name} holds a page that is not among the cache's {self.pages}")
        for tensor in self._stored[:4]:
            if tensor is not None:
                tensor[target] = tensor[source]

    def _read(self, which: int, slots: torch.Tensor) -> torch.Tensor:
        """K for 0, and V for 1."""
        k_pages, v_pages, k_scales, v_scales, k_mean, k_bits, v_bits = self._stored
        own = (v_pages, v_scales, None, v_bits) if which else (k_pages, k_scales, k_mean, k_bits)
        return _paged.read(*own, self._dims[which], slots)

    def _mapped(self, function: Callable[[torch.Tensor], torch.Tensor]) -> KVCache:
        """A cache of other pages. `function` gets each tensor that has them, with the heads before the rows."""
        tensors: list[Any] = [x if x is None else function(x.transpose(1, 2)).transpose(1, 2) for x in self._stored[:4]]
        other = copy.copy(self)
        other._stored = _Stored._make([*tensors, *self._stored[4:]])
        return other

    def _check_rows(self, name: str, x: torch.Tensor, dim: int) -> None:
        """Pages of integers do not tell these."""
        _checks.tensor(name, x, (self._dtype,))
        if x.ndim != 3 or x.shape[2] != dim:
            raise ValueError(f"{name} has shape {list(x.shape)}; for this cache it must be [rows, heads, {dim}]")

    def __repr__(self) -> str:
        sizes = f"pages={self.pages}, page_size={self.page_size}, kv_heads={self._stored.k_pages.shape[2]}"
        rest = f"dtype={self.dtype}, device='{self.device}', kv_dtype={self.kv_dtype!r}"
        return f"KVCache({sizes}, head_dim={self._dims[0]}, {rest})"

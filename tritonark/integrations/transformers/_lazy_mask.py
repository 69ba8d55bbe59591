"""A mask that is a `Pattern` to our attention, and transformers' dense tensor to whatever else reads it.

Models slice, add to and overwrite the mask that they are given. The first operation that needs its elements makes the
dense tensor. From then on that tensor is the mask, for our attention too, since it may have been written to.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritonark.integrations.transformers._patterns import Pattern

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "grad", "grad_fn", "_base", "_version")
_FLAGS = ("is_cpu", "is_cuda", "is_xpu", "is_meta", "is_leaf", "is_nested", "is_sparse", "is_quantized", "is_mkldnn")
_METHODS = ("size", "dim", "numel", "__len__", "is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference")
# What the placeholder answers. torch.compile asks it for its layout.
NEED_NO_ELEMENTS = (
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, *_FLAGS)),
    *(getattr(Tensor, name) for name in (*_METHODS, "_is_view", "stride", "storage_offset", "untyped_storage")),
    torch.is_floating_point,
)
_EVERYTHING = slice(None)


class LazyMask(Tensor):
    """[batch, 1, queries, keys]: bool, or 0 and the least float."""

    pattern: Pattern
    whole: LazyMask | None  # that this is a view of
    part: Any  # the index that gave this view
    elements: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in NEED_NO_ELEMENTS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(args[0], LazyMask) and is_untouched(args[0]):
            result = _without_elements(func, args[0], args[1:], kwargs)
            if result is not None:
                return result
        return func(*_all_dense(args), **{name: _all_dense(value) for name, value in kwargs.items()})


def lazy_mask(
    pattern: Pattern, dtype: torch.dtype, device: torch.device | str, whole: LazyMask | None = None, part: Any = None
) -> LazyMask:
    placeholder = torch.zeros((), dtype=dtype, device=device).expand(pattern.batch, 1, pattern.queries, pattern.keys)
    mask = placeholder.as_subclass(LazyMask)
    mask.pattern, mask.whole, mask.part, mask.elements = pattern, whole, part, None
    return mask


def is_untouched(mask: LazyMask) -> bool:
    """Whether its pattern still tells its elements."""
    return mask.elements is None and (mask.whole is None or is_untouched(mask.whole))


def dense(mask: LazyMask) -> Tensor:
    if mask.whole is not None:
        return dense(mask.whole)[mask.part]
    if mask.elements is None:
        seen = mask.pattern.dense(mask.device)
        if mask.dtype != torch.bool:
            seen = torch.where(seen, seen.new_zeros((), dtype=mask.dtype), torch.finfo(mask.dtype).min)
        mask.elements = seen
    return mask.elements


def _all_dense(value: Any) -> Any:
    if isinstance(value, LazyMask):
        return dense(value)
    if type(value) in (list, tuple):
        return type(value)([_all_dense(each) for each in value])
    return value


def _without_elements(func: Any, mask: LazyMask, args: Sequence[Any], kwargs: dict[str, Any]) -> LazyMask | None:
    """What `generate`, accelerate and most models do to a mask on its way to attention."""
    if func is Tensor.__getitem__:
        return _sliced(mask, args[0])
    if func is Tensor.detach or (func is Tensor.contiguous and mask.whole is None):
        return mask
    if func is Tensor.clone:
        return lazy_mask(mask.pattern, mask.dtype, mask.device)
    if func is Tensor.to and not any(isinstance(each, Tensor) for each in args):
        before = torch.empty(0, 0, 0, 0, dtype=mask.dtype, device=mask.device)
        after = before.to(*args, **kwargs)
        if after.dtype == mask.dtype:
            stays = after.device == mask.device and not kwargs.get("copy") and not any(x is True for x in args[1:])
            return mask if stays else lazy_mask(mask.pattern.on(after.device), mask.dtype, after.device)
    return None


def _sliced(mask: LazyMask, part: Any) -> LazyMask | None:
    """Serves runs of queries and of keys."""
    slices = list(part) if isinstance(part, tuple) else [part]
    if slices and slices[0] is Ellipsis:
        slices = [_EVERYTHING] * (5 - len(slices)) + slices[1:]
    slices += [_EVERYTHING] * (4 - len(slices))
    if len(slices) != 4 or not all(isinstance(each, slice) and each.step is None for each in slices):
        return None
    if not all(end is None or isinstance(end, int) for each in slices for end in (each.start, each.stop)):
        return None
    pattern = mask.pattern
    sizes = pattern.batch, 1, pattern.queries, pattern.keys
    rows, heads, queries, keys = [_run(each, size) for each, size in zip(slices, sizes, strict=True)]
    if rows != (0, pattern.batch) or heads != (0, 1):
        return None
    if keys != (0, pattern.keys):
        if pattern.offsets is not None:
            return None
        pattern = pattern.of_keys(*keys)
    return lazy_mask(pattern.of_queries(*queries), mask.dtype, mask.device, mask, part)


def _run(part: slice, size: int) -> tuple[int, int]:
    """As `slice.indices`, which would fix a traced size."""

    def place(index: int | None, default: int) -> int:
        return default if index is None else max(index + size, 0) if index < 0 else min(index, size)

    first = place(part.start, 0)
    return first, max(first, place(part.stop, size))

"""Reads what one of transformers' mask functions means, by calling it on symbols in place of indices.

A mask function takes (batch, head, query, key) and says whether that query sees that key. The symbols know only the
arithmetic of causality, windows, chunks and packing. Anything else raises, and the function stays unread.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Kind = TypeVar("_Kind")


class _UnreadError(Exception):
    pass


def _require(condition: bool) -> None:
    if not condition:
        raise _UnreadError


def _tighter(a: int | None, b: int | None) -> int | None:
    return b if a is None else a if b is None else min(a, b)


def _with(symbol: _Kind, **fields: Any) -> _Kind:
    symbol = copy.copy(symbol)
    for name, value in fields.items():
        setattr(symbol, name, value)
    return symbol


class _Symbol:
    def __bool__(self) -> bool:
        raise _UnreadError

    def __eq__(self, other: object) -> Any:
        raise _UnreadError


class _Batch(_Symbol):
    pass


class _ForEachRow(_Symbol):
    def __init__(self, values: torch.Tensor) -> None:
        self.values = values


class Rule(_Symbol):
    """A query sees the keys from `left` before it to `right` after it, for which each of `same` equals its own."""

    device = None

    def __init__(self, left: int | None = None, right: int | None = None, by_table: bool = False) -> None:
        self.left, self.right, self.by_table = left, right, by_table  # whether those count in `position_ids`
        self.same: tuple[Index, ...] = ()
        self.only_where: torch.Tensor | None = None  # is not negative
        self.also_where: torch.Tensor | None = None  # is not negative, more is seen: an image's tokens see each other

    def to(self, _device: Any) -> Rule:
        return self

    def __and__(self, other: Rule) -> Rule:
        _require(isinstance(other, Rule) and (self.also_where is None or other.also_where is None))
        rule = Rule(_tighter(self.left, other.left), _tighter(self.right, other.right), self.by_table or other.by_table)
        rule.same = (*self.same, *other.same)
        rule.only_where = other.only_where if self.only_where is None else self.only_where
        rule.also_where = other.also_where if self.also_where is None else self.also_where
        return rule

    def __or__(self, other: Rule) -> Rule:
        _require(isinstance(other, Rule) and other.only_where is not None)
        _require(self.also_where is None and other.also_where is None)
        return _with(self, also_where=other.only_where)


class _Never(_Symbol):
    device = None

    def __or__(self, other: Rule) -> Rule:
        return other


class _Distance(_Symbol):
    """Between a query and a key."""

    def __init__(self, by_table: bool, is_absolute: bool = False) -> None:
        self.by_table, self.is_absolute = by_table, is_absolute

    def __abs__(self) -> _Distance:
        return _Distance(self.by_table, True)

    def __le__(self, most: int) -> Rule:
        _require(self.is_absolute and isinstance(most, int))
        return Rule(most, most, self.by_table)


class Index(_Symbol):
    """`(table[batch, index] - origins[batch] - less) // chunk`, of a query or a key. Any step may be absent."""

    def __init__(self, of_query: bool) -> None:
        self.of_query, self.less = of_query, 0
        self.table: torch.Tensor | None = None
        self.origins: torch.Tensor | None = None
        self.chunk: int | None = None

    @property
    def is_position(self) -> bool:
        return self.origins is None and self.chunk is None

    def new_ones(self, *_: Any, **__: Any) -> Rule:
        return Rule()

    def new_zeros(self, *_: Any, **__: Any) -> _Never:
        return _Never()

    def _check_facing(self, other: Any) -> None:
        _require(isinstance(other, Index) and other.of_query != self.of_query and other.table is self.table)

    def __sub__(self, other: Any) -> Any:
        _require(self.is_position and not self.less)
        if isinstance(other, int):
            return _with(self, less=other)
        if isinstance(other, _ForEachRow):
            return _with(self, origins=other.values)
        self._check_facing(other)
        _require(other.is_position and not other.less)
        return _Distance(self.table is not None)

    def __floordiv__(self, chunk: int) -> Index:
        _require(isinstance(chunk, int) and chunk > 0 and self.chunk is None and self.origins is not None)
        return _with(self, chunk=chunk)

    def _after(self, query: Index) -> int:
        """How far after the query this key lies when the two are equal."""
        self._check_facing(query)
        _require(query.of_query and query.is_position and self.is_position)
        return self.less - query.less

    def __le__(self, query: Index) -> Rule:
        return Rule(None, self._after(query), self.table is not None)

    def __gt__(self, query: Index) -> Rule:
        return Rule(-self._after(query) - 1, None, self.table is not None)

    def __ge__(self, least: int) -> Rule:
        _require(isinstance(least, int) and least == 0 and self.is_position and not self.less)
        rule = Rule()
        rule.only_where = self.table
        return rule

    def __eq__(self, other: Any) -> Any:
        self._check_facing(other)
        _require(other.origins is self.origins and other.chunk == self.chunk and not self.less and not other.less)
        _require(self.chunk is not None or (self.table is not None and self.origins is None))
        rule = Rule()
        rule.same = (self,)
        return rule


class _Lookups(torch.overrides.TorchFunctionMode):
    """Serves `tensor[batch]` and `tensor[batch, index]`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _require(func is torch.Tensor.__getitem__)
        table, where = args
        if isinstance(where, _Batch):
            return _ForEachRow(table)
        batch, index = where
        _require(isinstance(batch, _Batch) and index.is_position and index.table is None and not index.less)
        return _with(index, table=table)


def rule_of(mask_function: Callable[..., Any]) -> Rule | None:
    try:
        with _Lookups():
            rule = mask_function(_Batch(), _Symbol(), Index(True), Index(False))
    except Exception:  # arithmetic that the symbols lack fails in many ways
        return None
    return rule if isinstance(rule, Rule) else None

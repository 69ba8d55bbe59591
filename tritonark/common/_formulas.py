"""Arithmetic on lengths that can be replayed on other lengths.

While a plan is bound, each length or stride is a `Symbol`. It acts as the int that it is in the call at hand, and
records what is computed from it. Branching on one, or calling `int` on it, records a condition. So a plan can only
ever serve calls for which the code that bound it would have decided everything alike.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

Operation = Callable[[int, int], int]


class _UnmetError(Exception):
    """A condition does not hold."""


def _require(value: int, expected: int) -> int:
    if value != expected:
        raise _UnmetError
    return value


class Formulas:
    """A straight-line program over a list of ints. The first are the given sizes; then come constants and results."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._values = list(sizes)
        self._steps: list[tuple[int, Operation, int, int]] = []  # the places of a result and of its two operands
        self._places: dict[object, int] = {}

    def given(self, place: int) -> Any:
        return Symbol(self, place)

    def place_of(self, value: Symbol | int) -> int:
        """Where `evaluate` will put it."""
        if isinstance(value, Symbol):
            return value.place
        if value not in self._places:
            self._places[value] = len(self._values)
            self._values.append(value)
        return self._places[value]

    def value_at(self, place: int) -> int:
        return self._values[place]

    def apply(self, operation: Operation, left: Symbol | int, right: Symbol | int) -> Any:
        step = (operation, self.place_of(left), self.place_of(right))
        if step not in self._places:
            self._values.append(operation(self._values[step[1]], self._values[step[2]]))
            self._places[step] = len(self._values) - 1
            self._steps.append((self._places[step], *step))
        return Symbol(self, self._places[step])

    def evaluate(self, sizes: Sequence[int]) -> list[int] | None:
        """Every value for other sizes, or None if those break a condition."""
        values = self._values.copy()
        values[: len(sizes)] = sizes
        try:
            for place, operation, left, right in self._steps:
                values[place] = operation(values[left], values[right])
        except _UnmetError:
            return None
        return values


def _method(operation: Operation, *, neutral: int | None = None, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, other: Symbol | int) -> Any:
        if not isinstance(other, (Symbol, int)):
            return NotImplemented
        if isinstance(other, int) and other == neutral:
            return self
        return self.formulas.apply(operation, *((other, self) if reflected else (self, other)))

    return method


class Symbol:
    """An int that may differ between the calls of one plan. Code that binds plans annotates it as `int`."""

    __slots__ = ("formulas", "place")

    def __init__(self, formulas: Formulas, place: int) -> None:
        self.formulas, self.place = formulas, place

    def __index__(self) -> int:
        value = self.formulas.value_at(self.place)
        self.formulas.apply(_require, self, value)
        return int(value)

    def __bool__(self) -> bool:
        is_truth = type(self.formulas.value_at(self.place)) is bool
        return bool((self if is_truth else self != 0).__index__())

    def __repr__(self) -> str:
        return str(self.formulas.value_at(self.place))

    __add__ = __radd__ = _method(operator.add, neutral=0)
    __mul__ = __rmul__ = _method(operator.mul, neutral=1)
    __and__ = __rand__ = _method(operator.and_)
    __or__ = __ror__ = _method(operator.or_, neutral=0)
    __sub__, __rsub__ = _method(operator.sub, neutral=0), _method(operator.sub, reflected=True)
    __floordiv__, __rfloordiv__ = _method(operator.floordiv, neutral=1), _method(operator.floordiv, reflected=True)
    __mod__ = _method(operator.mod)
    __lt__, __le__, __gt__, __ge__ = map(_method, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__ = _method(operator.eq), _method(operator.ne)  # and so there is no hash: a key must be a real int


def computed(operation: Operation, left: Any, right: Any) -> int:
    """`operation(left, right)`, for ints or symbols."""
    symbol = left if isinstance(left, Symbol) else right
    result: int = (
        symbol.formulas.apply(operation, left, right) if isinstance(symbol, Symbol) else operation(left, right)
    )
    return result

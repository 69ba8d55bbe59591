"""Arithmetic on sizes. None of it branches on a size, so none of it narrows the lengths that a plan serves."""

from __future__ import annotations

import functools

from tritonark.common._formulas import computed


def _ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def ceil_div(value: int, step: int) -> int:
    return computed(_ceil_div, value, step)


def round_up(value: int, step: int) -> int:
    return computed(_round_up, value, step)


def smallest(*values: int) -> int:
    return functools.reduce(functools.partial(computed, min), values)


def largest(*values: int) -> int:
    return functools.reduce(functools.partial(computed, max), values)


def _power_of_two(least: int, floor: int) -> int:
    return max(1 << max(least - 1, 0).bit_length(), floor)


def power_of_two(least: int, floor: int = 1) -> int:
    return computed(_power_of_two, least, floor)

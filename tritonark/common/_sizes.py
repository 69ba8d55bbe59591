"""Arithmetic on sizes."""

from __future__ import annotations


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()

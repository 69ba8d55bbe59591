"""Checks on arguments that other libraries' signatures have and tritonark's ops do not."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any


def no_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p!r}; it must be 0, since these kernels are for inference")


def no_dropout_among(keywords: Mapping[str, Any]) -> None:
    """For a function whose original discards `dropout_p`, and so takes None too."""
    no_dropout(keywords.get("dropout_p") or 0)


def only_known(keywords: Mapping[str, object], known: Collection[str]) -> None:
    """The originals discard keywords that they do not know. Any of them might have been meant to change the result."""
    for name, value in keywords.items():
        if name not in known and value is not None:
            raise TypeError(
                f"{name} is given, but this function cannot honour it; leave it out. Beyond its named parameters it "
                f"takes {', '.join(known)}"
            )

"""Teaches each library about 4-bit layers as soon as the program imports it, before or after tritonark."""

from __future__ import annotations

import contextlib
import functools
import importlib

import wrapt

# A library's module, and the one of ours that builds on it.
_INTEGRATIONS = {
    "transformers.modeling_utils": "transformers",
    "diffusers.models.modeling_utils": "diffusers",
    "peft.tuners.tuners_utils": "_peft",
}


def _integrate(name: str, _library: object) -> None:
    """A release that is too old must still import. Whoever needs our module imports it again, and sees the error."""
    with contextlib.suppress(ImportError):
        importlib.import_module(f"tritonark.integrations.{name}")


def watch() -> None:
    for library, name in _INTEGRATIONS.items():
        wrapt.register_post_import_hook(functools.partial(_integrate, name), library)

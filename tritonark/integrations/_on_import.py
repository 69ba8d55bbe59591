"""Teaches each library about 4-bit layers as soon as the program imports it, before or after tritonark."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import wrapt

# A library's module, and the one of ours that builds on it.
_INTEGRATIONS = {
    "transformers.modeling_utils": "transformers",
    "diffusers.models.modeling_utils": "diffusers",
    "peft.tuners.tuners_utils": "_peft",
}


def _integrate(name: str, _library: object) -> None:
    """Any other release of the library must still import. Whoever needs our module imports it, and sees the error."""
    with contextlib.suppress(Exception):
        importlib.import_module(f"tritonark.integrations.{name}")


def wrap_on_import(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Wraps a library's function or method once its module is imported, if this release has it."""

    @wrapt.when_imported(module)
    def wrap(imported: Any) -> None:
        with contextlib.suppress(AttributeError):
            wrapt.wrap_function_wrapper(imported, name, wrapper)


def watch() -> None:
    for library, name in _INTEGRATIONS.items():
        wrapt.register_post_import_hook(functools.partial(_integrate, name), library)

"""Reads single tensors from safetensors files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import safetensors
import torch


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    """Not mapped, so that a tensor's memory is freed with the tensor."""
    try:
        with safetensors.safe_open(path, framework="pt", backend="pread") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file ({error}); fetch it again") from error


class Tensors:
    """The tensors in some files, read only when asked for."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths: dict[str, str] = {}
        for path in paths:
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118
                    if self.paths.setdefault(key, path) != path:
                        raise ValueError(f"{key} is in both {self.paths[key]} and {path}; it must be in one file")

    def read(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        keys, tensors = list(keys), {}
        for path in {self.paths[key] for key in keys}:
            with _opened(path) as file:
                tensors.update({key: file.get_tensor(key) for key in keys if self.paths[key] == path})
        return tensors

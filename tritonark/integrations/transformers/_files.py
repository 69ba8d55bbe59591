"""A checkpoint's files, in a folder or on the hub. Only JSON and safetensors are ever opened."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_SHARD_NAME = re.compile(r"[^/\\:]+\.safetensors")


class Folder:
    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name, self.options = name, {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}

    def find(self, file: str) -> str | None:
        return cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.options)

    def read_json(self, file: str, read: Callable[[Path], str | bytes] = Path.read_bytes) -> dict[str, Any] | None:
        if (path := self.find(file)) is None:
            return None
        try:
            content = json.loads(read(Path(path)))
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} holds a {type(content).__name__}; it must hold a JSON object")
        return content

    def weight_files(self, variant: str | None) -> list[str]:
        """The same files that transformers will pick."""
        suffix = f".{variant}" if variant else ""
        whole, index_name = f"model{suffix}.safetensors", f"model.safetensors.index{suffix}.json"
        if path := self.find(whole):
            return [path]
        # transformers reads the index again, and only as plain UTF-8.
        if (index := self.read_json(index_name, lambda path: path.read_text(encoding="utf-8"))) is None:
            raise FileNotFoundError(
                f"{self.name} has neither {whole} nor {index_name}. Rename a safetensors file that has another name; "
                "pickled weights (.bin, .pt) are never loaded"
            )
        if not all(isinstance(index.get(key), dict) for key in ("weight_map", "metadata")):
            raise ValueError(f"{index_name} of {self.name} must have the objects 'weight_map' and 'metadata'")
        for shard in index["weight_map"].values():
            if not (isinstance(shard, str) and _SHARD_NAME.fullmatch(shard)):
                raise ValueError(f"{index_name} names {shard!r}; a shard must be a .safetensors file beside the index")
        return [self._shard(shard, index_name) for shard in sorted(set(index["weight_map"].values()))]

    def _shard(self, shard: str, index_name: str) -> str:
        if (path := self.find(shard)) is None:
            raise FileNotFoundError(f"{self.name} lacks {shard}, which {index_name} names")
        return path

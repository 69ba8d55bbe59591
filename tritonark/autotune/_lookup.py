"""Chooses a call's config: from the user's cache, a shipped table, or the default."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TypeVar

import torch

from tritonark.autotune import _cache, _policy
from tritonark.autotune._cache import Entry
from tritonark.autotune._ops import written
from tritonark.autotune._tune import searching, tune
from tritonark.backends._gpus import is_capturing
from tritonark.kernels._interface import Kernels
from tritonark.kernels._space import DEFAULT, Settings, Shape, Space, UnfitConfigError

_T = TypeVar("_T")
_MOST_KNOWN = 8192
_known: dict[object, Settings] = {}  # for exact shapes and for buckets


class NotTunedError(RuntimeError):
    """`TRITONARK_AUTOTUNE` is `strict`, and a call has no tuned config, or no kernel to run."""


def with_tuned(bind: Callable[[Settings], _T], shape: Shape, kernels: Kernels, device: torch.device) -> _T:
    """`bind` of the shape's config, or of the default if that config does not fit the device."""
    context = (kernels, torch.get_num_threads(), _policy.stamp())
    if (settings := _known.get((shape, context))) is None:
        settings = _first_lookup(shape, kernels, device, context)
    try:
        return bind(settings)
    except UnfitConfigError as error:
        if not settings:
            raise
        _cache.warn(f"is using its default in place of the tuned config {dict(settings)}: {error}")
        _known[shape, context] = DEFAULT
        return bind(DEFAULT)


def _first_lookup(shape: Shape, kernels: Kernels, device: torch.device, context: object) -> Settings:
    """A cache of keys grows by a token at a time, so a new length in a known bucket must be quick too."""
    if shape.is_empty:
        return DEFAULT
    for recorder in tuple(_policy.recorders):
        recorder(shape)
    if (space := kernels.space) is None:
        return DEFAULT
    if len(_known) >= _MOST_KNOWN:
        _known.clear()
    bucket = ("bucket", space.bucket(shape), context)
    if (settings := _known.get(bucket)) is None:
        settings = _resolve(shape, kernels, space, device)
    _known[bucket] = _known[shape, context] = settings
    return settings


def _resolve(shape: Shape, kernels: Kernels, space: Space, device: torch.device) -> Settings:
    mode, budget = _policy.current()
    if not space.candidates(shape):
        return DEFAULT
    if entry := find(shape, space):
        return entry.config
    if mode == "strict":
        raise NotTunedError(_explain_miss(shape, space))
    if mode == "off":
        return DEFAULT
    if _is_captured(device):
        _policy.forget_lookups()  # so that a later call does search
        return DEFAULT
    with searching:
        try:
            return (find(shape, space) or tune(shape, kernels, space, device, budget)).config
        except torch.OutOfMemoryError:
            _cache.warn(f"has no room on {device} to tune {json.dumps(written(shape))}, and is using its default")
            return DEFAULT


def find(shape: Shape, space: Space, *, shipped: bool = True) -> Entry | None:
    key = written(space.bucket(shape)), space.machine()
    for load in (_cache.load, _cache.load_shipped) if shipped else (_cache.load,):
        if entry := load(*key):
            try:
                space.check(shape.op, entry.config)
            except ValueError as error:
                _cache.warn(f"is ignoring {_cache.path_of(*key)}: {error}. Warming up its shape replaces it")
            else:
                return entry
    return None


def _is_captured(device: torch.device) -> bool:
    """By a graph or by a tracer, either of which would take in the search as well."""
    if torch.compiler.is_compiling() or torch.fx._symbolic_trace.is_fx_symbolic_tracing() or torch._C._is_tracing():
        return True
    return is_capturing(device)


def _explain_miss(shape: Shape, space: Space) -> str:
    bucket, machine = written(space.bucket(shape)), space.machine()
    wanted = {**bucket, **machine._asdict()}

    def differences(entry: Entry) -> list[str]:
        held, defaults = {**entry.shape, **entry.machine._asdict()}, shape._field_defaults
        pairs = {name: [each.get(name, defaults.get(name)) for each in (held, wanted)] for name in {**wanted, **held}}
        return [f"{name} {theirs!r}, not {ours!r}" for name, (theirs, ours) in pairs.items() if theirs != ours]

    others = [entry for _, entry in _cache.cached() if isinstance(entry, Entry) and entry.shape["op"] == shape.op]
    nearest = min(map(differences, others), key=len, default=None)
    return (
        f"{_policy.MODE_VARIABLE} is strict, and {_cache.folder()} has no config for {json.dumps(written(shape))}. "
        + (f"The nearest entry has {'; '.join(nearest)}. " if nearest else "")
        + "Put that shape in a file, or list a run's shapes with tritonark.autotune.record, and run "
        f"`tritonark warmup file` on it. If that was done, point {_policy.FOLDER_VARIABLE} at the cache that it filled."
    )

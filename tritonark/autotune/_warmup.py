"""Tunes and compiles a list of shapes ahead of their first call."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tritonark.autotune import _policy
from tritonark.autotune._lookup import find
from tritonark.autotune._ops import written
from tritonark.autotune._search import Progress
from tritonark.autotune._shape_files import entries_in, read_shapes
from tritonark.autotune._tune import searching, trial_of, tune
from tritonark.backends import backend_for
from tritonark.backends._first_use import delaying_forks
from tritonark.backends._gpus import gpu_names
from tritonark.common import _checks
from tritonark.kernels._interface import kernels_on
from tritonark.kernels._space import DEFAULT, Shape, UnfitConfigError


@dataclass(frozen=True)
class Warmed:
    """What `warmup` did for one shape."""

    shape: dict[str, Any]
    status: str  # "tuned"; "cached" from before; "compiled", if it has nothing to tune; or on the command line "failed"
    config: dict[str, int] = field(default_factory=dict)  # empty for the default
    measured: dict[str, Any] = field(default_factory=dict)  # as in the cache


def usable_device(device: torch.device | str | None) -> torch.device:
    """By default, the current GPU if there is one."""
    if device is None:
        device = [*gpu_names(), "cpu"][0].partition(":")[0]
    device = _checks.device(device)
    if reason := backend_for(device).reason:
        raise ValueError(f"device is '{device}', which has no kernels to warm up: {reason}")
    device = torch.empty(0, device=device).device
    with delaying_forks:
        kernels_on(device)  # imports them
    return device


def _warm(shape: Shape, device: torch.device, budget: float, again: bool, progress: Progress) -> Warmed:
    kernels = kernels_on(device)
    assert kernels.space is not None
    trial = trial_of(shape, kernels, kernels.space, device)
    if not kernels.space.candidates(shape):
        trial.compile(DEFAULT)
        return Warmed(written(shape), "compiled")
    with searching:
        cached = None if again else find(shape, kernels.space, shipped=False)
        entry = cached or tune(shape, kernels, kernels.space, device, budget, trial, progress)
    try:
        trial.compile(entry.config)  # even if cached, since Triton keeps compiled kernels elsewhere
    except UnfitConfigError:  # at another length in its bucket, where calls will take the default
        trial.compile(DEFAULT)
    return Warmed(written(shape), "cached" if cached else "tuned", dict(entry.config), entry.measured)


def warm_each(
    shapes: Sequence[Shape], device: torch.device, budget: float, force: bool, progress: bool
) -> Iterator[Warmed]:
    """A shape that cannot be warmed up is "failed", and does not stop the others."""
    from tqdm import tqdm

    space, tuned = kernels_on(device).space, set()
    assert space is not None
    form = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with tqdm(total=len(shapes), disable=not progress, bar_format=form, mininterval=1, miniters=0, smoothing=0) as bar:
        for done, shape in enumerate(shapes):
            bar.set_description_str(f"{shape.op} {done + 1}/{len(shapes)}", refresh=not done)

            def show(share: float, done: int = done) -> None:
                bar.update(done + share - bar.n)

            try:
                result = _warm(shape, device, budget, force and space.bucket(shape) not in tuned, show)
            except (RuntimeError, ValueError, MemoryError) as error:
                result = Warmed(written(shape), "failed", measured={"error": str(error).strip()})
            tuned.add(space.bucket(shape))
            show(1)
            yield result


def warmup(
    shapes_or_path: str | os.PathLike[str] | Mapping[str, Any] | Iterable[Mapping[str, Any]],
    device: torch.device | str | None = None,
    *,
    budget: float = _policy.BUDGET,
    force: bool = False,
    progress: bool = False,
) -> list[Warmed]:
    """Tunes each shape that the cache lacks, and compiles its kernels. Each result is saved as soon as it is known.

    Args:
        shapes_or_path: a file from `record`, or its entries, such as
            `{"op": "linear", "tokens": [1, 256], "in_features": 4096, "out_features": 4096, "dtype": "bfloat16"}`.
        device: by default the current GPU, or else the CPU with the present number of threads.
        budget: about how many seconds the search for one shape may take.
        force: searches again for shapes that the cache has.
        progress: shows a bar on standard error.

    Raises:
        ValueError: before any work, for a mistake in a shape.
        RuntimeError: after all the others are done, if a shape could not be warmed up.
    """
    budget, force, device = _policy.checked_budget(budget), _checks.flag("force", force), usable_device(device)
    if isinstance(shapes_or_path, (str, os.PathLike)):
        shapes = read_shapes(entries_in(Path(shapes_or_path)), device, str(shapes_or_path))
    elif isinstance(shapes_or_path, Iterable):
        entries = [shapes_or_path] if isinstance(shapes_or_path, Mapping) else shapes_or_path
        shapes = read_shapes(entries, device, "shapes_or_path")
    else:
        raise TypeError(f"shapes_or_path is a {type(shapes_or_path).__name__}; it must be a path or a list of dicts")
    results = list(warm_each(shapes, device, budget, force, _checks.flag("progress", progress)))
    if failed := [result for result in results if result.status == "failed"]:
        first = f"{json.dumps(failed[0].shape)}: {failed[0].measured['error']}"
        raise RuntimeError(f"{len(failed)} of {len(results)} shapes could not be warmed up, such as {first}")
    return results

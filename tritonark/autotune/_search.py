"""A race among candidates. Each must be right to enter; then they take turns, and the slow ones drop out."""

from __future__ import annotations

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tritonark.autotune._clocks import Clock
from tritonark.autotune._ops import Trial
from tritonark.backends._first_use import delaying_forks
from tritonark.backends._toolchain import CannotCompileError
from tritonark.kernels._space import Settings

_SAMPLE_SECONDS = 0.004
_ADMISSION_SHARE = 0.6  # of the budget
_LEAST_ROUNDS, _QUIET_ROUNDS, _MOST_ROUNDS = 3, 9, 41
_QUIET = 0.01  # noise below which further rounds would change nothing
_FINALISTS = 3
_WINS_NEEDED = 2 / 3  # of its rounds against the default

# After this many rounds, a candidate stays if it is within this factor of the best, and among this share of the field.
# A quiet machine allows a smaller factor.
_CUTS = {2: (1.5, 1.0), 4: (1.25, 0.5), 8: (1.12, 0.5), 16: (1.06, 0.5)}

Progress = Callable[[float], None]  # takes the share of the search that is done


class Outcome(NamedTuple):
    winner: Settings
    seconds: float
    default_seconds: float | None  # None if the default was skipped
    timed: int
    failed: list[tuple[Settings, str]]  # to compile or launch, and why
    wrong: list[Settings]
    untried: int  # for lack of time


@dataclass
class _Runner:
    settings: Settings
    launch: Callable[[], None]
    samples: list[float] = field(default_factory=list)  # one from each round

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)


def search(
    trial: Trial, candidates: Sequence[Settings], clock: Clock, budget: float, compilers: int, progress: Progress
) -> Outcome:
    """The first two candidates are tried whatever the budget. `compilers` threads compile at once."""
    start = time.monotonic()
    runners: list[_Runner] = []
    failed: list[tuple[Settings, str]] = []
    wrong: list[Settings] = []
    once = 0.0  # about what a launch takes
    for number, settings in enumerate(candidates):
        if number % compilers == 0:
            race = max(_LEAST_ROUNDS * once * (len(runners) + 1), (1 - _ADMISSION_SHARE) * budget)
            if number >= 2 and runners and time.monotonic() + race > start + budget:
                break
            if compilers > 1:
                _compile_together(trial, candidates[number : number + compilers])
        try:
            with delaying_forks:  # a child would inherit the lock of the trial's cached properties
                is_right = trial.is_right(settings)
            if is_right:
                runners.append(_Runner(settings, trial.launcher(settings)))
                once = once or clock.seconds(runners[0].launch, 1)
            else:
                wrong.append(settings)
        except Exception as error:  # compilers fail in many ways
            if isinstance(error, CannotCompileError) and not settings:
                raise
            failed.append((settings, f"{type(error).__name__}: {str(error).strip():.300}"))
        progress(_ADMISSION_SHARE * (number + 1) / len(candidates))
    if not runners:
        if any(error.startswith(torch.OutOfMemoryError.__name__) for _, error in failed):
            raise torch.OutOfMemoryError("there is no room for the scratch tensors")
        first = f"; the first with {failed[0][1]}" if failed else ""
        raise RuntimeError(f"no config works: {len(wrong)} gave wrong results and {len(failed)} failed{first}")

    default = next((runner for runner in runners if not runner.settings), None)
    deadline = max(start + budget, time.monotonic() + (1 - _ADMISSION_SHARE) * budget)  # compiling may have run over
    winner = _race(runners, default, clock, deadline, progress)
    untried = len(candidates) - len(runners) - len(failed) - len(wrong)
    default_seconds = None if default is None else default.seconds
    return Outcome(winner.settings, winner.seconds, default_seconds, len(runners), failed, wrong, untried)


def _compile_together(trial: Trial, candidates: Sequence[Settings]) -> None:
    """Nothing is learned here: a failure happens again when the candidate is checked."""
    with ThreadPoolExecutor(len(candidates)) as pool:
        for settings in candidates:
            pool.submit(trial.bind, settings)


def _race(
    runners: list[_Runner], default: _Runner | None, clock: Clock, deadline: float, progress: Progress
) -> _Runner:
    once = clock.seconds((default or runners[0]).launch, 1)
    calls = min(math.ceil(_SAMPLE_SECONDS / max(once, 1e-9)), clock.most_calls)
    order = random.Random(0)
    for rounds in range(1, _MOST_ROUNDS + 1):
        start = time.monotonic()
        for runner in order.sample(runners, len(runners)):
            runner.samples.append(clock.seconds(runner.launch, calls))
        runners = sorted(runners, key=lambda runner: runner.seconds)
        affordable = (deadline - time.monotonic()) / max(time.monotonic() - start, 1e-9)  # more rounds like this one
        noise = statistics.median(runner.seconds / min(runner.samples) - 1 for runner in runners)
        factor, share = _CUTS.get(rounds, (math.inf, 1.0))
        factor = min(factor, 1.05 + 20 * noise) if rounds in _CUTS else factor
        runners = _survivors(runners, default, factor, min(share, affordable / _LEAST_ROUNDS))
        progress(_ADMISSION_SHARE + (1 - _ADMISSION_SHARE) * rounds / _MOST_ROUNDS)
        decided = len(runners) == 1 or (rounds >= _QUIET_ROUNDS and noise < _QUIET)
        if rounds >= _LEAST_ROUNDS and (decided or affordable < 1):
            break
    return next(runner for runner in runners if default is None or runner is default or _beats(runner, default))


def _survivors(ranked: list[_Runner], default: _Runner | None, factor: float, share: float) -> list[_Runner]:
    """Other programs only ever add time, so a candidate's best sample speaks for it. The default always stays."""
    most, limit = max(math.ceil(share * len(ranked)), _FINALISTS), factor * ranked[0].seconds
    return [
        runner
        for place, runner in enumerate(ranked)
        if runner is default or place == 0 or (place < most and min(runner.samples) <= limit)
    ]


def _beats(runner: _Runner, default: _Runner) -> bool:
    """A lucky median is not enough."""
    wins = sum(ours < theirs for ours, theirs in zip(runner.samples, default.samples, strict=True))
    return wins >= _WINS_NEEDED * len(runner.samples)

"""The race, with a clock and a trial that are made up."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tritonark.autotune import _search
from tritonark.kernels._space import DEFAULT, REFERENCE_TILE

pytestmark = pytest.mark.cpu_only


class World:
    """Each candidate takes the given seconds, raises the given error, or is "wrong" and the fastest of all."""

    most_calls = 4

    def __init__(self, *fates, noise=0.0, compile_seconds=0.0, seed=0):
        self.candidates = [REFERENCE_TILE, DEFAULT, *({"n": n} for n in range(2, len(fates)))]
        self.fates, self.noise, self.compile_seconds, self.random = fates, noise, compile_seconds, random.Random(seed)
        self.now, self.checked, self.timed = 0.0, [], []

    def launcher(self, settings):
        return lambda: self.candidates.index(settings)

    def bind(self, settings):
        pass

    def is_right(self, settings):
        self.checked.append(settings)
        self.now += self.compile_seconds
        if isinstance(fate := self.fates[self.candidates.index(settings)], Exception):
            raise fate
        return fate != "wrong"

    def seconds(self, launch, calls):
        self.timed.append(launch())
        fate = self.fates[launch()]
        seconds = 1e-9 if fate == "wrong" else fate * (1 + self.random.expovariate(1) * self.noise)
        self.now += seconds * calls
        return seconds

    def settle(self):
        pass

    def search(self, budget=60.0, compilers=1):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_search, "time", SimpleNamespace(monotonic=lambda: self.now))
            return _search.search(self, self.candidates, self, budget, compilers, lambda _: None)


@given(st.lists(st.integers(1, 10_000), min_size=2, max_size=40, unique=True), st.sampled_from([1, 4]))
def test_the_fastest_wins_whichever_it_is(microseconds, compilers):
    world = World(*(each / 1e6 for each in microseconds))
    outcome = world.search(compilers=compilers)
    assert outcome.winner == world.candidates[microseconds.index(min(microseconds))]
    assert world.checked[0] == REFERENCE_TILE and outcome.timed == len(microseconds)
    assert (outcome.seconds, outcome.default_seconds) == (min(microseconds) / 1e6, microseconds[1] / 1e6)


def test_the_reference_tile_wins_by_a_hair():
    assert World(0.00999, 0.01, 0.02).search().winner == REFERENCE_TILE


def test_failing_and_wrong_candidates_are_skipped_and_counted():
    world = World(RuntimeError("out of registers"), 0.02, "wrong", 0.01, MemoryError(), "wrong")
    outcome = world.search()
    assert outcome.winner == {"n": 3} and outcome.timed == 2 and outcome.wrong == [{"n": 2}, {"n": 5}]
    assert outcome.failed == [(REFERENCE_TILE, "RuntimeError: out of registers"), ({"n": 4}, "MemoryError: ")]
    assert set(world.timed) == {1, 3}


def test_a_wrong_default_cannot_win_either():
    outcome = World(0.02, "wrong", 0.01).search()
    assert outcome.winner == {"n": 2} and outcome.default_seconds is None


def test_no_working_candidate_is_an_error_with_the_cause():
    with pytest.raises(RuntimeError, match=r"1 gave wrong results and 1 failed; the first with OSError: no compiler"):
        World(OSError("no compiler"), "wrong").search()


def test_an_interrupt_is_no_failure_of_a_candidate():
    world = World(0.01, 0.01)
    world.is_right = lambda _: (_ for _ in ()).throw(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        world.search()


def test_candidates_take_turns_and_slow_ones_drop_out_early():
    world = World(0.0101, 0.0102, 0.01, 0.05, 0.013)
    world.search()
    turns = world.timed[2:]
    assert sorted(turns[:5]) == sorted(turns[5:10]) == [0, 1, 2, 3, 4]
    counts = Counter(turns)
    assert counts[3] == counts[4] == 2 and counts[0] == counts[1] == counts[2] == 9


def test_noise_buys_more_rounds():
    world = World(0.0101, 0.0102, 0.01, noise=0.1)
    world.search()
    assert world.timed.count(1) > 30


@pytest.mark.parametrize(("seconds", "compile_seconds"), [(0.5, 0.5), (0.001, 5.0), (2.0, 2.0)])
def test_the_budget_holds(seconds, compile_seconds):
    world = World(*(seconds * (1 + n / 1000) for n in range(60)), compile_seconds=compile_seconds)
    outcome = world.search(budget=60)
    assert world.now <= 70 and outcome.timed + outcome.untried == 60 and outcome.timed >= 2


def test_the_reference_and_the_default_are_tried_on_any_budget():
    outcome = World(2.0, 1.0, 0.5, compile_seconds=9).search(budget=0.001)
    assert (outcome.winner, outcome.timed, outcome.untried) == (DEFAULT, 2, 1)


def test_noise_seldom_costs_five_percent_and_never_much_against_the_default():
    picks = []
    for seed in range(60):
        fates = [0.01 * (1 + random.Random(seed * 99 + n).random() * 0.3) for n in range(30)]
        world = World(*fates, noise=0.1, seed=seed)
        picks.append((fates[world.candidates.index(world.search().winner)], min(fates), fates[1]))
    assert sum(pick > 1.05 * best for pick, best, _ in picks) <= 3
    assert all(pick <= 1.02 * default for pick, _, default in picks)

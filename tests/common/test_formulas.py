"""Replayed formulas give what the code would have, or say that they cannot."""

from hypothesis import given
from hypothesis import strategies as st

from tritonark.common._formulas import Formulas
from tritonark.common._sizes import ceil_div, largest, power_of_two, round_up, smallest

sizes = st.lists(st.integers(0, 70), min_size=2, max_size=2)


def straight(a, b):
    return [
        a + 0,
        1 * b,
        7 - a,
        (a | b) % 4,
        100 // (b + 1),
        a * (b > 3),
        smallest(a, b, 9),
        largest(a, b),
        power_of_two(a, 4),
    ]


def branching(a, b):
    if not b or min(a, b) > 20:
        return [round_up(a, 16)]
    return [ceil_div(a, b), *(b + i for i in range(a // 32))]


def replayed(code, first, second):
    formulas = Formulas(first)
    places = [formulas.place_of(result) for result in code(*map(formulas.given, range(2)))]
    values = formulas.evaluate(second)
    return values and [values[place] for place in places]


@given(sizes, sizes)
def test_code_without_branches_serves_all_sizes(first, second):
    assert replayed(straight, first, second) == straight(*second)


@given(sizes, sizes)
def test_code_with_branches_serves_only_sizes_that_take_the_same_ones(first, second):
    assert replayed(branching, first, first) == branching(*first)
    assert replayed(branching, first, second) in (None, branching(*second))


def test_a_condition_comes_before_the_division_that_it_guards():
    assert replayed(branching, [5, 2], [5, 0]) is None
    assert replayed(branching, [5, 2], [9, 4]) == [3]

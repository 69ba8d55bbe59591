"""Ways to see what a call's plan launches, on any backend."""

import copy
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from tritonark.kernels._plan import IN_TORCH, Plan, evaluated, with_tensors
from tritonark.plans import _op, _run


class Launch(NamedTuple):
    meta: object  # a GPU kernel's META, or a CPU kernel's constexprs
    arguments: tuple  # with tensors for buffers. Scratch is a copy, as the call left it


def name_of(step):
    return step.function.variant.function.__name__ if hasattr(step.function, "variant") else step.function.name


@contextmanager
def each_run(watch):
    """Calls `watch(sized, memories)` at the end of each run of a plan."""
    run = _run.Sized.run

    def watched(sized, *arguments):
        twin = copy.copy(sized)
        twin._stages = [*sized._stages, lambda memories, _: watch(sized, memories)]
        return run(twin, *arguments)

    with mock.patch.object(_run.Sized, "run", watched):
        yield


@contextmanager
def launched(*names):
    """Records each launch of the kernels with these names, or of any."""
    seen = []

    def record(sized, memories):
        steps = [step for step in sized.plan.steps if step.runner is not IN_TORCH]
        if steps := [step for step in steps if not names or name_of(step) in names]:
            first, sizes = sized.plan.first_scratch, evaluated(tuple(sized.plan.scratch), sized.values)
            copies = [x.view(torch.uint8)[:nbytes].clone() for x, nbytes in zip(memories[first:], sizes, strict=True)]
        for step in steps:
            arguments = with_tensors(evaluated(step.arguments, sized.values), memories[:first] + copies)
            if variant := getattr(step.function, "variant", None):  # a runner may add arguments of Triton's own
                seen.append(Launch(variant.meta, arguments[: variant.function.arg_names.index("META")]))
            else:
                seen.append(Launch(step.function.constants, arguments))

    with each_run(record):
        yield seen


@contextmanager
def bindings():
    """A mock that counts the plans that are bound."""
    with mock.patch.object(_op, "Bound", wraps=_op.Bound) as bound:
        yield bound


@contextmanager
def new_plans():
    """For patches that change what a plan holds."""
    _op.forget_plans()
    try:
        yield
    finally:
        _op.forget_plans()


@contextmanager
def separate_scratch():
    """Each area of scratch is an allocation of its own, so that straying from one can be seen."""

    def area(plan, nbytes):
        plan.scratch.append(nbytes)
        return plan.first_scratch + len(plan.scratch) - 1, 0

    with new_plans(), mock.patch.object(Plan, "_area", area), mock.patch.object(_run, "_KEPT_BYTES", -1):
        yield


def fill_kept_scratch(byte=0xFF):
    """What this thread's next CPU calls will find there. The default is NaN in every float dtype."""
    if _run._KEPT_BYTES > 0:
        _run.kept_scratch(torch.empty(0, device="cpu")).fill_(byte)

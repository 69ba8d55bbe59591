"""GPUs to plan for when there is none."""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from tests.launches import new_plans
from tritonark.backends._gpus import Gpu
from tritonark.kernels import _interface
from tritonark.kernels._plan import Step, evaluated

GPUS = {
    "sm_80": Gpu("cuda", 0, 80, 108, 166912),
    "sm_89": Gpu("cuda", 0, 89, 128, 101376),
    "sm_90": Gpu("cuda", 0, 90, 132, 232448),
    "sm_120": Gpu("cuda", 0, 120, 170, 101376),
    "bmg": Gpu("xpu", 0, 0, 20, 131072, "Arc Pro B60, 20 Xe cores"),
    "dg2": Gpu("xpu", 0, 0, 32, 65536, "Arc A770, 32 Xe cores", matrix_units=False),
    "portable": Gpu("portable", 0, 90, 4, 232448),  # Hopper's plans, without its instructions
}


class Pretender:
    """A runner that hands each launch to a function."""

    def __init__(self, launch):
        self.launch = launch

    def bind(self, steps, _plan):
        def run(values, memories, _addresses):
            for step in steps:
                self.launch(step.function.variant, *evaluated((step.programs, step.arguments), values), memories)

        return lambda values: partial(run, values)


@contextmanager
def pretending(gpu, launch=None, *, computes=False):
    """CPU tensors take the GPU path: all of it, or as far as `launch(variant, programs, buffers, memories)`.

    Unless that `computes` what the kernels would, their 4-bit form is taken on trust.
    """
    from tritonark.kernels.gpu._backend import GpuKernels
    from tritonark.kernels.gpu._launch import Variant
    from tritonark.kernels.gpu.attention import _int4_check

    kernels, runner = GpuKernels(gpu), Pretender(launch)

    def add(variant, plan, programs, *arguments):
        if programs:
            plan.steps.append(Step(runner, SimpleNamespace(variant=variant), programs, arguments))

    with (
        new_plans(),
        mock.patch.multiple(_interface, _kernels_of=lambda _: kernels, backend_for=lambda _: None),
        mock.patch.object(Variant, "launch", add if launch else Variant.launch),
        mock.patch.object(Gpu, "device", torch.device("cpu")),
        mock.patch.multiple(_int4_check, _refusals={}, _passed=set()),
        mock.patch.object(_int4_check, "_check", _int4_check._check if computes else lambda *_: None),
    ):
        yield

"""Where `pytest --device NAME` runs the ops.

"cpu", "cuda" and "xpu" are what they say. "interpreter" runs the GPU kernels on CPU tensors with Hopper's plans, and
"interpreter-xpu" with Battlemage's: see tests/kernels/gpu/test_without_hardware.py.
"""

import os
from contextlib import contextmanager

import pytest
import torch

from tests.kernels.gpu.models import GPUS, pretending
from tests.launches import separate_scratch
from tritonark.backends import _gpus
from tritonark.kernels._interface import kernels_on

NAME = "cpu"


def is_gpu():
    return NAME != "cpu"


def is_interpreted():
    return NAME.startswith("interpreter")


def kernels():
    return kernels_on(torch.empty(0).device)


def has_fp8():
    return kernels().fp8


def is_intel():
    return NAME.endswith("xpu")


def act_as_ampere():
    """Hopper then runs Ampere's plans and `mma.sync`. It emulates the 4-bit one: exactly, but slowly."""
    describe = _gpus.describe
    os.environ["DISABLE_MMA_V3"] = "1"
    _gpus.describe = lambda *device: describe(*device)._replace(capability=80)


@contextmanager
def chosen():
    if is_interpreted():
        from tests.kernels.gpu import interpreter

        with (
            pretending(GPUS["bmg" if is_intel() else "portable"], interpreter.launch, computes=True),
            separate_scratch(),
        ):
            yield "cpu"
    else:
        torch.set_default_device(NAME if is_gpu() else None)
        try:
            yield NAME
        finally:
            torch.set_default_device(None)


@contextmanager
def unobserved():
    """A default device is a mode that observes every call, which then goes through PyTorch's dispatcher."""
    torch.set_default_device(None)
    try:
        yield
    finally:
        torch.set_default_device(NAME if is_gpu() and not is_interpreted() else None)


def interpreted(value, **vendors):
    """One value of a test's parameter, for which CI also runs it in the interpreter."""
    return pytest.param(value, marks=pytest.mark.interpreted(**vendors))

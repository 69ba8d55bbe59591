"""Where `pytest --device NAME` runs the ops.

"cpu", "cuda" and "xpu" are what they say. "interpreter" runs the GPU kernels on CPU tensors with Hopper's plans, and
"interpreter-xpu" with Battlemage's: see tests/gpu/test_interpreted.py.
"""

from contextlib import contextmanager
from unittest import mock

import torch

from tests.kernels.gpu.models import GPUS, pretending
from tritonark.kernels import _dispatch

NAME = "cpu"


def is_gpu():
    return NAME != "cpu"


def is_interpreted():
    return NAME.startswith("interpreter")


def has_fp8():
    return _dispatch.kernels_for(torch.empty(0)).fp8


def is_intel():
    return NAME.endswith("xpu")


@contextmanager
def chosen():
    if is_interpreted():
        from tests.kernels.gpu import interpreter

        with pretending(GPUS["bmg" if is_intel() else "portable"], interpreter.launch):
            yield "cpu"
    else:
        torch.set_default_device(NAME if is_gpu() else None)
        try:
            yield NAME
        finally:
            torch.set_default_device(None)


@contextmanager
def unobserved():
    """A default device is a mode that observes every call, and observed calls take no warm path."""
    torch.set_default_device(None)
    try:
        yield
    finally:
        torch.set_default_device(NAME if is_gpu() and not is_interpreted() else None)


@contextmanager
def gpu_launches(*names):
    """Records (plan, arguments) for each launch of the GPU kernels with these names, or of any."""
    from tritonark.kernels.gpu._launch import Variant

    launch, launches = Variant.__call__, []

    def spy(variant, programs, *arguments):
        if not names or variant.function.__name__ in names:
            launches.append((variant.plan, arguments))
        launch(variant, programs, *arguments)

    with mock.patch.object(Variant, "__call__", spy):
        yield launches

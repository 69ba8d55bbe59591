"""GPUs to plan for when there is none."""

from contextlib import contextmanager
from unittest import mock

from tritonark.backends._gpus import Gpu
from tritonark.kernels import _dispatch

GPUS = {
    "sm_80": Gpu("cuda", 0, 80, 108, 166912),
    "sm_89": Gpu("cuda", 0, 89, 128, 101376),
    "sm_90": Gpu("cuda", 0, 90, 132, 232448),
    "sm_120": Gpu("cuda", 0, 120, 170, 101376),
    "bmg": Gpu("xpu", 0, 0, 20, 131072, "Arc Pro B60, 20 Xe cores"),
    "portable": Gpu("portable", 0, 90, 4, 232448),  # Hopper's plans, without its instructions
}


@contextmanager
def pretending(gpu, launch):
    """CPU tensors take the GPU backend's path, as far as `launch(variant, programs, *arguments)`."""
    from tritonark.kernels.gpu._backend import GpuKernels
    from tritonark.kernels.gpu._launch import Variant

    kernels = GpuKernels(gpu)
    with (
        mock.patch.multiple(_dispatch, _kernels_of=lambda _: kernels, _cpu_backend_now=lambda: None),
        mock.patch.object(Variant, "__call__", launch),
    ):
        yield

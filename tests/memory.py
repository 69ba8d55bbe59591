"""Ways to see which memory a call touches and allocates."""

import ctypes
import mmap
from contextlib import contextmanager
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from tests.launches import new_plans, separate_scratch


def fenced(x, at_end):
    """A copy of `x` that starts or ends at a page which may not be touched."""
    page, size = mmap.PAGESIZE, x.numel() * x.element_size()
    if not size:
        return x
    inner = -(-size // page) * page
    memory = mmap.mmap(-1, inner + 2 * page)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for fence in (start, start + page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), ctypes.c_size_t(page), 0) == 0
    offset = page + (inner - size if at_end else 0)
    return torch.frombuffer(memory, dtype=x.dtype, count=x.numel(), offset=offset).view(x.shape).copy_(x)


@contextmanager
def unreadable(*tensors):
    """Reading these tensors, which must be whole pages, crashes the process."""

    def protect(access):
        for x in tensors:
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(x.nbytes), access) == 0

    protect(0)
    try:
        yield
    finally:
        protect(mmap.PROT_READ | mmap.PROT_WRITE)


@contextmanager
def fenced_allocations(at_end):
    """Fences the results, and each area of scratch."""
    new_empty = torch.Tensor.new_empty
    with (
        separate_scratch(),
        mock.patch.object(torch.Tensor, "new_empty", lambda *a, **k: fenced(new_empty(*a, **k), at_end)),
    ):
        yield


def allocations(call):
    """The bytes that each torch op allocates, with no scratch kept from earlier calls."""
    with (
        new_plans(),
        mock.patch("tritonark.plans._run._KEPT_BYTES", -1),
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
    ):
        call()
    return [max(event.self_cpu_memory_usage, 0) for event in profiler.events()]

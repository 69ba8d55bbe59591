"""A small call of each op, its shape, and ways to see and to plant its config."""

from contextlib import contextmanager
from unittest import mock

import torch

import tritonark
from tests import devices
from tests.attention.oracle import random_qkv
from tests.launches import each_run, new_plans
from tritonark import Int4Weight
from tritonark.autotune import _cache
from tritonark.autotune._ops import written
from tritonark.autotune._shape_files import read_shape
from tritonark.plans._op import Op

SHAPES = {
    "attention": {"op": "attention", "heads": 2, "seq": 100, "head_dim": 64, "dtype": "float16"},
    "linear": {"op": "linear", "tokens": 20, "in_features": 256, "out_features": 96, "dtype": "float16"},
    "moe": {"op": "moe", "tokens": 20, "experts": 4, "top_k": 2, "hidden": 128, "intermediate": 64, "dtype": "float16"},
}


def call_of(op, length=None):
    def weight(*shape):
        return Int4Weight.quantize(torch.randn(shape).half() / 8)

    torch.manual_seed(0)
    if op == "attention":
        function, arguments = tritonark.sageattn, random_qkv(length or 100, length or 100, dtype=torch.float16)
    elif op == "linear":
        function, arguments = tritonark.w4a16_linear, (torch.randn(length or 20, 256).half(), weight(96, 256))
    else:
        routing = torch.randn(length or 20, 4).softmax(1).topk(2)
        tensors = torch.randn(length or 20, 128).half(), weight(4, 128, 128), weight(4, 128, 64)
        function, arguments = tritonark.fused_moe, (*tensors, *routing)

    def call(**options):
        return function(*arguments, **options)

    call.arguments = arguments
    return call


def shape_of(entry):
    [shape] = read_shape(entry, torch.empty(0).device)
    return shape


def entry_for(op, config, **machine):
    space = devices.kernels().space
    return _cache.Entry(written(space.bucket(shape_of(SHAPES[op]))), space.machine()._replace(**machine), config, {})


@contextmanager
def configs_used():
    """The settings of each plan that runs, in order."""
    used, sized_by = [], Op.sized

    def sized(op, call, kernels, settings, results):
        labelled = sized_by(op, call, kernels, settings, results)
        labelled.settings = dict(settings)
        return labelled

    with new_plans(), mock.patch.object(Op, "sized", sized), each_run(lambda sized, _: used.append(sized.settings)):
        yield used

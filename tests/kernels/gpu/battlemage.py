"""Lets Intel's Triton compile for Battlemage with no device.

CI has triton-xpu 3.3, the last release on PyPI. It lacks tensor descriptors and some of the language. Block pointers
stand in for the first. Made outside a loop and advanced inside it, they are pipelined.
"""

import os
import types

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.language import core

IS_OLD = triton.__version__.startswith("3.3.")
FEATURES = {
    "has_subgroup_matrix_multiply_accumulate": True,
    "has_subgroup_2d_block_io": True,  # as 3.3 names these two
    "has_bfloat16_conversions": True,
    "has_2d_block_io": True,
    "has_bfloat16_conversion": True,
    "__intel_already_queried_extensions__": True,
}
LIMITS = {"sub_group_sizes": [16, 32], "max_num_sub_groups": 64, "driver_version": "1.14.39122"}
TARGET = GPUTarget("xpu", FEATURES | LIMITS, 16 if IS_OLD else 32)

_trans = tl.trans


@core.builtin
def make_tensor_descriptor(start, shape, strides, block_shape, _builder=None):
    def pointer(step):
        sizes = [list(sizes)[::step] for sizes in (shape, strides, [core.constexpr(0)] * 2, block_shape, [1, 0])]
        return tl.make_block_ptr(start, *sizes, _builder=_builder)

    return core.tuple([pointer(1), pointer(-1)])


@core.builtin
def load_tensor_descriptor(pointers, offsets, _builder=None):
    def load(step):
        block = tl.advance(pointers[step < 0], list(offsets)[::step], _builder=_builder)
        return tl.load(block, boundary_check=(0, 1), _builder=_builder)

    tile = load(1)
    tile.load_transposed = lambda: load(-1)
    return tile


@core.builtin
def store_tensor_descriptor(pointers, offsets, x, _builder=None):
    tl.store(tl.advance(pointers[0], offsets, _builder=_builder), x, boundary_check=(0, 1), _builder=_builder)


@core.builtin
def trans(x, _builder=None):
    """Later releases fuse a transpose into a descriptor's load."""
    return x.load_transposed() if hasattr(x, "load_transposed") else _trans(x, _builder=_builder)


def install():
    """Either backend would build a SYCL module only to name the chip."""
    if IS_OLD:
        add_what_is_missing(triton.backends.backends["intel"].compiler)
    else:
        os.environ["TRITON_INTEL_DEVICE_ARCH"] = "bmg"


def add_what_is_missing(backend):
    parse_options, add_stages = backend.parse_options, backend.add_stages

    def parse_later_options(self, options):
        return parse_options(self, options | {"grf_mode": "large"} if options.get("grf_mode") == "256" else options)

    nameless = types.SimpleNamespace(parse_device_arch=lambda _: "")
    backend.__init__.__globals__["compile_module_from_src"] = lambda *_: nameless
    backend.parse_options, triton.compiler.ASTSource.language = parse_later_options, None
    backend.add_stages = lambda self, stages, options, _language=None: add_stages(self, stages, options)
    tl.make_tensor_descriptor, tl.load_tensor_descriptor = make_tensor_descriptor, load_tensor_descriptor
    tl.store_tensor_descriptor, tl.trans = store_tensor_descriptor, trans
    core.constexpr.__getattr__ = lambda self, name: getattr(self.__dict__["value"], name)

"""Runs the GPU kernels on CPU tensors in Triton's interpreter, which needs TRITON_INTERPRET=1 from the start."""

import sys
import warnings
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

import tritonark.kernels.gpu._backend  # noqa: F401
from tritonark.kernels._plan import with_tensors
from tritonark.kernels.gpu import _arithmetic

NARROW = {tl.bfloat16: (torch.bfloat16, np.uint16), tl.float8e4nv: (torch.float8_e4m3fn, np.uint8)}
EXTENTS = []
RUNNING = SimpleNamespace(int4_mma=False)


def widened(handle):
    if handle.dtype.scalar not in NARROW:
        return handle
    values = torch.from_numpy(np.array(handle.data)).view(NARROW[handle.dtype.scalar][0]).float()
    return interpreter.TensorHandle(values.numpy(), tl.float32)


def converted(_builder, handle, target, *_):
    """The interpreter holds these two types as bits. By itself it truncates them, and multiplies the bits."""
    data, target = widened(handle).data, target.scalar
    if target not in NARROW:
        return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(target)), target)
    dtype, bits = NARROW[target]
    narrow = torch.from_numpy(np.array(data, np.float32)).to(dtype)
    return interpreter.TensorHandle(narrow.view(getattr(torch, bits.__name__)).numpy(), target)


def as_nibbles(left, right):
    """A dot's int8 operands, as the 4-bit instruction takes them."""
    return np.hstack([left << 4 >> 4, left >> 4]), np.vstack([right << 4 >> 4, right >> 4])


def dot(_builder, a, b, sums, *_):
    """Integer products fit in float64 too, and numpy has a fast product only for floats."""
    left, right = widened(a).data, widened(b).data
    if RUNNING.int4_mma and left.dtype == np.int8:
        left, right = as_nibbles(left, right)
    products = left.astype(np.float64) @ right.astype(np.float64)
    return interpreter.TensorHandle((products + sums.data).astype(sums.data.dtype), sums.dtype.scalar)


def counting(*bounds):
    """`range`. In a kernel, the counter is a tensor as wide as the widest bound."""
    kinds = [bound.dtype for bound in bounds if isinstance(bound, tl.tensor)]
    if not kinds:
        return range(*bounds)
    dtype, kind = (np.int64, tl.int64) if tl.int64 in kinds else (np.int32, tl.int32)
    return (tl.tensor(interpreter.TensorHandle(np.array([i], dtype), kind), kind) for i in range(*bounds))


def bounded(access, mask_at):
    """Wraps a load or store, so that it fails unless each address lies in the memory of one of the launch's tensors."""

    def checked(builder, pointers, *rest, **options):
        addresses = pointers.data[np.broadcast_to(rest[mask_at].data, pointers.data.shape)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            assert any(start <= low and high < end for start, end in EXTENTS), "a kernel strayed from its tensors"
        return access(builder, pointers, *rest, **options)

    return checked


def install():
    builder = interpreter.InterpreterBuilder
    plain_binary_op = builder.binary_op

    def binary_op(self, left, right, op):
        """A comparison would keep its operands' type."""
        result = plain_binary_op(self, widened(left), widened(right), op)
        if result.data.dtype == bool:
            return interpreter.TensorHandle(result.data, tl.int1)
        return converted(self, result, left.dtype) if left.dtype.scalar in NARROW else result

    def reduce(self, operands):
        """Any function of our own would be called on each element."""
        assert self.combine_fn is _arithmetic._larger
        return self.min_max(operands[0], np.max)

    builder.binary_op, interpreter.ReduceOps.generic_reduce = binary_op, reduce
    interpreter.range = counting  # behind `tl.range`
    for name, module in list(sys.modules.items()):
        if name.startswith("tritonark.kernels.gpu"):
            module.range = counting
    builder.create_fp_to_fp = builder.create_fp_ext = builder.create_fp_trunc = converted
    builder.create_dot = dot
    builder.create_masked_load = bounded(builder.create_masked_load, 0)
    builder.create_masked_store = bounded(builder.create_masked_store, 1)
    # Each call of a jitted function would patch the language again, which takes most of the time.
    interpreter._patch_lang(tl.zeros.fn)
    interpreter.InterpretedFunction.__call__ = lambda self, *arguments, **options: self.rewrite()(*arguments, **options)


def as_launched(value):
    """Numbers arrive in kernels as int64 and float32, and pointers as they are."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(as_launched, value))
    if isinstance(value, torch.Tensor):
        memory = value.untyped_storage()
        EXTENTS.append((memory.data_ptr(), memory.data_ptr() + memory.nbytes()))
        return interpreter._implicit_cvt(value)
    dtype, kind = (np.float32, tl.float32) if isinstance(value, float) else (np.int64, tl.int64)
    return tl.tensor(interpreter.TensorHandle(np.array([value], dtype), kind), kind)


def launch(variant, programs, buffers, memories):
    EXTENTS.clear()
    RUNNING.int4_mma = variant.options.int4_mma
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN")
        variant.function[(programs,)](*map(as_launched, with_tensors(buffers, memories)), variant.meta)

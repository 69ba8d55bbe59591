"""Tells the tuner about each op: the fields of its shapes, and how to try a config on scratch tensors."""

from tritonark._tunables import attention, linear
from tritonark.autotune._ops import OPS

OPS.update(attention=attention.ATTENTION, linear=linear.LINEAR, moe=linear.MOE)

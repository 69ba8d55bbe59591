"""Small models decode at the speed of their calls, so each kind of call is checked and planned only once.

A kind is a tuple of all that the checks and the plan look at, which includes `setting_of`.
"""

from __future__ import annotations

from typing import Any

import torch

from tritonark.autotune import _policy
from tritonark.kernels import _dispatch

_MOST_KINDS = 4096

plans: dict[object, Any] = {}

# What reading a kind raises for arguments that the checks will refuse, or that cannot be keys.
UNREADABLE = (AttributeError, RuntimeError, TypeError)


def setting_of(x: torch.Tensor) -> tuple[_dispatch.Kernels, int, object]:
    return _dispatch.kernels_for(x), torch.get_num_threads(), _policy.stamp()


def remember(kind: object, plan: object) -> None:
    if len(plans) >= _MOST_KINDS:
        plans.clear()
    plans[kind] = plan

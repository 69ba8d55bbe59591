"""Where SageAttention defines its functions, and where many programs import them from."""

import torch

from tritonark.integrations.sageattention import *  # noqa: F403

# Programs read these to learn which `_cuda` functions were built. Here all of them run, on any device.
SM80_ENABLED = SM89_ENABLED = SM90_ENABLED = True


def get_cuda_arch_versions() -> list[str]:
    """A name such as "sm90" for each NVIDIA GPU."""
    return ["sm{}{}".format(*torch.cuda.get_device_capability(index)) for index in range(torch.cuda.device_count())]

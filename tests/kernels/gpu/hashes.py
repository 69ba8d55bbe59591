"""Prints the hash of each variant that the calls launch. Its argument, 1 or -1, is the order of hashing."""

import sys

from tests.kernels.gpu.calls import CALLS
from tests.kernels.gpu.models import GPUS, pretending

if __name__ == "__main__":
    launches = []
    with pretending(GPUS["sm_90"], lambda variant, _, arguments, __: launches.append((variant, arguments))):
        for call in CALLS.values():
            call()
    print(*sorted({variant.source(arguments).hash() for variant, arguments in launches[:: int(sys.argv[1])]}))

"""A warm-up script to copy into a deployment.

    python warmup.py [SHAPES.json [DEVICE]]

Run it once on the hardware that will serve, with the server's thread count. Keep `TRITONARK_CACHE_DIR` and
`TRITON_CACHE_DIR` where the server will find them, and start that with `TRITONARK_AUTOTUNE=strict`. Running this again
is quick, and after an upgrade it does only what the upgrade made stale.
"""

from __future__ import annotations

import sys

import tritonark

# Replace these with your own, or pass a file that `tritonark.autotune.record` wrote during a typical run.
SHAPES = [
    {"op": "attention", "heads": 8, "seq": [1024, 4096], "head_dim": 128, "qk_dtype": "int4", "dtype": "float32"},
    {"op": "linear", "tokens": [1, 16, 512], "in_features": 4096, "out_features": 4096, "dtype": "bfloat16"},
]


def main(path: str | None = None, device: str | None = None) -> None:
    for result in tritonark.autotune.warmup(path or SHAPES, device, progress=True):
        print(result.status, result.shape, result.config or "default")


if __name__ == "__main__":
    main(*sys.argv[1:])

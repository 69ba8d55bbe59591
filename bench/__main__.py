"""Runs the whole benchmark for one device, and writes its data, tables and charts."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from bench import attention, attention_options, codings, drop_in, gpu, linear, paged, runner, scaling, small_calls

ANY_DEVICE = {
    **attention_options.SUITES,
    **paged.SUITES,
    **codings.SUITES,
    **drop_in.SUITES,
    **small_calls.SUITES,
    **scaling.SUITES,
}
CPU_SUITES = {**attention.SUITES, **linear.SUITES, **ANY_DEVICE}
GPU_SUITES = {**gpu.SUITES, **ANY_DEVICE}


def main() -> None:
    parser = runner.common_parser(__doc__, "cpu", [*(CPU_SUITES | GPU_SUITES), "generation", "serving"])
    models = gpu_models = {"generation": lambda _: iter(["Not run, because transformers is not installed."])}
    if importlib.util.find_spec("transformers"):
        from bench import generation, gpu_generation

        generation.add_options(parser)
        models, gpu_models = generation.SUITES, gpu_generation.SUITES
    options = parser.parse_args()
    options.out = options.out or Path("build", "bench", options.device)
    runner.run(CPU_SUITES | models if options.device == "cpu" else GPU_SUITES | gpu_models, options)


if __name__ == "__main__":
    main()

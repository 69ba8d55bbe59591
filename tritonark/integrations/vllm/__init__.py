"""A vLLM plug-in: `--quantization tritonark` runs AWQ and GPTQ checkpoints in W4A16, and `tritonark_w4a8` in W4A8."""

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from tritonark.integrations.vllm._config import W4A8Config, W4A16Config

    for config in W4A16Config, W4A8Config:
        register_quantization_config(config.get_name())(config)

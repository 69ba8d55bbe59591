"""Has vLLM build and load each FOLDER=METHOD through the plug-in, and saves what its layers give for one input.

Its attention and routing need its compiled kernels, so they are left out. The first model must be a mixture.
"""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.config import DeviceConfig, LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.utils import initialize_model, process_weights_after_loading
from vllm.model_executor.models import ModelRegistry
from vllm.plugins import load_general_plugins

load_general_plugins()
for kind in "MixtralForCausalLM", "Qwen2MoeForCausalLM":  # loaded, or vLLM starts a process to inspect each
    ModelRegistry.register_model(kind, ModelRegistry.models[kind].load_model_cls())
for refused in {"desc_act": True}, {"bits": 8}, {"dynamic": {"+:.*up_proj": {"group_size": 64}}}:
    with pytest.raises(ValueError, match="choose another --quantization"):
        get_quantization_config("tritonark").from_config({"quant_method": "gptq", "group_size": 32, **refused})
for index, argument in enumerate(sys.argv[1:]):
    name, _, method = argument.rpartition("=")
    folder = Path(name)
    settings = ModelConfig(name, quantization=method, dtype="float32", skip_tokenizer_init=True, enforce_eager=True)
    config = VllmConfig(model_config=settings, device_config=DeviceConfig("cpu"), load_config=LoadConfig())
    with set_current_vllm_config(config), torch.no_grad():
        if not index:
            init_distributed_environment(1, 0, (folder / "store").as_uri(), 0, "gloo")
            initialize_model_parallel()
        model = initialize_model(config)
        model.load_weights(load_file(folder / "model.safetensors").items())
        process_weights_after_loading(model, settings, torch.device("cpu"))
        given, results = load_file(folder / "inputs"), {}
        for path, layer in model.named_modules():
            if isinstance(layer, RoutedExperts):
                results[path] = layer.forward_modular(given["x"][:, :64].contiguous(), given["weights"], given["ids"])
            elif isinstance(layer, LinearBase) and hasattr(layer, "int4"):
                out = layer(given["x"][:, : layer.input_size])
                results[path] = out[0] if layer.return_bias else out
        save_file(results, folder / "results")

"""llama.cpp, as a peer. Its programs must be on PATH, and the `gguf` library writes its input."""

from __future__ import annotations

import importlib.util
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

_PROGRAMS = ("llama-quantize", "llama-bench", "llama-perplexity")
_PRETOKENIZERS = {"llama": "smollm", "granitemoe": "refact"}  # those of the two models that the benchmark runs


def why_missing() -> str | None:
    if absent := [program for program in _PROGRAMS if not shutil.which(program)]:
        return f"{', '.join(absent)} not on PATH; build llama.cpp for this machine"
    return None if importlib.util.find_spec("gguf") else "no gguf library; pip install gguf"


def _run(*command: object) -> subprocess.CompletedProcess[str]:
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result


def _write_settings(writer: Any, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "granitemoe":
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)


def _write_tokenizer(writer: Any, config: Any, tokenizer: Any) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRETOKENIZERS[config.model_type])
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


def _tensors(model: Any) -> dict[str, torch.Tensor]:
    """Under llama.cpp's names. It rotates neighbouring channels, where transformers rotates a head's two halves."""
    tensors = {"token_embd": model.model.embed_tokens.weight, "output_norm": model.model.norm.weight}
    if not model.config.tie_word_embeddings:
        tensors["output"] = model.lm_head.weight
    for index, layer in enumerate(model.model.layers):
        attention = layer.self_attn
        q, k = (
            x.weight.unflatten(0, (-1, 2, attention.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            for x in (attention.q_proj, attention.k_proj)
        )
        block = {"attn_q": q, "attn_k": k, "attn_v": attention.v_proj.weight, "attn_output": attention.o_proj.weight}
        block |= {"attn_norm": layer.input_layernorm.weight, "ffn_norm": layer.post_attention_layernorm.weight}
        if mixture := getattr(layer, "block_sparse_moe", None):
            block["ffn_gate_exps"], block["ffn_up_exps"] = mixture.experts.gate_up_proj.chunk(2, 1)
            block |= {"ffn_down_exps": mixture.experts.down_proj, "ffn_gate_inp": mixture.router.weight}
        else:
            block |= {f"ffn_{part}": getattr(layer.mlp, f"{part}_proj").weight for part in ("gate", "up", "down")}
        tensors |= {f"blk.{index}.{name}": x for name, x in block.items()}
    return tensors


def convert(model: Any, tokenizer: Any, path: Path, kind: str = "Q4_0") -> None:
    """Writes the float model, and has llama.cpp quantize it."""
    import gguf

    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        floats, quantized = Path(folder, "float16.gguf"), Path(folder, path.name)
        writer = gguf.GGUFWriter(floats, model.config.model_type)
        _write_settings(writer, model.config)
        _write_tokenizer(writer, model.config, tokenizer)
        for name, x in _tensors(model).items():
            dtype = torch.float32 if x.ndim == 1 or name.endswith("gate_inp") else torch.float16
            writer.add_tensor(f"{name}.weight", x.detach().to(dtype).contiguous().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        _run("llama-quantize", floats, quantized, kind)
        quantized.replace(path)


@torch.no_grad()
def load_into(model: Any, path: Path) -> tuple[int, int]:
    """Gives `model` the file's values. Returns the bytes of its blocks' matrices, and of its embedding and head."""
    import gguf

    targets, blocks, ends = _tensors(model), 0, 0
    for tensor in gguf.GGUFReader(path).tensors:
        name = tensor.name.removesuffix(".weight")
        values = torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type).copy()).view(targets[name].shape)
        if name.endswith(("attn_q", "attn_k")):
            attention = model.model.layers[int(name.split(".")[1])].self_attn
            values = values.unflatten(0, (-1, attention.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
            targets[name] = getattr(attention, f"{name[-1]}_proj").weight
        targets[name].copy_(values)
        if values.ndim > 1 and not name.endswith("gate_inp"):
            blocks, ends = (blocks + tensor.n_bytes, ends) if "blk" in name else (blocks, ends + tensor.n_bytes)
    return blocks, ends


def perplexity_and_build(path: Path, text: Path, chunks: int, length: int) -> tuple[float, str]:
    """Of the second halves of the text's first chunks; and the instructions that this build uses."""
    result = _run(
        "llama-perplexity", "-m", path, "-f", text, "-c", length, "-b", length, "--chunks", chunks, "-fa", "on"
    )
    printed = result.stdout + result.stderr
    features = re.findall(r"(\w+) = 1\b", re.findall(r"system_info:.*?CPU :(.*)", printed)[0])
    return float(re.findall(r"PPL = (\S+)", printed)[0]), ", ".join(features)


def speeds(path: Path, prompt: int, tokens: int) -> tuple[float, float]:
    """Tokens per second while reading a prompt, and while decoding after it."""
    common = ("llama-bench", "-m", path, "-t", torch.get_num_threads(), "-fa", 1, "-r", 1, "-o", "json")
    prefill, decode = (
        json.loads(_run(*common, *test).stdout)[0]["avg_ts"]
        for test in (("-p", prompt, "-n", 0), ("-p", 0, "-n", tokens, "-d", prompt))
    )
    return prefill, decode

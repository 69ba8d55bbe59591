"""A user's program, written for commit 765775a. It must never change to suit a later release.

`python program.py FOLDER`, with that commit first on the path, wrote the files in `files/`.
"""

import importlib
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

import tritonark
from tritonark.attention import sageattn
from tritonark.backends import Backend, backend_for
from tritonark.cli import main
from tritonark.integrations import sageattention
from tritonark.linear import w4a8_linear, w4a16_linear
from tritonark.moe import fused_moe
from tritonark.nn import Int4Experts, Int4Linear
from tritonark.weights import Int4Weight

MODULES = [
    *("attention", "autotune", "backends", "cli", "distributed", "linear", "moe", "nn", "reference", "weights"),
    *("kernels", "kernels.cpu", "kernels.gpu", "integrations", "integrations.ark", "integrations.sageattention"),
    *("integrations.sglang", "integrations.transformers"),
]


def values(*shape):
    """The same on any machine and with any torch."""
    index = torch.arange(torch.Size(shape).numel())
    return ((index * index * 7919 + index * len(shape)) % 1021).view(shape) / 256 - 2


def run_layers(layers):
    x, routing = values(3, 64), (values(3, 2).abs(), torch.tensor([[0, 1], [2, 0], [1, 2]]))
    return {"Int4Linear": layers["linear"](x), "Int4Experts": layers["experts"](x, *routing)}


def new_layers():
    weight, w1, w2 = (Int4Weight.quantize(values(*shape) / 8, 32) for shape in ((40, 64), (3, 64, 64), (3, 64, 32)))
    return torch.nn.ModuleDict({"linear": Int4Linear(weight, values(40)), "experts": Int4Experts(w1, w2)})


def attention_results():
    q, k, v = values(1, 2, 20, 32), values(1, 1, 48, 32).flip(2), values(1, 1, 48, 32).flip(3)
    out, lse = sageattn(q, k, v, "HND", True, 0.1, True, qk_dtype=None, causal_align="bottom_right", window_size=(9, 0))
    q8, k8, q_scale, k_scale = tritonark.quantize_qk(q, k, "int8", block_size=16)
    q4, k4, q4_scale, k4_scale = tritonark.quantize_qk(q, k, qk_dtype="int4", block_size=16)
    rows, offsets = [x[0].transpose(0, 1) for x in (q, k, v)], torch.tensor([[0, 5, 20], [0, 30, 48]])
    halves = [sageattn(q, k[:, :, x], v[:, :, x], return_lse=True, qk_dtype=None) for x in (slice(9), slice(9, None))]
    return {
        "windowed": out,
        "lse": lse,
        "masked": sageattn(q, k, v, attn_mask=values(20, 48) > -1, smooth_k=False, config={"block_m": 64}),
        "rows first": sageattn(*(x[None] for x in rows), tensor_layout="NHD", sm_scale=0.1),
        "varlen": tritonark.sageattn_varlen(*rows, *offsets, 15, 30),
        "s8": tritonark.sage_s8(q8, k8, v, q_scale, k_scale, block_size=16),
        "s4": tritonark.sage_s4(
            tritonark.pack_int4(tritonark.unpack_int4(q4)), k4, v, q4_scale, k4_scale, block_size=16
        ),
        "merged": tritonark.merge_attention(*zip(*halves, strict=True))[0],
        "drop-in": tritonark.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        "stand-in": sageattention.sageattn(q, k, v, tensor_layout="HND"),
    }


def results():
    for name in MODULES:
        importlib.import_module(f"tritonark.{name}")
    assert isinstance(backend_for("cpu"), Backend)
    layers, x = new_layers(), values(3, 64)
    weight, experts = layers["linear"].weight, layers["experts"]
    return {
        **attention_results(),
        **run_layers(layers),
        "dequantized": weight.dequantize(),
        "w4a16": w4a16_linear(x, weight, bias=values(40)),
        "w4a8": w4a8_linear(x, weight),
        "moe": fused_moe(x, experts.w1, experts.w2, values(3, 1), torch.tensor([[2], [0], [2]]), act_dtype="int8"),
    }


def write(folder):
    import transformers

    layers = new_layers()
    save_file(layers.state_dict(), folder / "layers.safetensors")
    torch.save({"layers": layers, "weight": layers["linear"].weight}, folder / "pickled.pt")

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.MixtralConfig(vocab_size=16, num_key_value_heads=1, num_local_experts=2, **sizes)
    model = tritonark.quantize_model(transformers.MixtralForCausalLM(config).eval(), group_size=32)
    model.save_pretrained(folder / "model")

    os.environ["TRITONARK_CACHE_DIR"] = str(folder / "cache")
    with tritonark.autotune.record(folder / "shapes.json"):
        run_layers(layers)
        sageattn(*[values(1, 2, 64, 32)] * 3, is_causal=True)
    expected = {**results(), "logits": model(torch.arange(16)[None]).logits}
    save_file({name: x.detach().contiguous() for name, x in expected.items()}, folder / "results.safetensors")
    assert main(["warmup", "file", str(folder / "shapes.json"), "--budget", "5", "--device", "cpu"]) == 0
    assert main(["cache", "export", str(folder / "tuned.json")]) == 0


if __name__ == "__main__":
    write(Path(sys.argv[1]))

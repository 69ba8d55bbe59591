"""Real models at 4 bits: their accuracy, and the memory that loading takes. Run python -m bench.checkpoints."""

from __future__ import annotations

import argparse
import copy
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import tritonark
from bench import models
from bench.accuracy import perplexity
from bench.measure import print_row, relative_error, require_native

MOST_LOGIT_ERROR = 1e-4
MOST_PERPLEXITY_CHANGE = 0.015

_PEAK = """
import re, sys, transformers, tritonark.integrations.transformers
def status(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(sys.argv[1]))]
before = status("VmRSS")
model = tritonark.from_pretrained(sys.argv[1])
print(status("VmHWM") - before)
"""


def peak_bytes_of_loading(folder: Path) -> int:
    """The most that a new process grows by, after its imports."""
    environment = {**os.environ, "PYTHONPATH": str(Path(tritonark.__file__).parents[1])}
    result = subprocess.run([sys.executable, "-c", _PEAK, folder], env=environment, capture_output=True, check=True)
    return int(result.stdout)


@torch.no_grad()
def auto_rounded(
    model: Any, tokenizer: Any, tokens: torch.Tensor, folder: Path, format: str, **settings: Any
) -> tuple[Path, torch.Tensor]:
    """A checkpoint that auto-round writes, and the logits of its own model with the dequantized weights."""
    from auto_round import AutoRound

    for x in model.parameters():
        x.copy_(x.half())  # some formats store every float in 16 bits
    settings = {"iters": 0, "disable_opt_rtn": True, "amp": False, **settings}
    AutoRound(copy.deepcopy(model), tokenizer, **settings).quantize_and_save(str(folder), format=format)
    dequantized, _ = AutoRound(model, tokenizer, **settings).quantize()
    return next(folder.rglob("config.json")).parent, dequantized.eval()(tokens).logits


def set_act_dtype(model: Any, act_dtype: str | None) -> Any:
    for layer in model.modules():
        if isinstance(layer, (tritonark.nn.Int4Linear, tritonark.nn.Int4Experts)):
            layer.act_dtype = act_dtype
    return model


def print_checkpoint(label: str, folder: Path, tokens: torch.Tensor, expected: torch.Tensor, float_bytes: int) -> None:
    model = tritonark.from_pretrained(folder, dtype=torch.float32)
    error = relative_error(model(tokens).logits, expected)
    a16, a8 = (perplexity(set_act_dtype(model, act_dtype), tokens) for act_dtype in (None, "int8"))
    sizes = (peak_bytes_of_loading(folder), float_bytes)
    print_row(label, f"{error:.1e}", f"{a16:.2f}", f"{a8 / a16 - 1:+.2%}", *(f"{size / 1e6:.0f}" for size in sizes))
    if not (error <= MOST_LOGIT_ERROR and abs(a8 / a16 - 1) <= MOST_PERPLEXITY_CHANGE):
        raise SystemExit(f"{label} is outside its budget")


@torch.no_grad()
def print_model(name: str, how: str, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(models.SAMPLE_TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids[
        :, : models.TOKENS
    ]
    dtype = torch.bfloat16 if how == "quantize_model" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    float_bytes = sum(x.nbytes for x in model.parameters())
    if how == "quantize_model":
        tritonark.quantize_model(model).save_pretrained(folder)
        expected = model.float()(tokens).logits
    else:
        folder, expected = auto_rounded(model, tokenizer, tokens, folder, how, group_size=64)
    print_checkpoint(f"{Path(name).name}, {how}", folder, tokens, expected, float_bytes)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    transformers.logging.disable_progress_bar()
    print(require_native(), end="\n\n")
    columns = ("Logit error", "W4A16 perplexity", "W4A8 over it", "Peak MB of loading", "Float model, MB")
    print_row("Checkpoint", *columns, header=True)
    dense = [(models.LANGUAGE_MODEL, how) for how in ("auto_awq", "auto_gptq")]
    for name, how in [*dense, (models.MIXTURE_MODEL, "quantize_model")]:
        with tempfile.TemporaryDirectory() as folder:
            print_model(name, how, Path(folder))


if __name__ == "__main__":
    main()

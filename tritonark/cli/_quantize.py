"""`tritonark quantize`: rounds a language model to 4 bits, and saves it."""

from __future__ import annotations

import argparse
import itertools
import math
import shutil
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from tritonark.cli import _common
from tritonark.common import _checks
from tritonark.models._quantize import check_options, quantize_model
from tritonark.models._widening import float32_products

_SCORED_TOKENS = 1024
_RUN, _RUNS_IN_A_BATCH, _MOST_RUNS = 128, 16, 512  # of a calibration text


def add_to(commands: _common.Commands) -> None:
    summary = "round a float language model to 4 bits and save it. It prints size and perplexity before and after"
    example = "quantize HuggingFaceTB/SmolLM2-135M-Instruct smol-int4 --group-size 64 --head-dtype int8"
    add = _common.add_command(commands, "quantize", summary, _run, example).add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    add("out", metavar="OUT", type=Path, help="a new or empty folder")
    add("--calibration", default="self", metavar="HOW", help="self (default), none, or a UTF-8 text file")
    add("--group-size", type=int, default=128, help="default: 128")
    add("--symmetric", action="store_true", help="fix every zero point in the middle")
    add("--head-dtype", choices=["int8"], help="hold the output head, and an embedding tied to it, in 8 bits")
    add("--text", type=Path, metavar="FILE", help="UTF-8 text for the perplexity (default: a page of Python's manual)")
    add("--device", default="cpu", help="default: cpu")
    add("--overwrite", action="store_true", help="replace a model that is in OUT, and all beside it")


def _text_of(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _check_free(out: Path, model: str, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if Path(model).exists() and Path(model).resolve().is_relative_to(out):
        raise ValueError(f"{out} holds the float model; choose another folder")
    if not (out / "config.json").is_file():
        raise ValueError(f"{out} exists, and is not a model's folder; choose another")
    if not overwrite:
        raise ValueError(f"{out} holds a model already; pass --overwrite to replace it, or choose another folder")


def _load(name: str) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError:
        raise ImportError("`quantize` needs transformers; install `tritonark[transformers]`") from None
    if (Path(name).is_absolute() or name.startswith(".")) and not Path(name).is_dir():
        raise ValueError(f"{name} is not a folder")
    if getattr(transformers.AutoConfig.from_pretrained(name, trust_remote_code=False), "quantization_config", None):
        raise ValueError(f"{name} is quantized already; give a float model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, use_safetensors=True)
    return model, tokenizer


def _tokens_of(text: str, source: object, tokenizer: Any, most: int) -> torch.Tensor:
    tokens: torch.Tensor = tokenizer(text, return_tensors="pt", truncation=True, max_length=most).input_ids
    if tokens.shape[1] < 2:
        raise ValueError(f"{source} has fewer than two tokens")
    return tokens


def _batches_of(tokens: torch.Tensor, longest: int) -> list[torch.Tensor]:
    run = min(_RUN, longest, tokens.shape[1])
    return list(tokens[0].unfold(0, run, run).split(_RUNS_IN_A_BATCH))


@torch.no_grad()
def _measures(model: Any, tokens: torch.Tensor) -> dict[str, float]:
    tokens = tokens.to(model.device)
    with float32_products(model):
        logits = model(tokens, use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits[0, :-1].float(), tokens[0, 1:])
    held = sum(x.nbytes for x in itertools.chain(model.parameters(), model.buffers()))
    return {"bytes": held, "perplexity": math.exp(min(loss.item(), 700))}


def _run(arguments: argparse.Namespace) -> int:
    out, how, device = arguments.out.resolve(), arguments.calibration, _checks.device(arguments.device)
    check_options(arguments.group_size, arguments.symmetric, None)
    _check_free(out, arguments.model, arguments.overwrite)
    scored = topics["execmodel"] if arguments.text is None else _text_of(arguments.text)
    sample = None if how.lower() in ("self", "none") else _text_of(Path(how))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as aside:
        model, tokenizer = _load(arguments.model)
        longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _SCORED_TOKENS
        tokens = _tokens_of(scored, arguments.text, tokenizer, min(longest, _SCORED_TOKENS))
        calibration: Any = "self" if how.lower() == "self" else None
        if sample is not None:
            calibration = _batches_of(_tokens_of(sample, how, tokenizer, _RUN * _MOST_RUNS), longest)

        before = _measures(model.to(device), tokens)
        options = {"symmetric": arguments.symmetric, "head_dtype": arguments.head_dtype}
        after = _measures(quantize_model(model, arguments.group_size, calibration=calibration, **options), tokens)
        for each in (model, tokenizer):
            each.save_pretrained(Path(aside, "new"))
        _check_free(out, arguments.model, arguments.overwrite)
        if out.exists():
            shutil.move(out, Path(aside, "old"))
        shutil.move(Path(aside, "new"), out)
    _report({"before": before, "after": after}, tokens.shape[1], arguments)
    return 0


def _report(measures: dict[str, dict[str, float]], tokens: int, arguments: argparse.Namespace) -> None:
    if arguments.json:
        _common.print_json({**measures, "tokens": tokens, "out": str(arguments.out)})
        return
    for label, each in measures.items():
        print(f"{label:6} {each['bytes'] / 1e6:9.1f} MB   perplexity {each['perplexity']:.2f}")
    print(f"Perplexity is on {tokens} tokens. Load it with tritonark.from_pretrained({str(arguments.out)!r})")

"""Trains a LoRA adapter on a frozen 4-bit language model, and prints the loss of each step.

With --twin it also trains the same adapter on the same weights held in floats, whose loss should be the same.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import tritonark


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a float model's name or folder")
    parser.add_argument("--steps", type=int, default=20, help="of the optimizer")
    parser.add_argument("--tokens", type=int, default=128, help="in each step")
    parser.add_argument("--device", default="cpu", help="such as cpu, xpu or cuda:0")
    parser.add_argument("--twin", action="store_true", help="train the dequantized model too")
    parser.add_argument("--save", metavar="FOLDER", help="keep the adapter")
    return parser.parse_args()


def dequantized(floats: Any, model: Any) -> Any:
    for name, layer in model.named_modules():
        if isinstance(layer, tritonark.nn.Int4Linear):
            target, values = floats.get_submodule(name), layer.weight.dequantize()
            target.weight.data = values if isinstance(target, torch.nn.Linear) else values.T
    return floats


def with_adapter(model: Any) -> Any:
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))


def losses(model: Any, batches: tuple[torch.Tensor, ...], steps: int) -> Iterator[float]:
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-3)
    for step in range(steps):
        tokens = batches[step % len(batches)].to(model.device)
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    arguments = parse_arguments()
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
        tokens = transformers.AutoTokenizer.from_pretrained(arguments.model)(text, return_tensors="pt").input_ids
        if not 2 <= arguments.tokens <= tokens.shape[1]:
            raise ValueError(f"--tokens is {arguments.tokens}; it must be from 2 to the text's {tokens.shape[1]}")
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    except UnicodeError:
        sys.exit(f"error: {arguments.text} is not UTF-8 text; save it as UTF-8")
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    floats = copy.deepcopy(model) if arguments.twin else None
    models = [tritonark.quantize_model(model, 64), *([dequantized(floats, model)] if arguments.twin else [])]
    models = [with_adapter(each).to(arguments.device) for each in models]

    batches = tokens.unfold(1, arguments.tokens, arguments.tokens).unbind(1)
    print("step   4-bit" + "  floats" * arguments.twin)
    for step, values in enumerate(zip(*(losses(each, batches, arguments.steps) for each in models), strict=True), 1):
        print(f"{step:4}" + "".join(f"{loss:8.4f}" for loss in values), flush=True)
    if arguments.save:
        models[0].save_pretrained(arguments.save)


if __name__ == "__main__":
    main()

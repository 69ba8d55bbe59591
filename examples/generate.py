"""Streams a reply from a language model with 4-bit weights, and prints its speed.

A 4-bit checkpoint is loaded as it is. A float model is quantized first.
"""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

import torch
import transformers

import tritonark
from tritonark.integrations.transformers import NotQuantizedError


class TimedStreamer(transformers.TextStreamer):
    """`generate` hands over the prompt, and then each token."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?", help="what to say to the model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=128, help="the most to generate")
    parser.add_argument("--mode", choices=["w4a16", "w4a8"], default="w4a8", help="w4a8 also rounds activations")
    parser.add_argument("--group-size", type=int, default=64, help="for the layers that are quantized here")
    parser.add_argument("--head", action="store_true", help="hold the output head in 4 bits, not 8: less accurate")
    parser.add_argument("--calibrate", action="store_true", help="round more accurately, which takes minutes")
    parser.add_argument("--kv-dtype", choices=["int8", "int4"], help="of the cache, which is floats by default")
    attentions = ["tritonark", "tritonark_int4", "sdpa", "eager"]
    parser.add_argument("--attention", choices=attentions, default=attentions[0], help="to use")
    parser.add_argument("--device", default="cpu", help="such as cpu, xpu or cuda:0")
    parser.add_argument("--save", metavar="FOLDER", help="keep the 4-bit model, to pass as --model later")
    arguments = parser.parse_args()
    if arguments.tokens < 1 or not arguments.prompt:
        parser.error("the prompt must not be empty, and --tokens must be at least 1")
    return arguments


def load(arguments: argparse.Namespace) -> Any:
    options = {"attn_implementation": arguments.attention}
    act_dtype = "int8" if arguments.mode == "w4a8" else None
    try:
        model = tritonark.from_pretrained(arguments.model, act_dtype=act_dtype, **options)
    except NotQuantizedError:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, **options)
        calibration, head_dtype = "self" if arguments.calibrate else None, None if arguments.head else "int8"
        tritonark.quantize_model(
            model, arguments.group_size, act_dtype=act_dtype, calibration=calibration, head_dtype=head_dtype
        )
    if arguments.head and isinstance(head := model.get_output_embeddings(), torch.nn.Linear):
        others = [name for name, child in model.named_children() if child is not head]
        tritonark.quantize_model(model, arguments.group_size, act_dtype=act_dtype, skip=others)
    return model


@torch.inference_mode()
def main() -> None:
    arguments = parse_arguments()
    try:
        backend = tritonark.backend_for(arguments.device)
        model = load(arguments)
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        if arguments.save:
            tokenizer.save_pretrained(arguments.save)
            model.save_pretrained(arguments.save)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    tritonark.optimize(model.to(arguments.device), kv_dtype=arguments.kv_dtype)

    if tokenizer.chat_template:
        chat = [{"role": "user", "content": arguments.prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(arguments.prompt, return_tensors="pt", return_token_type_ids=False)
    inputs, streamer = inputs.to(model.device), TimedStreamer(tokenizer)
    print("Warming up; the first run on a machine compiles kernels.", file=sys.stderr)
    model.generate(**inputs, max_new_tokens=2)
    model.generate(**inputs, max_new_tokens=arguments.tokens, streamer=streamer)

    (start, first, *later), length = streamer.times, inputs.input_ids.shape[1]
    decode = f"; decoded {len(later)} at {len(later) / (later[-1] - first):.1f} tokens/s" if later else ""
    print(f"{backend.name}: read {length} tokens at {length / (first - start):.0f} tokens/s{decode}", file=sys.stderr)


if __name__ == "__main__":
    main()

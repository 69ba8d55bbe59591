"""Runs the program of docs/diffusion.md on a tiny random model of its kind; its arguments are DEVICE FOLDER.

It leaves the picture there, and beside it one by PyTorch's attention from the same noise.
"""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import diffusers
import torch
import transformers

from tests.manual import blocks_of
from tests.models.tiny import int4_layers
from tritonark import attention

NAME = "black-forest-labs/FLUX.2-klein-4B"  # a folder of that name is found before the hub's model
WIDTH = 64


def save_tiny_pipeline():
    tokenizer = transformers.Qwen2Tokenizer(
        {token: index for index, token in enumerate(["<|endoftext|>", *"AĠabcdefghijklmnopqrstuvwxyz"])}, []
    )
    tokenizer.chat_template = "{{ messages[0].content }}"
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": WIDTH}
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 27}  # the pipeline reads that layer
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=len(tokenizer), **sizes, **heads))
    vae = diffusers.AutoencoderKLFlux2(
        down_block_types=["DownEncoderBlock2D"], up_block_types=["UpDecoderBlock2D"], block_out_channels=[32]
    )
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=2, joint_attention_dim=3 * WIDTH, guidance_embeds=False
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.Flux2KleinPipeline(scheduler, vae, encoder, tokenizer, transformer, True).save_pretrained(NAME)


def attention_calls_of(program):
    Path("program.py").write_text(program.replace('"xpu"', repr(sys.argv[1])), encoding="utf-8")
    torch.manual_seed(0)
    with mock.patch.object(attention, "attention", wraps=attention.attention) as op:
        pipe = runpy.run_path("program.py")["pipe"]
    assert int4_layers(pipe.transformer) and int4_layers(pipe.text_encoder)
    return op.call_count


def main():
    os.chdir(sys.argv[2])
    torch.manual_seed(0)
    save_tiny_pipeline()
    program, *_ = blocks_of("docs/diffusion.md", "py")
    assert attention_calls_of(program) == 2 * 4, "two layers, in each of four steps"
    assert attention_calls_of(program.replace('"sage"', '"native"').replace("lighthouse.png", "native.png")) == 0


if __name__ == "__main__":
    main()

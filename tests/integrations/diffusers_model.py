"""Runs a tiny Flux transformer with diffusers' backends; its arguments are DEVICE FILE BACKEND...

diffusers looks for SageAttention once, on import, so this needs a process of its own.
"""

import copy
import os
import sys
from unittest import mock

import torch
from diffusers import FluxTransformer2DModel
from diffusers.models.attention_dispatch import dispatch_attention_fn
from safetensors.torch import save_file

from tritonark import attention

BACKENDS = sys.argv[3:]
TEXT, IMAGE = 24, 64


def attention_outputs(model, inputs, backend, padded=False):
    """The output of each attention layer, where residual connections have not yet hidden its error, and the model's."""
    model = copy.deepcopy(model)
    model.set_attention_backend(backend)
    seen = []
    for block in (*model.transformer_blocks, *model.single_transformer_blocks):
        block.attn.register_forward_hook(lambda _, __, out: seen.extend(out if isinstance(out, tuple) else [out]))
    lengths = torch.tensor([TEXT + IMAGE, TEXT + 20])
    mask = (torch.arange(TEXT + IMAGE) < lengths[:, None])[:, None, None] if padded else None
    inputs = {name: x.to(model.dtype) for name, x in inputs.items()}
    out = model(**inputs, joint_attention_kwargs={"attention_mask": mask}).sample
    return torch.cat([x.flatten() for x in seen]).double(), out.double()


def padded_attention_compiled_and_not():
    """diffusers reads the longest length with `item`, and cuts each sequence's K and V at a length in a tensor."""

    def attend(q, k, v, mask):
        return dispatch_attention_fn(q, k, v, mask, backend="sage_varlen")

    qkv = torch.randn(3, 2, IMAGE, 2, 64)
    masks = [torch.arange(IMAGE) < torch.tensor(lengths)[:, None] for lengths in ([IMAGE, 20], [1, 45])]
    torch.set_default_device(None)  # with one, Dynamo cannot trace diffusers' `unflatten`
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
        return {name: [run(*qkv, mask) for mask in masks] for name, run in (("compiled", compiled), ("eager", attend))}


@torch.no_grad()
def main():
    torch.set_default_device(sys.argv[1])
    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(16, 24, 24),
    ).eval()
    inputs = {
        "hidden_states": torch.randn(2, IMAGE, 16),
        "encoder_hidden_states": torch.randn(2, TEXT, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.tensor([0.25, 0.75]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), torch.arange(8.0), torch.arange(8.0)),
        "txt_ids": torch.zeros(TEXT, 3),
    }
    exact = copy.deepcopy(model).double()
    results = {"exact": attention_outputs(exact, inputs, "native")}
    results["exact padded"] = attention_outputs(exact, inputs, "native", padded=True)
    runs = [(name, "int8", False) for name in BACKENDS] + [("sage", "int4", False), ("sage_varlen", "int8", True)]
    for backend, qk_dtype, padded in runs:
        os.environ["TRITONARK_QK_DTYPE"] = qk_dtype
        with mock.patch.object(attention, "attention", wraps=attention.attention) as op:
            results[f"{backend} {qk_dtype}{' padded' * padded}"] = attention_outputs(model, inputs, backend, padded)
        assert [f"int{each.args[0].bits}" for each in op.call_args_list] == [qk_dtype] * 2, "a layer went elsewhere"
    results |= padded_attention_compiled_and_not()
    save_file({f"{name} {i}": x.cpu() for name, pair in results.items() for i, x in enumerate(pair)}, sys.argv[2])


if __name__ == "__main__":
    main()

"""Runs a tiny Flux transformer with diffusers' backends; its arguments are DEVICE FILE BACKEND...

diffusers looks for SageAttention once, on import, so this needs a process of its own.
"""

import copy
import os
import sys
from unittest import mock

import torch
from diffusers import FluxTransformer2DModel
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
    save_file({f"{name} {i}": x.cpu() for name, pair in results.items() for i, x in enumerate(pair)}, sys.argv[2])


if __name__ == "__main__":
    main()

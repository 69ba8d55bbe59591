"""Calls that between them launch every GPU kernel, with each branch that its plan can take."""

import sys
from unittest import mock

import torch

import tritonark
from tests import devices
from tests.attention.oracle import random_qkv
from tests.models.decoder import RandomLayer
from tritonark import Int4Weight
from tritonark.autotune._shape_files import read_shape
from tritonark.autotune._tune import trial_of
from tritonark.models.decoder._store import Store
from tritonark.moe._op import MOE

half, bfloat, single = torch.float16, torch.bfloat16, torch.float32
PADDING, BLOCKS = torch.ones(256, dtype=torch.bool), torch.ones(2, 4, dtype=torch.bool)
EXTRAS = {"softcap": 30.0, "sinks": torch.zeros(2), "block_mask": BLOCKS}


def attention(dtype=half, queries=256, dim=128, **options):
    return lambda: tritonark.sageattn(*random_qkv(queries, 256, dim, dtype=dtype), **options)


def varlen():
    offsets = torch.tensor([0, 3, 256])
    x = torch.zeros(256, 2, 64, dtype=bfloat)
    tritonark.sageattn_varlen(x, x, x, offsets, offsets, 256, 256, qk_dtype=None)


def prepacked(qk_dtype, queries=256, dim=128, **options):
    def call():
        q, k, v = random_qkv(queries, 256, dim, dtype=half)
        q, k, *scales = tritonark.quantize_qk(q, k, qk_dtype)
        if qk_dtype == "int8":
            return tritonark.sage_s8(q, k, v, *scales, **options)
        return tritonark.sage_s4(tritonark.pack_int4(tritonark.unpack_int4(q)), k, v, *scales, **options)

    return call


def linear(op, rows, dtype=half, group_size=128, outputs=64):
    return lambda: op(
        torch.zeros(rows, 1024, dtype=dtype), Int4Weight.quantize(torch.ones(outputs, 1024, dtype=dtype), group_size)
    )


def every_candidate(**entry):
    """Launches what the tuner would try."""

    def call():
        kernels, cpu = devices.kernels(), torch.device("cpu")
        [shape] = read_shape({"dtype": "float16", **entry}, cpu)
        trial = trial_of(shape, kernels, kernels.space, cpu)
        for settings in kernels.space.candidates(shape):
            try:
                trial.launcher(settings)()
            except RuntimeError:
                print(f"Does not compile: {entry} {settings}", file=sys.stderr)

    return call


def mxfp4(op, rows, dtype=bfloat):
    blocks = torch.zeros(64, 32, 16, dtype=torch.uint8)
    return lambda: op(torch.zeros(rows, 1024, dtype=dtype), Int4Weight.from_mxfp4(blocks, blocks[..., 0]))


def paged(kv_dtype, queries=1, dim=128, dtype=half, **options):
    def call():
        cache = tritonark.KVCache.empty(16, 16, 1, dim, dtype=dtype, kv_dtype=kv_dtype)
        x = torch.zeros(queries, 4, dim, dtype=dtype)
        cache.write(x[:, :1], x[:, :1], torch.arange(queries))
        starts = None if queries == 1 else torch.tensor([0, queries]).int()
        table, keys = torch.zeros(1, 16).int(), torch.tensor([256]).int()
        tritonark.sageattn_paged(x, cache, table, keys, starts, **options)

    return call


def moe():
    w1, w2 = (Int4Weight.quantize(torch.ones(2, *shape, dtype=half)) for shape in ((256, 128), (128, 128)))
    routing = torch.ones(40, 2), torch.ones(40, 2).long()
    tritonark.fused_moe(torch.zeros(40, 128, dtype=half), w1, w2, *routing, bias2=torch.zeros(2, 128))


def decoder(*sizes, **options):
    def call():
        layer = RandomLayer(*sizes, dtype=half, group=128, **options)
        store = Store(layer.layer.attention.window, None)
        layer(torch.zeros(2, 1, layer.width, dtype=half), torch.zeros(1, 1, layer.pairs), store)

    return call


def router():
    """Alone, since "MoE" has the other kernels of a layer with experts."""
    with mock.patch.object(MOE, "bind"):
        decoder(256, 256, 2, 1, 128, experts=2, extras=True)()


CALLS = {
    "INT8": attention(),
    "INT4": attention(qk_dtype="int4"),
    "S4": prepacked("int4"),
    "S4 unpacking": prepacked("int4", config={"int4_mma": 0}),
    "FP8": attention(pv_dtype="fp8"),
    "INT8 P.V, cap, sinks, blocks": attention(dim=64, pv_dtype="int8", **EXTRAS),
    "Decode": attention(queries=1),
    "Varlen, unquantized, D=64": varlen,
    "INT8, float32, D=256, additive mask": attention(single, dim=256, attn_mask=torch.zeros(256, 256)),
    "Paged, INT8 and INT4": paged(("int8", "int4"), sinks=torch.zeros(4)),
    "W4A16, M=1": linear(tritonark.w4a16_linear, 1),
    "W4A16, M=1024, bfloat16": linear(tritonark.w4a16_linear, 1024, bfloat),
    "W4A16, M=1, float32, group 32": linear(tritonark.w4a16_linear, 1, single, 32),
    "W4A8, M=1": linear(tritonark.w4a8_linear, 1),
    "W4A8, M=1024": linear(tritonark.w4a8_linear, 1024),
    "W4A8, M=1024, 4096 outputs": linear(tritonark.w4a8_linear, 1024, outputs=4096),
    "MXFP4, W4A16, M=1": mxfp4(tritonark.w4a16_linear, 1),
    "MXFP4, W4A8, M=1": mxfp4(tritonark.w4a8_linear, 1),
    "MoE": moe,
    "Decoder layer": decoder(256, 256, 2, 1, 128, extras=True),
    "Router": router,
}
# Only compiled on request: they take long, or are no defaults.
MORE_CALLS = {
    "Unquantized": attention(qk_dtype=None),
    "Unquantized, float32, D=256, additive mask": attention(
        single, dim=256, qk_dtype=None, attn_mask=torch.zeros(256, 256)
    ),
    "Unquantized, D=256": attention(dim=256, qk_dtype=None),
    "INT8 P.V": attention(pv_dtype="int8"),
    "INT8 P.V, D=64": attention(dim=64, pv_dtype="int8"),
    "INT8, cap": attention(softcap=30.0),
    "INT8, blocks": attention(block_mask=BLOCKS),
    "INT8, D=512": attention(dim=512),
    "INT4, D=576": attention(dim=576, qk_dtype="int4"),
    "Unquantized, D=576": attention(dim=576, qk_dtype=None),
    "Decode, D=576": attention(queries=1, dim=576),
    "Decoder layer, 8192 wide": decoder(8192, 128, 1, 1, 256, extras=True),
    "Decoder layer, 128 experts": decoder(256, 128, 2, 1, 64, experts=128, top=8, extras=True),
    "Paged": paged(None),
    "Paged, INT8": paged("int8"),
    "Paged, INT4": paged("int4"),
    "Paged prefill, cap": paged(None, 100, softcap=30.0),
    "Paged prefill, INT4": paged("int4", 100),
    "Paged, D=576": paged(None, dim=576),
    "Paged, float32, D=256": paged(None, dim=256, dtype=single),
    "S8": prepacked("int8"),
    "INT4 unpacking": attention(qk_dtype="int4", config={"int4_mma": 0}),
    "INT8, padding mask": attention(attn_mask=PADDING),
    "INT4, padding mask": attention(qk_dtype="int4", attn_mask=PADDING),
    "S4 decode": prepacked("int4", queries=1),
    "INT8, D=64": attention(dim=64),
    "INT4, D=64": attention(dim=64, qk_dtype="int4"),
    "S8, D=64": prepacked("int8", dim=64),
    "S4, D=64": prepacked("int4", dim=64),
    "INT8, D=64, padding mask": attention(dim=64, attn_mask=PADDING),
    "Decode, D=64": attention(queries=1, dim=64),
    "MXFP4, W4A16, M=1024": mxfp4(tritonark.w4a16_linear, 1024),
    "MXFP4, W4A16, M=16, float16": mxfp4(tritonark.w4a16_linear, 16, half),
    "W4A16, M=1024": linear(tritonark.w4a16_linear, 1024),
}
CANDIDATES = {
    **{
        f"{qk_dtype.upper()}, {seq} queries": every_candidate(
            op="attention", heads=2, seq=seq, kv_seq=256, head_dim=128, qk_dtype=qk_dtype
        )
        for qk_dtype, seq in (("int8", 256), ("int4", 256), ("int8", 1))
    },
    **{
        f"{name}, M={tokens}": every_candidate(op="linear", tokens=tokens, k=1024, n=256, act_dtype=act_dtype)
        for name, act_dtype in (("W4A16", None), ("W4A8", "int8"))
        for tokens in (1, 512)
    },
}

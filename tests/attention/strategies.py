"""Random attention problems, aimed at the edges of tiles and vectors."""

import torch
from hypothesis import strategies as st

from tests import devices
from tests.attention.oracle import random_qkv

lengths = st.sampled_from([0, 1, 2, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 257, 600]) | st.integers(0, 200)
dims = st.sampled_from([1, 2, 16, 30, 40, 64, 72, 80, 96, 128, 160, 255, 256]) | st.integers(1, 256)
sides = st.sampled_from([None, -1, 0, 1, 64]) | st.integers(0, 150)
if devices.is_gpu():
    configs = st.sampled_from([{}, {}, {"block_n": 32, "stages": 1}, {"block_n": 32, "descriptors": 0, "quick": 0}])
else:
    configs = st.fixed_dictionaries(
        {}, optional={"block_m": st.sampled_from([64, 128, 320, 2048]), "block_n": st.sampled_from([32, 96, 256])}
    )
bands = st.fixed_dictionaries(
    {"causal_align": st.sampled_from(["top_left", "bottom_right"]), "is_causal": st.booleans()},
    optional={"window_size": st.tuples(sides, sides)},
)


def restrided(x, how):
    """The same values, laid out another way."""
    if how == "rows first":
        return x.transpose(1, 2).contiguous().transpose(1, 2)
    if how == "channels apart":
        return x.mT.contiguous().mT
    if how == "inside a buffer":
        filler = torch.nan if x.is_floating_point() else 1
        return torch.nn.functional.pad(x, (1, 2, 1, 2), value=filler)[..., 1:-2, 1:-2]
    return x


layouts = st.sampled_from(["contiguous", "rows first", "channels apart", "inside a buffer"])


@st.composite
def masks(draw, shape, dtype):
    shape = [size if draw(st.booleans()) else 1 for size in shape]
    hidden = torch.rand(shape) < draw(st.sampled_from([0.0, 0.3, 0.98]))
    hidden[..., : draw(st.sampled_from([0, 0, 5, 70]))] = True
    mask = ~hidden if dtype == torch.bool else torch.randn(shape).masked_fill(hidden, -torch.inf).to(dtype)
    return restrided(mask, draw(layouts))


@st.composite
def score_options(draw, batch, heads, queries, keys):
    """A cap, sinks and a block mask, each there or not."""
    options = {"softcap": draw(st.sampled_from([None, 0.5, 3.0, 50.0]))}
    if draw(st.booleans()):
        options["sinks"] = (3 * torch.randn(heads, 2)).index_fill(0, torch.randint(heads, [heads // 3]), -torch.inf)[
            :, 0
        ]
    if draw(st.booleans()):
        rows, columns = sides = draw(st.sampled_from([(128, 64), (128, 64), (64, 64), (64, 128), (192, 192)]))
        shape = [
            size if draw(st.integers(0, 3)) else 1 for size in (batch, heads, -(-queries // rows), -(-keys // columns))
        ]
        kept = torch.rand(shape) < draw(st.sampled_from([0.5, 0.5, 0.1, 1.0]))
        options.update(block_mask=restrided(kept, draw(layouts)), mask_block=sides)
    return options


@st.composite
def problems(draw, dtype, mask_dtype=None, *, queries=lengths, dims=dims, extras=False):
    """(q, k, v) and keyword arguments."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    batch, kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 3]))
    rows, keys, dim = draw(queries), draw(lengths), draw(dims)
    heads, value_dim = kv_heads * group, draw(st.none() | dims)
    qkv = random_qkv(rows, keys, dim, batch=batch, heads=heads, kv_heads=kv_heads, value_dim=value_dim, dtype=dtype)
    options = {**draw(bands), "config": draw(configs), "sm_scale": draw(st.sampled_from([None, None, 0.0, -0.05]))}
    if mask_dtype:
        options["attn_mask"] = draw(masks((batch, heads, rows, keys), mask_dtype))
    if extras:
        options.update(draw(score_options(batch, heads, rows, keys)))
    return [restrided(x, draw(layouts)) for x in qkv], options

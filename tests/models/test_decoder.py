"""The fused step's kernels, against float64 on the same quantized weights."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.models.decoder import RandomLayer
from tritonark.models.decoder._store import Store


def check(layer, batch, pieces, tolerance=2e-5):
    """Sequences arrive in pieces of those lengths. The last is padded on the left."""
    x, angles = torch.randn(batch, sum(pieces), layer.width).to(layer.dtype), torch.randn(1, sum(pieces), layer.pairs)
    mask, store, outs = torch.ones(batch, sum(pieces), dtype=torch.bool), Store(layer.layer.attention.window, None), []
    mask[-1, : pieces[0] // 2] = False
    for piece, own in zip(x.split(pieces, 1), angles.split(pieces, 1), strict=True):
        outs.append(layer(piece, own, store, mask[:, : store.length + piece.shape[1]]))
    errors = (torch.cat(outs, 1).double().cpu() - layer.exact(x, angles, mask)).abs()
    assert errors.max() <= tolerance


@pytest.mark.interpreted(nvidia=True, intel=True)
@pytest.mark.parametrize("experts, extras", [(0, True), (5, False)])
def test_a_prompt_and_then_tokens(experts, extras, either_backend):
    check(RandomLayer(72, 88, 4, 2, 24, experts, extras=extras), 2, [3, 1])


@pytest.mark.hardware
@pytest.mark.levels("avx2", "avx512_vnni")
def test_split_products_and_replayed_steps(level):
    check(RandomLayer(1024, 2048, 8, 2, 128, group=128), 3, [40, *[1] * 5, 18, *[1] * 140])


@pytest.mark.hardware
@pytest.mark.parametrize("dtype, tolerance", [(torch.float16, 0.01), (torch.bfloat16, 0.08)])
def test_16_bits(dtype, tolerance):
    check(RandomLayer(1024, 2048, 8, 2, 128, extras=True, dtype=dtype, group=128), 5, [70, *[1] * 4], tolerance)


@pytest.mark.cpu_only
@settings(max_examples=20)
@given(
    sizes=st.tuples(st.integers(8, 200), st.integers(1, 200)),
    heads=st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(4, 40)),
    mixture=st.sampled_from([(0, 0), (1, 1), (3, 3), (19, 4)]),
    extras=st.booleans(),
    batch=st.integers(1, 4),
    pieces=st.lists(st.integers(1, 20), min_size=1, max_size=3),
)
def test_any_sizes(sizes, heads, mixture, extras, batch, pieces):
    torch.manual_seed(0)
    group, kv_heads, dim = heads
    check(RandomLayer(*sizes, group * kv_heads, kv_heads, dim, *mixture, extras), batch, pieces, 1e-4)

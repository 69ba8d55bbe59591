"""Through transformers, padding, windows, chunks and packing reach the kernels without a dense mask."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.measure import relative_error
from tests.memory import allocations
from tests.models import shrinking, tiny
from tests.models.test_attention import EXACT, assert_matches_eager, padding, under
from tests.models.tiny import transformers
from tritonark.integrations.transformers import _attention, _lazy_mask
from tritonark.integrations.transformers._patterns import Pattern

pytestmark = pytest.mark.cpu_only
WINDOW = {"sliding_window": 20}
TODAYS = {
    "gemma2": {**WINDOW, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": {**WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4_text": {**WINDOW, "global_head_dim": 512},
    "gpt_oss": WINDOW,
    "qwen3_5_text": {},
    "deepseek_v3": {},
    "llama4_text": {"attention_chunk_size": 20},
}


def never_dense():
    return mock.patch.object(Pattern, "dense", side_effect=AssertionError("a mask was made dense"))


def model_of(kind):
    with mock.patch.dict(shrinking._OWN, {kind: shrinking._OWN.get(kind, {}) | TODAYS[kind]}):
        model = shrinking.model_of(kind)
    for name, norm in model.named_modules():
        if kind == "gemma4_text" and name.endswith("q_norm"):  # which has to learn the scale of the scores
            norm.weight.data /= len(norm.weight) ** 0.5
    return model


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("kind", TODAYS)
def test_todays_models_match_eager_in_a_prompt_and_in_the_steps_after_it(kind, side):
    model, tokens, mask = model_of(kind), tiny.tokens(2, 48), padding(side)

    def run():
        logits, cache = [], None
        for first, end in ((0, 45), (45, 47), (47, 48)):
            out = model(tokens[:, first:end], attention_mask=mask[:, :end], cache=cache, use_cache=True)
            logits, cache = [*logits, out.logits], out.cache
        return torch.cat(logits, 1)[mask.bool()]

    with never_dense():
        assert_matches_eager(model, run, [EXACT, "tritonark"] if kind.startswith(("gemma", "qwen")) else [EXACT])


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_packed_sequences_under_a_window(kind):
    model, positions = model_of(kind), torch.cat([torch.arange(7), torch.arange(41)])[None]
    with never_dense():
        assert_matches_eager(
            model, lambda: model(tiny.tokens(1, 48), position_ids=positions, use_cache=False)[0], [EXACT]
        )


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_a_long_padded_batch_takes_linear_memory(kind):
    length, model = 32768, tiny.model_of(kind, "AutoModel", num_attention_heads=1, num_key_value_heads=1)
    mask = (torch.arange(length) >= torch.tensor([[length - 3000], [length - 5000]])).long()
    sizes = under("tritonark", model, lambda: allocations(lambda: model(tiny.tokens(2, length), attention_mask=mask)))
    assert max(sizes) < length**2 // 4  # a dense mask takes eight times that


def test_under_compile():
    model, mask = model_of("gemma2"), padding("left")
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    expected, ours = (
        under(name, model, lambda each=each: each(tiny.tokens(2, 48), attention_mask=mask).logits[mask.bool()])
        for name, each in (("eager", model), (EXACT, compiled))
    )
    assert relative_error(ours, expected) < 1e-4


@given(data=st.data(), queries=st.integers(2, 40), cached=st.integers(0, 30), spare=st.integers(0, 9))
def test_any_mask_equals_the_one_that_transformers_makes(data, queries, cached, spare):
    utils, keys, reach = transformers.masking_utils, cached + queries + spare, data.draw(st.integers(1, 25))
    pads = torch.tensor(data.draw(st.lists(st.integers(0, cached + 1), min_size=2, max_size=2)))
    functions = [
        utils.causal_mask_function,
        utils.bidirectional_mask_function,
        utils.sliding_window_causal_mask_function(reach),
        utils.sliding_window_bidirectional_mask_function(reach),
        utils.chunked_causal_mask_function(reach, pads),
    ]
    dropped = data.draw(st.integers(0, cached))  # by a cache that keeps only a window
    options = {
        **{"batch_size": 2, "q_length": queries, "kv_length": keys - dropped, "q_offset": cached, "kv_offset": dropped},
        "mask_function": data.draw(st.sampled_from(functions)),
        "attention_mask": torch.arange(cached + queries) >= pads[:, None],
    }
    ours = _attention.mask(config=tiny.config_of("llama"), **options)
    theirs = utils.sdpa_mask(**options, allow_is_causal_skip=False)
    qkv = torch.randn(2, 2, queries, 16), *torch.randn(2, 2, 2, keys - dropped, 16)
    outs = [_attention.attention_in(None)(torch.nn.Identity(), *qkv, each)[0] for each in (ours, theirs)]
    assert isinstance(ours, _lazy_mask.LazyMask) and torch.equal(ours, theirs)
    torch.testing.assert_close(*outs)


def test_a_mask_that_a_model_writes_to_is_obeyed():
    mask = _attention.mask(batch_size=1, q_length=20, kv_length=20, config=tiny.config_of("llama"))
    view, (q, k, v) = mask[:, :, :, :20], torch.randn(3, 1, 2, 20, 16)
    mask[..., 3] = True
    seen = torch.ones(20, 20).tril().bool().index_fill(1, torch.tensor(3), True)
    out, _ = _attention.attention_in(None)(torch.nn.Identity(), q, k, v, view)
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2))

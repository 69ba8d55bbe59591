"""The attention implementations, against transformers' eager one."""

from unittest import mock

import pytest
import torch

import tritonark
from bench.measure import relative_error
from tests.models import tiny
from tests.models.tiny import transformers
from tritonark.integrations.transformers import _attention

pytestmark = pytest.mark.cpu_only

# With Q.K unquantized, only a wrong mask, scale or alignment can make a difference.
EXACT = "tritonark_unquantized"
BUDGETS = {EXACT: 1e-4, "tritonark": 0.02, "tritonark_int4": 0.3}
transformers.AttentionInterface.register(EXACT, _attention.attention_in(None))
transformers.AttentionMaskInterface.register(EXACT, _attention.mask)


def under(name, model, run):
    for each in model.modules():
        if isinstance(each, transformers.PreTrainedModel):
            each.config._attn_implementation = name
    return run()


def assert_matches_eager(model, run, names=BUDGETS):
    expected = under("eager", model, run)
    for name in names:
        dense, packed = (mock.Mock(wraps=op) for op in (tritonark.sageattn, tritonark.sageattn_varlen))
        with mock.patch.multiple(_attention, sageattn=dense, sageattn_varlen=packed):
            assert relative_error(under(name, model, run), expected) < BUDGETS[name], name
        qk_dtype = {"tritonark": "int8", "tritonark_int4": "int4"}.get(name)
        assert {call.kwargs["qk_dtype"] for call in dense.call_args_list + packed.call_args_list} == {qk_dtype}


def padding(side, length=48):
    mask = torch.ones(2, length, dtype=torch.long)
    mask[1, {"left": slice(13), "right": slice(-13, None), None: slice(0)}[side]] = 0
    return mask


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("mistral", {"sliding_window": 20}), ("gpt_oss", {}), ("granitemoe", {}), ("gpt2", {})],
)
def test_decoders(kind, settings, side):
    model, mask = tiny.model_of(kind, **settings), padding(side)
    names = [EXACT] if kind in ("gpt_oss", "granitemoe") else BUDGETS  # rounding may change a token's experts
    assert_matches_eager(model, lambda: model(tiny.tokens(2, 48), attention_mask=mask).logits[mask.bool()], names)


@pytest.mark.parametrize("side", [None, "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("window", [None, 20])
def test_a_prompt_in_two_pieces_and_then_single_tokens(window, cache, side):
    model, tokens, mask = tiny.model_of("mistral", sliding_window=window), tiny.tokens(2, 48), padding(side)

    def run():
        kinds = {"dynamic": transformers.DynamicCache, "static": transformers.StaticCache}
        state = kinds[cache](config=model.config, **({"max_cache_len": 64} if cache == "static" else {}))
        pieces = [(0, 24), (24, 45), (45, 46), (46, 47), (47, 48)]
        logits = [model(tokens[:, a:b], attention_mask=mask[:, :b], cache=state).logits for a, b in pieces]
        return torch.cat(logits, 1)[mask.bool()]

    assert_matches_eager(model, run)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    model = tiny.model_of("llama")
    options = {"attention_mask": padding("left"), "max_new_tokens": 6, "cache_implementation": cache}
    ours, expected = (under(x, model, lambda: model.generate(tiny.tokens(2, 48), **options)) for x in (EXACT, "eager"))
    assert torch.equal(ours, expected)


@pytest.mark.parametrize("side", [None, "right"])
@pytest.mark.parametrize("kind", ["bert", "t5", "modernbert"])
def test_encoders_and_cross_attention_with_position_bias(kind, side):
    special = {"local_attention": 16, "cls_token_id": 1, "sep_token_id": 2} if kind == "modernbert" else {}
    model, mask = tiny.model_of(kind, "AutoModel", **special), padding(side)
    extra = {"decoder_input_ids": tiny.tokens(2, 48).flip(1)} if kind == "t5" else {}
    assert_matches_eager(model, lambda: model(tiny.tokens(2, 48), attention_mask=mask, **extra)[0][mask.bool()])


@pytest.mark.parametrize("side", [None, "left", "right"])
def test_recurrent_gemma(side):
    """A left pad sees no key. Eager gives it the mean of V, and SDPA zeros. Recurrent layers carry that onward."""
    model, mask = tiny.model_of("recurrent_gemma", num_hidden_layers=6, attention_window_size=20), padding(side)

    def run():
        return model(tiny.tokens(2, 48), attention_mask=mask).logits[mask.bool()]

    assert relative_error(under(EXACT, model, run), under("sdpa", model, run)) < BUDGETS[EXACT]
    if side == "left":
        for layer in model.model.layers[2::3]:
            projection = layer.temporal_block.o_proj
            projection.register_forward_pre_hook(lambda _, inputs: inputs[0] * mask[..., None])
    assert_matches_eager(model, run, [EXACT])


def test_whisper():
    sizes = {
        f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in (("layers", 2), ("attention_heads", 4))
    }
    config = transformers.WhisperConfig(d_model=64, max_source_positions=50, init_std=0.1, **sizes)
    model, sound = transformers.WhisperModel(config).eval(), torch.randn(2, 80, 100)

    def run():
        first = model(sound, decoder_input_ids=tiny.tokens(), use_cache=True)
        second = model(sound, decoder_input_ids=tiny.tokens(2, 1), cache=first.cache)
        return torch.cat([first.encoder_last_hidden_state, first[0], second[0]], 1)

    assert_matches_eager(model, run)


def test_vit():
    model, image = tiny.model_of("vit", "AutoModel", image_size=48, patch_size=8), torch.randn(2, 3, 48, 48)
    assert_matches_eager(model, lambda: model(image)[0])


def test_packed_sequences_stay_apart():
    model, positions = tiny.model_of("llama"), torch.cat([torch.arange(20), torch.arange(28)])[None]
    assert_matches_eager(model, lambda: model(tiny.tokens(1, 48), position_ids=positions, use_cache=False).logits)


def test_a_sink_for_each_query():
    (q, k, v), sinks = torch.randn(3, 2, 4, 9, 16), torch.randn(2, 4, 9, 1)
    out, _ = _attention.attention_in(None)(torch.nn.Identity(), q, k, v, None, is_causal=False, sinks=sinks)
    expected = torch.cat([q @ k.mT / 4, sinks], 3).softmax(3)[..., :-1] @ v
    torch.testing.assert_close(out, expected.transpose(1, 2))


@pytest.mark.parametrize(
    ("kind", "settings", "options", "words"),
    [
        ("llama", {"attention_dropout": 0.1}, {}, "dropout is 0.1"),
        ("llama", {}, {"output_attentions": True}, "output_attentions"),
        ("llama", {}, {"cu_seq_lens_q": torch.tensor([0, 5, 20])}, "cu_seq_lens_q"),
        ("bloom", {}, {}, "bloom models compute attention by themselves"),
    ],
)
def test_what_is_not_computed_is_refused(kind, settings, options, words):
    model = tiny.model_of(kind, **settings).train()
    with pytest.raises(ValueError, match=words):
        under("tritonark", model, lambda: model(tiny.tokens(), **options))


def test_a_model_that_makes_its_own_masks_and_ignores_our_attention_says_so():
    with pytest.warns(RuntimeWarning, match="deberta-v2 models compute attention by themselves"):
        transformers.AutoModel.from_config(tiny.config_of("deberta-v2"), attn_implementation="tritonark")


def test_training_fails_at_the_backward_pass():
    model = transformers.AutoModelForCausalLM.from_config(tiny.config_of("llama"), attn_implementation="tritonark")
    with torch.enable_grad(), pytest.raises(RuntimeError, match="for inference"):
        model(tiny.tokens(), labels=tiny.tokens()).loss.backward()

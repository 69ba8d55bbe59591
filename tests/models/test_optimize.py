"""`optimize`: each family against its own forward, and all that must go on working."""

import copy
import gc
import io
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import tritonark
from tests.models import tiny
from tritonark import cli
from tritonark.autotune import Warmed
from tritonark.integrations.transformers import QuantizedCache
from tritonark.models.decoder import _run

WINDOW = {"sliding_window": 24}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
MULTIPLIERS = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.4}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 6,
    "long_factor": [3.0] * 6,
    "partial_rotary_factor": 0.75,
}
FAMILIES = {
    "llama": {"rope_parameters": {**LLAMA_3, "original_max_position_embeddings": 32}, "mlp_bias": True},
    "mistral": WINDOW,
    "qwen2": {**MIXED, "use_sliding_window": True, "rope_parameters": {"rope_type": "yarn", "factor": 4.0}},
    "qwen3": {"max_position_embeddings": 100, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "phi3": {**WINDOW, "rope_parameters": LONG_ROPE, "original_max_position_embeddings": 64},
    "gemma2": {**MIXED, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 9},
    "gemma3_text": {**MIXED, "query_pre_attn_scalar": 9},
    "granite": MULTIPLIERS,
    "mixtral": {},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "mlp_only_layers": [0]},
    "granitemoe": MULTIPLIERS,
    "gpt_oss": {},
}


def plain_model(kind="llama", dtype=torch.float32, options=None, **settings):
    """Its norms' weights are not all alike, so that mixing two up shows."""
    model = tiny.model_of(kind, **copy.deepcopy({**FAMILIES.get(kind, {}), **settings}))
    for name, x in model.named_parameters():
        if "norm" in name or "sinks" in name:
            x.data += torch.randn_like(x) / 4
    model.generation_config.update(eos_token_id=None, do_sample=False)
    return tritonark.quantize_model(model.to(dtype), 32, **options or {})


def pair_of(*arguments, kv_dtype=None, **keywords):
    model = plain_model(*arguments, **keywords)
    return tritonark.optimize(copy.deepcopy(model), kv_dtype=kv_dtype), model


def prompt(batch=3, length=20):
    mask = torch.arange(length) >= torch.tensor([0, length // 3, length - 1] * batch)[:batch, None]
    return {"input_ids": tiny.tokens(batch, length), "attention_mask": mask.long()}


def generated(model, steps=6, inputs=None, **options):
    options = {"max_new_tokens": steps, "output_logits": True, "return_dict_in_generate": True, **options}
    return model.generate(**inputs or prompt(), **options)


def assert_same(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), atol=tolerance, rtol=0)
    assert torch.equal(ours.sequences, theirs.sequences)


@pytest.fixture
def fused_calls():
    """The number of layers in each fused call."""
    calls, call = [], _run.Run.__call__
    with mock.patch.object(
        _run.Run, "__call__", lambda run, *rest: calls.append(len(run.stack.layers)) or call(run, *rest)
    ):
        yield calls


@pytest.mark.hardware
@pytest.mark.parametrize("kind", FAMILIES)
def test_a_left_padded_batch_matches_for_200_steps(kind, fused_calls):
    fast, plain = pair_of(kind)
    fused_calls.clear()
    assert_same(generated(fast, 200), generated(plain, 200))
    assert fused_calls == [2] * 200


@pytest.mark.parametrize("kind", ["gemma3_text", "phi3", "gpt_oss"])
def test_the_fallback_runs_the_step(kind, fallback, fused_calls):
    fast, plain = pair_of(kind)
    fused_calls.clear()
    assert_same(generated(fast, 2, prompt(2, 17)), generated(plain, 2, prompt(2, 17)))
    assert fused_calls == [2, 2]


@pytest.mark.hardware
@pytest.mark.parametrize("kind, act_dtype", [("qwen2", None), ("granitemoe", "int8")])
def test_bfloat16_is_as_close_to_float32_as_the_plain_model(kind, act_dtype, fused_calls):
    fast, plain = pair_of(
        kind, torch.bfloat16, {"act_dtype": act_dtype, "head_dtype": "int8"}, tie_word_embeddings=True
    )
    fused_calls.clear()

    def logits(model):
        first = model(tiny.tokens())
        return torch.cat([first.logits, model(tiny.tokens(2, 1), cache=first.cache).logits], 1).float()

    exact = logits(copy.deepcopy(plain).float())
    assert (logits(fast) - exact).norm(dim=2).median() <= 1.2 * (logits(plain) - exact).norm(dim=2).median()
    assert fused_calls == [2, 2]


@pytest.mark.hardware
def test_matrices_of_different_formats_are_not_joined(fused_calls):
    plain = plain_model("qwen2")
    for name, options in {"self_attn.v_proj": {"bits": 8}, "mlp.up_proj": {"group_size": 64}}.items():
        old = plain.model.layers[1].get_submodule(name)
        weight = tritonark.Int4Weight.quantize(old.weight.dequantize(), **{"group_size": 32, **options})
        plain.model.layers[1].set_submodule(name, tritonark.nn.Int4Linear(weight, old.bias))
    assert_same(generated(tritonark.optimize(copy.deepcopy(plain))), generated(plain))
    assert fused_calls[-6:] == [2] * 6


@pytest.mark.hardware
@pytest.mark.parametrize("kind, kv_dtype", [("llama", "int8"), ("gpt_oss", ("int8", "int4"))])
def test_kv_dtype_is_the_quantized_cache(kind, kv_dtype):
    fast, plain = pair_of(kind, kv_dtype=kv_dtype)
    inputs = {"input_ids": tiny.tokens(2, 40)}
    ours, theirs = generated(fast, 4, inputs), generated(plain, 4, inputs, cache=QuantizedCache(plain.config, kv_dtype))
    assert [layer.pages.kv_dtype for layer in ours.cache.layers] == [kv_dtype] * 2
    floats = torch.stack(generated(plain, 4, inputs).logits)
    assert (torch.stack(ours.logits) - torch.stack(theirs.logits)).norm() < 0.2 * (
        torch.stack(theirs.logits) - floats
    ).norm()


@pytest.mark.hardware
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True, "top_k": 8, "num_return_sequences": 2},
        {"prefill_chunk_size": 18},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"output_hidden_states": True},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_way_to_generate(options):
    inputs, results = prompt(1 if "prompt_lookup_num_tokens" in options else 2, 40), []
    for model in pair_of("gemma3_text"):
        torch.manual_seed(0)
        results.append(generated(model, 30, inputs, **options))
    assert_same(*results)
    assert bool(results[0].get("hidden_states")) == ("output_hidden_states" in options)


@pytest.mark.hardware
def test_stopping_and_streaming_while_the_next_step_is_queued():
    (fast, plain), inputs, results = pair_of("mistral"), prompt(1, 30), []
    last = int(generated(plain, 12, inputs).sequences[0, -1])
    for model in fast, plain:
        with torch.device("cpu"):
            results.append(generated(model, 40, inputs, eos_token_id=last, streamer=(streamer := mock.Mock())))
        streamed = torch.cat([call.args[0].flatten() for call in streamer.put.call_args_list])
        assert streamed.tolist() == results[-1].sequences[0].tolist()
        assert results[-1].cache.get_seq_length() == len(streamed) - 1 < 42
    assert_same(*results)


@pytest.mark.hardware
def test_a_cache_goes_on_in_either_model_and_in_copies():
    fast, plain = pair_of("qwen2")
    with torch.inference_mode():
        cache = fast(tiny.tokens(2, 30)).cache
    own, more = plain(tiny.tokens(2, 30)).cache, tiny.tokens(2, 3)
    torch.testing.assert_close(cache.layers[0].keys, own.layers[0].keys)
    expected = plain(more, cache=copy.deepcopy(own)).logits
    for model, given in ((fast, copy.deepcopy(cache)), (plain, copy.deepcopy(cache)), (fast, own), (fast, cache)):
        torch.testing.assert_close(model(more, cache=given).logits, expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="this cache holds a batch"):
        fast(tiny.tokens(5, 1), cache=cache)


@pytest.mark.hardware
def test_calls_that_need_more_take_the_ordinary_path(fused_calls):
    fast, plain = pair_of()
    fused_calls.clear()
    packed = {"position_ids": torch.arange(20)[None] % 10, "use_cache": False}
    for options in packed, {"attention_mask": torch.rand(2, 1, 20, 20) < 0.9}, {"output_hidden_states": True}:
        assert torch.equal(fast(tiny.tokens(), **options).logits, plain(tiny.tokens(), **options).logits)
    with torch.enable_grad():
        fast(tiny.tokens(), labels=tiny.tokens()).loss.backward()
    assert fast.model.layers[0].input_layernorm.weight.grad.any() and not fused_calls
    assert isinstance(fast.model(tiny.tokens(), return_dict=False), tuple)
    assert fused_calls == [2], "the hooks that transformers leaves behind must not count"
    compiled = [torch.compile(model, fullgraph=True, backend="eager") for model in (fast, plain)]
    assert torch.equal(*(model(tiny.tokens(), use_cache=False).logits for model in compiled))
    with pytest.raises(ValueError, match="must have 64 channels"):
        fast(inputs_embeds=torch.zeros(1, 3, 32))


@pytest.mark.hardware
def test_a_cache_without_a_config_can_be_cropped_behind_a_window():
    results = []
    for model in pair_of("mistral"):
        cache = generated(model, 150, prompt(1, 40), cache=tiny.transformers.DynamicCache()).cache
        cache.crop(-149)
        with torch.inference_mode():
            cache = copy.deepcopy(cache)
        results.append(
            (cache.layers[0].keys.clone(), model(tiny.tokens(1, 2), cache=cache, output_hidden_states=True).logits)
        )
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


@pytest.mark.hardware
def test_gradients_pass_through_a_cache_that_began_without_them():
    gradients = []
    for model in pair_of("qwen2"):
        cache, x = model(tiny.tokens(1, 40)).cache, torch.ones(1, 2, 64, requires_grad=True)
        with torch.enable_grad():
            model(inputs_embeds=x, cache=cache)
            model(tiny.tokens(1, 1), cache=cache).logits.sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.hardware
def test_a_short_prompt_sees_its_keys_unrounded():
    fast, plain = pair_of(kv_dtype="int4")
    torch.testing.assert_close(fast(tiny.tokens(1, 8)).logits, plain(tiny.tokens(1, 8)).logits, atol=1e-4, rtol=0)


@pytest.mark.hardware
def test_moved_layers_and_dropout_are_left_alone(caplog):
    models, results = pair_of("gemma3_text", attention_dropout=0.5), []
    for model in models:
        model.model.layers[0], model.model.layers[1] = model.model.layers[1], model.model.layers[0]
        results.append(model(tiny.tokens(1, 40), use_cache=False).logits)
    assert torch.equal(*results) and "made for another place" in caplog.messages[-1]
    fast, _ = pair_of(attention_dropout=0.5)
    fast.model.layers[1].self_attn.train()
    assert not torch.equal(fast(tiny.tokens()).logits, fast(tiny.tokens()).logits)


@pytest.mark.hardware
def test_it_follows_the_config():
    tiny.transformers.AttentionInterface.register(
        "halved", lambda _, q, *rest, **options: (q.transpose(1, 2) / 2, None)
    )
    for name, value in ("sliding_window", 5), ("num_hidden_layers", 1), ("_attn_implementation", "halved"):
        models = pair_of("qwen2")
        for model in models:
            setattr(model.config, name, value)
        ours, theirs = (model(tiny.tokens(), use_cache=False).logits for model in models)
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.hardware
def test_a_layer_with_hooks_or_an_adapter_keeps_its_forward(caplog, fused_calls):
    peft = pytest.importorskip("peft")
    models, config = pair_of(num_hidden_layers=4), {"target_modules": ["v_proj"], "init_lora_weights": False}
    hooks = [model.model.layers[1].mlp.register_forward_hook(lambda *given: 2 * given[2]) for model in models]
    assert_same(*map(generated, models))
    assert caplog.messages == [
        "tritonark fused 3 of the 4 layers of LlamaModel; layer 1 runs as before, since mlp has hooks"
    ]
    assert fused_calls[-2:] == [1, 2]
    for model, hook in zip(models, hooks, strict=True):
        hook.remove()
        torch.manual_seed(0)
        peft.inject_adapter_in_model(peft.LoraConfig(layers_to_transform=[2, 3], **config), model)
    assert_same(*map(generated, models))
    assert caplog.messages[-1].endswith("layers 2-3 run as before, since v_proj has an adapter")


@pytest.mark.hardware
def test_a_layer_that_computes_something_else_fails_its_probe(caplog, monkeypatch):
    from transformers.models.llama import modeling_llama

    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    assert_same(*map(generated, pair_of()))
    assert "fused 0 of the 2 layers" in caplog.text and "a probe gave other results" in caplog.text


@pytest.mark.hardware
def test_it_follows_the_weights_and_holds_none(tmp_path):
    (fast, plain), other = pair_of(), plain_model(initializer_range=0.07)
    expected, old = generated(other), weakref.ref(fast.model.layers[0].mlp.up_proj._weight_words)
    generated(fast)
    assert fast.state_dict().keys() == plain.state_dict().keys()
    fast.load_state_dict(other.state_dict())
    assert old() is None
    assert_same(generated(fast), expected)
    torch.save(fast, file := io.BytesIO())
    fast.save_pretrained(tmp_path)
    copies = copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in *copies, tritonark.from_pretrained(tmp_path, use_kernels=False).to(fast.device):
        assert_same(generated(twin), expected)
    for model in fast, other:
        model.bfloat16().float().model.layers[0].self_attn.scaling = 1.0
    assert_same(generated(fast), generated(other))
    assert_same(generated(copies[0]), expected)
    gc.disable()
    try:
        cache, words = generated(fast).cache, weakref.ref(fast.model.layers[0].mlp.up_proj._weight_words)
        del fast
        assert words() is None and cache.get_seq_length()
    finally:
        gc.enable()


@pytest.mark.hardware
def test_two_threads_generate_at_once():
    (fast, plain), prompts = pair_of("mistral"), [prompt(2, 25), prompt(3, 9)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda inputs: generated(fast, 40, inputs), prompts))
    for result, inputs in zip(results, prompts, strict=True):
        assert_same(result, generated(plain, 40, inputs))


@pytest.mark.cpu_only
def test_other_sizes_compile_nothing():
    from tritonark.kernels.cpu import _launch

    fast, _ = pair_of()
    generated(fast, 2)
    generated(fast, 2, prompt(1))
    with mock.patch.object(_launch, "entry_of", side_effect=AssertionError("it compiled")):
        for batch, length, steps in (1, 3, 300), (16, 70, 3), (5, 1, 3), (1, 300, 3):
            assert generated(fast, steps, prompt(batch, length)).sequences.shape == (batch, length + steps)


@pytest.mark.cpu_only
def test_what_it_cannot_fuse_is_named(caplog):
    with caplog.at_level(logging.INFO, "tritonark"):
        for model in plain_model("gpt2"), tiny.model_of("llama"), plain_model():
            assert tritonark.optimize(model) is model
    first, second, third = (record.message for record in caplog.records if record.name == "tritonark")
    assert "fused nothing, since GPT2LMHeadModel holds none of" in first
    assert second.endswith("layers 0-1 run as before, since q_proj is a Linear")
    assert third == "tritonark fused 2 of the 2 layers of LlamaModel"
    with pytest.raises(ValueError, match="pass a QuantizedCache"):
        tritonark.optimize(plain_model("gpt2"), kv_dtype="int8")
    with pytest.raises(ValueError, match="kv_dtype is 'fp8'"):
        tritonark.optimize(model, kv_dtype="fp8")
    with pytest.raises(TypeError, match="model is a str"):
        tritonark.optimize("model")


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_warm_up_compiles_the_step(kind, tmp_path, capsys, caplog, monkeypatch):
    from tritonark.kernels.cpu import _launch

    launched, launch, plain = [set(), set()], _launch.Kernel.launch, plain_model(kind)

    def recording(into):
        def record(kernel, plan, *arguments, **options):
            launch(kernel, plan, *arguments, **options)
            into.add(plan.steps[-1].function.entry)

        return mock.patch.object(_launch.Kernel, "launch", record)

    plain.config.save_pretrained(tmp_path)
    monkeypatch.setattr(
        "tritonark.cli._warmup.warm_each", lambda shapes, *_: [Warmed({"op": "linear"}, "compiled")] * len(shapes)
    )
    with recording(launched[0]):
        assert (
            cli.main(
                ["warmup", "model", str(tmp_path), "--max-tokens", "32", "--group-size", "32", "--kv-dtype", "int8"]
            )
            == 0
        )
    assert "Compiled the step" in capsys.readouterr().out and "tritonark fused" not in caplog.text
    plain.set_attn_implementation("tritonark")
    fast = tritonark.optimize(plain, kv_dtype="int8")
    with recording(launched[1]):
        for length in 5, 30:
            generated(fast, 3, prompt(2, length))
    assert launched[1] and launched[1] <= launched[0]

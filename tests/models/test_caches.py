"""`QuantizedCache` in `generate`, and continuous batching."""

import json
import socket
import time
import urllib.request
from unittest import mock

import pytest
import torch

import tritonark
from tests import devices
from tests.models import tiny
from tests.models.test_optimize import assert_same, generated, plain_model, prompt
from tests.models.tiny import transformers
from tests.processes import start
from tritonark.integrations.transformers import QuantizedCache, _batching, _stored_states

pytestmark = pytest.mark.hardware


@pytest.mark.parametrize("attention", ["sdpa", "eager", "tritonark"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_with_floats_it_is_the_models_own_cache(attention, options):
    model, inputs = plain_model("gemma3_text"), prompt(1 if "prompt_lookup_num_tokens" in options else 2, 12)
    model.set_attn_implementation(attention)
    ours = generated(model, 40, inputs, cache=QuantizedCache(model.config, None), **options)
    assert_same(ours, generated(model, 40, inputs, **options))


@pytest.mark.parametrize(
    "kind, attention, options",
    [
        ("gemma3_text", "sdpa", {}),
        ("gemma3_text", "tritonark", {"num_beams": 2}),
        ("gpt_oss", "tritonark", {}),
        ("gemma2", "tritonark", {"prefill_chunk_size": 5}),
        ("qwen2", "tritonark", {"prompt_lookup_num_tokens": 3}),
    ],
    ids=str,
)
@pytest.mark.parametrize("layer_type", ["sliding_attention", "full_attention"])
def test_attention_on_the_pages_is_attention_on_what_they_hold(kind, attention, options, layer_type):
    """Eager attention reads the pages as floats. No other may. With one layer, both round the same keys."""
    model = plain_model(kind, num_hidden_layers=1, layer_types=[layer_type])
    inputs = prompt(1 if "prompt_lookup_num_tokens" in options else 2, 14)
    results = []
    for name in "eager", attention:
        model.set_attn_implementation(name)
        with mock.patch.object(
            _stored_states.Stretch, "read", autospec=True, side_effect=_stored_states.Stretch.read
        ) as read:
            results.append(generated(model, 30, inputs, cache=QuantizedCache(model.config, "int8"), **options))
        assert read.called == (name == "eager")
    assert_same(*results, 1e-2 if devices.is_gpu() else 1e-3)  # the kernels hold queries in 11 and 15 bits


def test_the_mean_of_the_prompts_keys_is_taken_off():
    config, errors = tiny.config_of("llama", head_dim=64), []
    for offset in 0, 50:
        torch.manual_seed(0)
        cache, (k, v) = QuantizedCache(config, "int4"), torch.randn(2, 2, 2, 101, 64)
        k += offset * torch.randn(2, 1, 64)
        assert cache.update(k[:, :, :100], v[:, :, :100], 0)[0].data_ptr() == k.data_ptr()
        errors.append((cache.update(k[:, :, 100:], v[:, :, 100:], 0)[0] - k).norm() / v.norm())
    assert 0.05 < errors[0] < 0.12 and errors[1] < 1.02 * errors[0]
    assert cache.nbytes == 2 * 2 * 2 * 101 * (32 + 4)


def test_cropping_selecting_and_growing_keep_every_token():
    cache = QuantizedCache(tiny.config_of("gpt_oss"), ("int8", "int4"))
    (sliding, full), x = cache.layers, torch.randn(3, 2, 900, 16)
    for piece in x.split([600, *[20] * 15], 2):
        for layer in cache.layers:
            layer.update(piece, piece)
    keys = full.keys.clone()
    assert sliding.capacity <= 256 and torch.equal(sliding.keys, keys[:, :, -23:])
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-100)
    cache.crop(-7)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([5, 0]))
    assert torch.equal(full.keys, keys[[2, 0], :, :893]) and torch.equal(sliding.keys, keys[[2, 0], :, 870:893])
    cache.reset()
    assert cache.get_seq_length() == 0 and full.keys is None


def test_what_it_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="kv_dtype is 'int2'"):
        QuantizedCache(tiny.config_of("llama"), "int2")
    with pytest.raises(ValueError, match="has an encoder"):
        QuantizedCache(tiny.config_of("t5"))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_continuous_batching_gives_each_request_its_own_tokens(kind):
    model = plain_model(kind)
    model.set_attn_implementation("tritonark")
    requests = [tiny.tokens(1, length)[0].tolist() for length in (3, 16, 9, 1, 14)]
    settings = transformers.GenerationConfig(max_new_tokens=30, do_sample=False, eos_token_id=-1)
    engine = transformers.ContinuousBatchingConfig(num_blocks=64, page_size=16, max_batch_tokens=20)
    with mock.patch.object(_batching, "sageattn_paged", wraps=_batching.sageattn_paged) as paged:
        results = model.generate_batch(requests, settings, continuous_batching_config=engine, progress_bar=False)
    assert paged.called == (kind == "llama") and model.config._attn_implementation == "tritonark"
    assert len(results) == len(requests)
    for result in results.values():
        alone = model.generate(torch.tensor([result.prompt_ids]), max_new_tokens=30)
        assert result.generated_tokens == alone[0, len(result.prompt_ids) :].tolist()


@pytest.mark.cpu_only
def test_the_server_answers_on_the_loopback_address(tmp_path):
    pytest.importorskip("uvicorn")
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(tiny.VOCABULARY)}, "w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ messages[0].content }}")
    model = tritonark.quantize_model(tiny.model_of("llama"), 32)
    for each in model, tokenizer:
        each.save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = "--continuous-batching", "--attn-implementation", "tritonark", "--cb-num-blocks", 16, "--device", "cpu"
    server = start(
        "-m", "tritonark", "serve", tmp_path, "--host", "127.0.0.1", "--port", port, *options, HF_HUB_OFFLINE="1"
    )
    body = {
        "model": str(tmp_path),
        "messages": [{"role": "user", "content": "w5 w9 w7"}],
        "max_tokens": 8,
        "temperature": 0,
    }
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        for _ in range(600):
            assert server.poll() is None, server.stdout.read()
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            time.sleep(0.5)
        answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300))
    finally:
        server.terminate()
        server.communicate()
    expected = model.generate(torch.tensor([[5, 9, 7]]), max_new_tokens=8, do_sample=False)[0, 3:]
    assert answer["choices"][0]["message"]["content"].split() == tokenizer.decode(expected).split()

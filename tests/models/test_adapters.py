"""PEFT's adapters on a 4-bit model do what they do on its twin."""

import copy

import pytest
import torch

import tritonark
from bench.measure import relative_error
from tests.models import tiny
from tests.models.tiny import logits_of

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore:fan_in_fan_out")]

EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def adapted(model, seed=0, kind=peft.LoraConfig, **options):
    torch.manual_seed(seed)
    random = {"init_lora_weights": False} if kind is peft.LoraConfig else {"init_weights": False}
    return peft.get_peft_model(model, kind(r=8, **{"target_modules": ["q_proj", "v_proj"], **random, **options}))


def assert_alike(model, twin, tolerance=1e-5):
    assert relative_error(logits_of(model), logits_of(twin)) < tolerance


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"use_dora": True}),
        ("llama", {"kind": peft.LoKrConfig}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
        ("mixtral", {}),
    ],
    ids=str,
)
def test_a_new_adapter_and_a_saved_one(architecture, options, tmp_path):
    model, twin = tiny.with_twin(tiny.model_of(architecture))
    plain, kinds = logits_of(model), {name: type(x) for name, x in model.named_modules()}
    twin = adapted(twin, **options)
    assert relative_error(logits_of(twin), plain) > 0.01
    twin.save_pretrained(tmp_path)
    assert_alike(adapted(copy.deepcopy(model), **options), twin)
    loaded = peft.PeftModel.from_pretrained(model, tmp_path)
    assert_alike(loaded, twin)
    assert {name: type(x) for name, x in loaded.unload().named_modules()} == kinds
    assert torch.equal(logits_of(model), plain)


def test_adapters_are_switched_scaled_and_unloaded(tmp_path):
    from peft.helpers import rescale_adapter_scale

    model, twin = tiny.with_twin(tiny.model_of("llama"))
    model.save_pretrained(tmp_path / "model")
    model, plain = tritonark.from_pretrained(tmp_path / "model"), logits_of(model)
    for seed, name in enumerate(("first", "second")):
        adapted(tiny.model_of("llama"), seed).save_pretrained(tmp_path / name)
        for each in (model, twin):
            each.load_adapter(tmp_path / name, name)
    seen = [plain]
    for name in ("first", "second"):
        model.set_adapter(name), twin.set_adapter(name)
        assert_alike(model, twin)
        assert all(relative_error(logits_of(model), earlier) > 0.01 for earlier in seen)
        seen.append(logits_of(model))
    with rescale_adapter_scale(model, 0.3), rescale_adapter_scale(twin, 0.3):
        assert_alike(model, twin)
    model.save_pretrained(tmp_path / "again")
    again = peft.PeftModel.from_pretrained(tritonark.from_pretrained(tmp_path / "model"), tmp_path / "again")
    assert_alike(again, twin)
    model.disable_adapters()
    assert torch.equal(logits_of(model), plain)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_training_follows_the_twins(checkpointing):
    def losses(model):
        model = adapted(model, target_modules="all-linear", init_lora_weights=True, bias="all").train()
        if checkpointing:
            model.gradient_checkpointing_enable()
        optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.1)
        for _ in range(5):
            (loss := model(tiny.tokens(), labels=tiny.tokens()).loss).backward()
            optimizer.step(), optimizer.zero_grad()
            yield loss.item()

    with torch.enable_grad():
        ours, theirs = (list(losses(model)) for model in tiny.with_twin(tiny.model_of("qwen2")))
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert ours[-1] < ours[0] - 0.1


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_quantizing_spares_an_adapter_that_is_attached(architecture, tmp_path):
    targets = {"target_modules": ["c_proj"] if architecture == "gpt2" else ["q_proj", "v_proj"]}
    floats = adapted(tiny.model_of(architecture), **targets, modules_to_save=["lm_head"])
    expected = peft.get_peft_model_state_dict(floats)
    model, twin = tiny.with_twin(floats)
    assert not [name for name in tiny.int4_layers(model) if "lora_" in name or "lm_head" in name]
    assert [name for name in tiny.int4_layers(model) if name.endswith("base_layer")]
    assert_alike(model, twin)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        tiny.safetensors.load_file(tmp_path / "adapter_model.safetensors"), expected, rtol=0, atol=0
    )
    with pytest.warns(UserWarning, match="rounded to 4 bits again"):
        merged = model.merge_and_unload()
    assert_alike(merged, tritonark.quantize_model(twin.merge_and_unload(), 32), 1e-4)


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
def test_merging_rounds_again_and_says_so(safe_merge, use_dora, tmp_path):
    model, twin = (adapted(each, use_dora=use_dora) for each in tiny.with_twin(tiny.model_of("llama")))
    with pytest.warns(UserWarning, match="rounded to 4 bits again"):
        merged = model.merge_and_unload(safe_merge=safe_merge)
    values = twin.merge_and_unload().model.layers[0].self_attn.q_proj.weight
    expected = tritonark.Int4Weight.quantize(values, 32).dequantize()
    assert relative_error(merged.model.layers[0].self_attn.q_proj.weight.dequantize(), expected) < 1e-5
    merged.save_pretrained(tmp_path)
    assert torch.equal(logits_of(tritonark.from_pretrained(tmp_path)), logits_of(merged))


@pytest.mark.parametrize("targets", [EXPERTS, {"target_modules": ["q_proj", "w1", "w2", "w3"]}], ids=["new", "old"])
def test_an_adapter_on_experts_is_refused_until_they_are_skipped(targets, tmp_path):
    floats = adapted(tiny.model_of("mixtral"), **targets)
    floats.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="must then stay in floats"):
        tritonark.quantize_model(floats)
    model = tritonark.quantize_model(tiny.model_of("mixtral"))
    modules, keys = [(x, type(x)) for x in model.modules()], list(model.state_dict())
    for attach in (peft.PeftModel.from_pretrained, type(model).load_adapter, lambda x, _: adapted(x, **targets)):
        with pytest.raises(ValueError, match="4-bit experts take no adapter"):
            attach(model, tmp_path)
        assert ([(x, type(x)) for x in model.modules()], list(model.state_dict())) == (modules, keys)
    assert adapted(model) is not None
    pair = tiny.with_twin(tiny.model_of("mixtral"), skip=["experts", "lm_head"])
    assert_alike(*(peft.PeftModel.from_pretrained(each, tmp_path) for each in pair))


def test_a_weight_is_no_target_parameter():
    with pytest.raises(ValueError, match="name its layer in target_modules"):
        adapted(tritonark.quantize_model(tiny.model_of("llama")), target_parameters=["k_proj.weight"])

"""Gloo ranks match one process. Two ranks use the default group; three, which must pass keys on, are a subgroup."""

import itertools
import json
import re

import pytest
import torch
import torch.distributed as dist

import tritonark
from tests.attention import oracle
from tests.linear import oracle as linear_oracle
from tests.processes import finish, run, start
from tritonark.distributed import ColumnParallelLinear, RowParallelLinear, ring_attention

pytest.importorskip("safetensors")

from safetensors.torch import load_file

from tests.distributed.rank import LINEARS, RINGS, linear_inputs, ring_inputs

pytestmark = pytest.mark.cpu_only
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"


def check_rings(ranks):
    for name, (qk_dtype, dtype, _, is_causal, *_) in RINGS.items():
        q, k, v = ring_inputs(name, len(ranks))
        out, lse = (torch.cat([each[key] for each in ranks], 2) for key in (name, f"{name} lse"))
        expected = oracle.attention(q, k, v, sm_scale=0.1, is_causal=is_causal)
        assert out.dtype == dtype
        oracle.assert_within_budget(out, expected.out, qk_dtype)
        oracle.assert_within_budget(lse, expected.lse, qk_dtype)
        if qk_dtype is None:
            oracle.assert_within_budget(out, tritonark.sageattn(q, k, v, "HND", is_causal, 0.1, qk_dtype=None), None)
        else:
            assert oracle.relative_error(out, expected.out) > oracle.BUDGET[qk_dtype] / 10, f"{name} is not quantized"


def check_linears(ranks):
    """Each is held to the bound that one process is, which allows one rounding to the input's dtype."""
    for case in LINEARS:
        x, truth, bias = linear_inputs(case[1])
        expected, allowed = linear_oracle.product(x, truth, truth.weight(), case[0])
        halves = zip(*(each[f"column {case}"].chunk(2, -1) for each in ranks), strict=True)
        outputs = [torch.cat([share for half in halves for share in half], -1)]
        outputs += [each[f"{kind} {case}"] for each in ranks for kind in ("row", "gathered")]
        for out in outputs:
            assert out.dtype == x.dtype
            linear_oracle.assert_tight(out, expected + bias, allowed + linear_oracle.FLOAT32_ERROR * bias.abs())
    for each in ranks:
        assert (each["cancelling"] == 15).all()


def check_errors(errors):
    expected = {
        "dtypes": r"ValueError: the dtype is \[torch.float32, torch.float16",
        "heads": r"ValueError: k's number of heads is \[1, 2",
        "causality": r"ValueError: is_causal is \[True, False",
        "lengths": r"ValueError: is_causal is True, but the ranks hold \[20, 19",
        "qk_dtype": "ValueError: qk_dtype is 'int2'",
        "group": r"TypeError: group is \[0, 1\]",
        "parts": "ValueError: .* parts is 7",
        "bias": r"ValueError: bias has shape .* must be \[120\]",
        "whole input": r"ValueError: x has shape \[2, 3, 384\]",
        **{f"{kind} backward": "RuntimeError: .* no backward pass" for kind in ("row", "gathered", "ring")},
    }
    for name, pattern in expected.items():
        assert re.match(pattern, errors.get(name, "no error")), name


@pytest.mark.parametrize("world_size, first", [(2, 0), (4, 1)])
def test_ranks_match_one_process(tmp_path, world_size, first):
    module = "tests.distributed.rank"
    finish(*[start("-m", module, tmp_path, rank, world_size, first) for rank in range(world_size)])
    ranks = [load_file(tmp_path / f"{rank}.safetensors") for rank in range(world_size - first)]
    check_rings(ranks)
    assert all(each["scores"] == 20 * (40 * len(ranks) + 1) for each in ranks), "a causal call's work is uneven"
    check_linears(ranks)
    for kind in () if first else ("row", "gathered"):
        assert all(torch.equal(each[f"compiled {kind}"], each[f"{kind} {LINEARS[0]}"]) for each in ranks)
    for rank in range(world_size - first):
        check_errors(json.loads((tmp_path / f"{rank}.json").read_text(encoding="utf-8")))


def test_tp_plan_shards_a_model_as_transformers_would(tmp_path):
    from tests.models import tiny

    models = {
        "qwen2": tritonark.quantize_model(tiny.model_of("qwen2"), 32, head_dtype="int8"),
        "tied": tritonark.quantize_model(tiny.model_of("llama", tie_word_embeddings=True, mlp_bias=True), 32),
        "tied head": tritonark.quantize_model(tiny.model_of("llama", tie_word_embeddings=True), 32, head_dtype="int8"),
        **{kind: tritonark.quantize_model(tiny.model_of(kind), 32) for kind in ("phi3", "mixtral")},
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    run(*TORCHRUN, "-m", "tests.distributed.model_rank", tmp_path)
    for (name, model), rank in itertools.product(models.items(), range(2)):
        results = load_file(tmp_path / name / f"rank{rank}.results")
        torch.testing.assert_close(results["logits"], tiny.logits_of(model), atol=1e-5, rtol=0)
        assert torch.equal(results["tokens"], model.generate(tiny.tokens(), max_new_tokens=4, do_sample=False))
        assert results["bytes"] <= tiny.held_bytes(model) * (0.99 if name in ("mixtral", "tied head") else 0.6)


def test_the_example_runs_under_torchrun():
    differences = dict(
        re.findall(r"(\w+) on 2 ranks differs from one by (\S+)", run(*TORCHRUN, "examples/two_devices.py"))
    )
    assert float(differences["mlp"]) <= oracle.BUDGET[None]
    assert float(differences["attention"]) <= oracle.BUDGET["int8"]


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", [ColumnParallelLinear, RowParallelLinear])
def test_parallel_layers_follow_autocast(one_rank, fallback, kind):
    x, truth, bias = linear_inputs(torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        ours, whole = (each(truth.weight(), bias)(x) for each in (kind, tritonark.nn.Int4Linear))
    assert ours.dtype == whole.dtype == torch.bfloat16
    assert oracle.relative_error(ours, whole.double()) < 2**-7


def test_a_ring_takes_a_cap_and_counts_sinks_once(one_rank, fallback):
    """A causal call merges two chunks, even on one rank."""
    qkv, options = oracle.random_qkv(41, 41), {"is_causal": True, "softcap": 2.0, "sinks": torch.tensor([1.0, 3.0])}
    out, lse = ring_attention(*qkv, return_lse=True, pv_dtype="int8", **options)
    expected = oracle.attention(*qkv, **options)
    oracle.assert_within_budget(out, expected.out, None)
    oracle.assert_within_budget(lse, expected.lse, None)
    with pytest.raises(ValueError, match="pv_dtype is 'fp8'"):
        ring_attention(*qkv, pv_dtype="fp8")


def test_a_missing_process_group_is_named():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ring_attention(*oracle.random_qkv(4, 4))

"""Each backend's candidates, the checks that admit them, and the shipped tables."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tritonark
from tests import devices
from tests.attention import oracle
from tests.autotune.calls import SHAPES, shape_of
from tests.kernels.gpu.models import GPUS
from tests.linear.oracle import Truth, check_linear
from tritonark import autotune
from tritonark.attention import _tuning
from tritonark.attention._shape import AttentionShape
from tritonark.autotune import _cache
from tritonark.autotune._ops import written
from tritonark.autotune._scratch import Draws
from tritonark.autotune._shape_files import read_shape
from tritonark.autotune._tune import trial_of
from tritonark.backends import _isa
from tritonark.kernels._space import DEFAULT, REFERENCE_TILE

pytestmark = pytest.mark.hardware
TABLES = list(_cache.tables().values())
DTYPES = st.sampled_from(["float32", "float16", "bfloat16"])


@st.composite
def attention_shapes(draw, longest=200):
    entry = {
        "op": "attention",
        "batch": draw(st.integers(1, 2)),
        "heads": 4,
        "kv_heads": draw(st.sampled_from([1, 4])),
        "seq": draw(st.integers(1, longest)),
        "kv_seq": draw(st.integers(1, longest)),
        "head_dim": draw(st.sampled_from([64, 40, 128])),
        "dtype": draw(DTYPES),
        "qk_dtype": draw(st.sampled_from(["int8", "int4"])),
        "causal": draw(st.booleans()),
        "causal_align": draw(st.sampled_from(["top_left", "bottom_right"])),
        "window": draw(st.sampled_from([None, None, 0, 30])),
    }
    masks = [{"mask": "keys"}, {"mask": "queries", "mask_dtype": "float16"}, {"mask": "heads"}]
    others = [{}, {"varlen": True}, {"block_size": 32}, {"qk_dtype": None}, {"smooth_k": False}]
    fp8 = [{"pv_dtype": "fp8"}] * devices.has_fp8()
    return shape_of(entry | draw(st.sampled_from(others + masks + fp8)))


@st.composite
def product_shapes(draw, most=150):
    numerics = {
        "tokens": draw(st.integers(1, most)),
        "dtype": draw(DTYPES),
        "scale_dtype": draw(DTYPES),
        "act_dtype": draw(st.sampled_from([None, "int8"])),
        "group_size": draw(st.sampled_from([32, 64, 128])),
        "act_order": draw(st.booleans()),
    }
    if draw(st.booleans()):
        return shape_of(SHAPES["moe"] | numerics | {"hidden": draw(st.sampled_from([128, 200]))})
    return shape_of(SHAPES["linear"] | numerics | {"in_features": draw(st.sampled_from([256, 1000]))})


def every_space():
    """And whether it can take the reference tile, which a GPU would unroll if it had no matrix units."""
    from tritonark.kernels.cpu._space import CpuSpace
    from tritonark.kernels.gpu._space import GpuSpace

    cpus = [(CpuSpace(isa), True) for isa in _isa.LEVELS.values()]
    return cpus + [(GpuSpace(gpu), gpu.matrix_units) for gpu in GPUS.values()]


def trial_for(shape, kernels):
    return trial_of(shape, kernels, kernels.space, torch.empty(0).device)


@pytest.mark.cpu_only
@given(st.one_of(attention_shapes(100_000), product_shapes(100_000)))
def test_every_backend_offers_what_its_kernels_take_and_the_reference_tile_first(shape):
    for space, takes_reference in every_space():
        candidates, bucket = space.candidates(shape), space.bucket(shape)
        for settings in candidates:
            space.check(shape.op, settings)
        assert DEFAULT in candidates[:2] or (shape.decodes and not space.compiles_configs)
        if shape.op == "attention" and not shape.decodes and takes_reference:
            assert candidates[0].items() >= REFERENCE_TILE.items() and candidates[0].get("stages", 2) == 2
        assert space.bucket(bucket) == bucket == shape_of(written(bucket))
        stand_in = space.stand_in(shape)
        assert all(0 < a <= b if type(a) is int and b else a == b for a, b in zip(stand_in, shape, strict=True))


@pytest.mark.cpu_only
def test_intel_keeps_the_tiles_that_spill_least_and_no_one_prescales_sooner_than_the_default():
    from tritonark.kernels.gpu._space import GpuSpace

    tiles = {
        (each.get("block_m"), each.get("block_n"))
        for each in GpuSpace(GPUS["bmg"]).candidates(shape_of(SHAPES["attention"]))
    }
    assert tiles >= {(256, 64), (256, 32), (128, 32)}
    for gpu, tokens, prescales in (("sm_90", 128, False), ("sm_90", 129, True), ("sm_80", 512, False)):
        candidates = GpuSpace(GPUS[gpu]).candidates(shape_of(SHAPES["linear"] | {"tokens": tokens}))
        assert any(each.get("prescale") for each in candidates) == prescales


@given(attention_shapes())
def test_a_scratch_call_has_the_key_of_its_shape(shape):
    assert AttentionShape.of(_tuning._call(shape, Draws(torch.empty(0).device))).bucket() in (
        shape.bucket(),
        shape._replace(mask="keys").bucket(),  # if it has one query
    )


@given(shape=st.one_of(attention_shapes(), product_shapes()), pick=st.integers(0, 99))
def test_the_checks_admit_right_kernels(shape, pick, kernels):
    trial, candidates = trial_for(shape, kernels), kernels.space.candidates(shape) or [DEFAULT]
    assert trial.is_right(DEFAULT)
    try:
        assert trial.is_right(candidates[pick % len(candidates)])
    except ValueError as error:
        assert "shared memory" in str(error)


FAULTS = {
    "one element": lambda out, before: out.view(-1)[-3].add_(0.5),
    "a scale": lambda out, before: out.mul_(1.15),
    "a row left unwritten": lambda out, before: out[..., -1, :].copy_(before[..., -1, :]),
}


def break_kernels(kernels, monkeypatch, fault):
    """All but the default are then wrong."""

    def spoiling(method):
        def spoiled(self, plan, call, settings, out, *others):
            before = plan.empty(*out.shape, dtype=out.dtype)
            plan.in_torch(torch.Tensor.copy_, before, out)
            method(self, plan, call, settings, out, *others)
            if settings:
                plan.in_torch(fault, out, before)

        return spoiled

    for name in ("attention", "linear", "moe"):
        monkeypatch.setattr(type(kernels), name, spoiling(getattr(type(kernels), name)))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("entry", [*SHAPES.values(), SHAPES["attention"] | {"qk_dtype": "int4"}], ids=str)
def test_the_checks_catch_wrong_kernels(entry, fault, kernels, monkeypatch):
    trial = trial_for(shape_of(entry), kernels)
    break_kernels(kernels, monkeypatch, FAULTS[fault])
    assert trial.is_right(DEFAULT) and not trial.is_right({"block_m": 64})


def test_a_real_search_counts_wrong_candidates_and_picks_none(kernels, monkeypatch):
    break_kernels(kernels, monkeypatch, FAULTS["one element"])
    [result] = autotune.warmup(SHAPES["linear"], torch.empty(0).device)
    assert result.config == {} and result.measured["timed"] == 1 and len(result.measured["wrong"]) >= 5


@pytest.mark.parametrize("act_dtype", [None, "int8"])
@pytest.mark.parametrize("tokens", [3, 70])
def test_groups_of_32_with_very_different_scales_under_every_candidate(tokens, act_dtype, kernels):
    truth, x = Truth.random(300, 1056, group_size=32, spread=2.0), torch.randn(tokens, 1056).half() / 64
    entry = {"tokens": tokens, "in_features": 1056, "out_features": 300, "group_size": 32, "act_dtype": act_dtype}
    for settings in kernels.space.candidates(shape_of(SHAPES["linear"] | entry)):
        check_linear(x, truth, act_dtype, config=settings)


@pytest.mark.parametrize("queries", [3, 300])
def test_every_candidate_attends_within_budget(queries, kernels):
    q, k, v = oracle.random_qkv(queries, 700, dtype=torch.float16)
    options = {"is_causal": True, "causal_align": "bottom_right"}
    expected = oracle.attention(q, k, v, **options).out
    for settings in kernels.space.candidates(shape_of(SHAPES["attention"] | {"seq": queries, "kv_seq": 700})) or [{}]:
        out = tritonark.sageattn(q, k, v, config=settings, **options)
        oracle.assert_within_budget(out, expected, "int8" if queries > 16 else None)


@pytest.mark.cpu_only
def test_shipped_entries_are_buckets_with_valid_configs_and_say_where_they_were_measured():
    assert {entry.machine.backend for entry in TABLES} == {"triton-cpu", "triton-cuda"}
    spaces = {space.machine().backend: space for space, _ in every_space()}
    for entry in TABLES:
        space, [shape] = spaces[entry.machine.backend], read_shape(entry.shape, torch.device("cpu"))
        space.check(shape.op, entry.config)
        assert written(space.bucket(shape)) == entry.shape and not getattr(shape, "block_size", None)
        assert entry.machine.device and entry.measured["date"] and entry.measured["microseconds"] > 0


def test_shipped_configs_are_right_at_the_far_end_of_their_buckets(kernels):
    """On smaller tensors, and once for each config and kind of call."""
    small = {
        "batch": 1,
        "heads": 2,
        "kv_heads": 2,
        "out_features": 264,
        "in_features": 1152,
        "experts": 8,
        "hidden": 256,
    }
    kinds = {}
    for entry in TABLES:
        if entry.machine.backend == kernels.space.machine().backend and entry.config:
            sizes = {name: min(size, small.get(name, 512)) for name, size in entry.shape.items() if type(size) is int}
            lengths = {name: sizes[name] // 2 + 1 for name in ("seq", "kv_seq", "tokens") if name in sizes}
            kind = (entry.shape["op"], *map(entry.shape.get, ("dtype", "qk_dtype", "act_dtype", "head_dim")))
            config = {name: value for name, value in entry.config.items() if name not in ("splits", "decode_programs")}
            kinds[kind, frozenset(config.items())] = entry.shape | sizes | lengths, entry.config
    if not kinds or (devices.NAME == "cuda" and torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("no table is for this device")
    assert [case for case in kinds.values() if not trial_for(shape_of(case[0]), kernels).is_right(case[1])] == []

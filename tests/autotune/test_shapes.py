"""Shapes as people type them and as runs record them."""

import json
import multiprocessing

import numpy as np
import pytest
import torch

import tritonark
from tests.autotune.calls import SHAPES, call_of, shape_of
from tritonark import autotune
from tritonark.autotune import _policy
from tritonark.autotune._shape_files import entries_in, read_shapes

pytestmark = pytest.mark.cpu_only
CPU = torch.device("cpu")
TYPED = '[\n{"op": "attention", "heads": 2, "seq": 100, "head_dim": 64, "dtype": "float16"}\n]\n'


def read(path):
    return read_shapes(entries_in(path), CPU, path.name)


@pytest.mark.parametrize(
    "content",
    [
        TYPED.encode("utf-8-sig"),
        TYPED.replace("\n", "\r\n").encode("utf-16"),
        TYPED.replace("float16", "fp16").encode(),
        TYPED.replace("float16", " Torch.Half").replace("head_dim", "Head-Dim").replace('"op"', '"OP"').encode(),
        TYPED.replace("100", '"100"').replace("64", "64.0").encode(),
        TYPED.strip("[]\n").encode(),
        f'{{"shapes": {TYPED}}}'.encode(),
        f'{{"format": "tritonark-shapes", "version": 1, "shapes": {TYPED}}}'.encode(),
    ],
)
def test_spellings_mean_the_same(content, tmp_path):
    (tmp_path / "shapes.json").write_bytes(content)
    assert read(tmp_path / "shapes.json") == [shape_of(SHAPES["attention"])]


def test_lists_stand_for_every_combination():
    entry = {**SHAPES["linear"], "tokens": (1, np.int64(8)), "dtype": [torch.bfloat16, "fp32"], "group_size": [-1, 256]}
    assert [(shape.tokens, shape.dtype, shape.group_size) for shape in read_shapes([entry], CPU, "")] == [
        (tokens, dtype, 128) for tokens in (1, 8) for dtype in ("bfloat16", "float32")
    ]


@pytest.mark.parametrize(
    ("op", "change", "message"),
    [
        ("attention", {"op": "atention"}, "there is no op 'atention'; did you mean 'attention'?"),
        ("attention", {"headdim": 1}, "there is no field 'headdim'; did you mean 'head_dim'?"),
        ("attention", {"seq_len": 1}, "seq is given twice"),
        ("attention", {"dtype": "float64"}, "dtype is 'float64'; it must be float32, float16 or bfloat16"),
        ("attention", {"head_dim": 577}, "head_dim is 577; it must be a whole number from 1 to 576"),
        *(("attention", {"seq": bad}, "seq is .*whole number") for bad in (0, 1.5, "1.000", True, None, [], [[1]], {})),
        ("attention", {"kv_heads": 3}, "heads is 2; it must be a multiple of kv_heads, 3"),
        ("attention", {"causal": "perhaps"}, "causal is 'perhaps'; it must be true or false"),
        ("attention", {"pv_dtype": "fp8"}, "no FP8 kernel for cpu"),
        ("attention", {"varlen": True, "mask": "keys"}, "varlen takes neither"),
        ("linear", {"group_size": 48}, "group_size is 48; it must be 32, 64"),
        ("linear", {"tokens": list(range(1, 200)), "in_features": list(range(1, 200))}, "its lists make 39601 shapes"),
        ("linear", {"op": "moe"}, "there is no field 'in_features'"),
    ],
)
def test_a_mistake_names_its_entry_before_any_work(op, change, message, tmp_path, cache):
    (tmp_path / "shapes.json").write_text(json.dumps([SHAPES["moe"], {**SHAPES[op], **change}]))
    with pytest.raises(ValueError, match=f"shapes.json, entry 2: .*{message}"):
        autotune.warmup(tmp_path / "shapes.json")
    assert not cache.exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        (TYPED.replace("}", ",}"), "not valid JSON: .* line 2"),
        (TYPED.replace('"heads"', '"seq"'), "'seq' is given twice in the entry that begins"),
        ('[{"op": "linear", "tokens": 1}]', "entry 1: it lacks in_features and out_features"),
        ('[{"tokens": 1}]', 'entry 1: it must have one "op"'),
        ("[4096]", "entry 1: it must be an object"),
        ('{"version": 2, "shapes": []}', "has version 2, and this release reads 1"),
        ('{"format": "tritonark-tuning", "version": 1, "entries": []}', "is not a tritonark-shapes file"),
    ],
)
def test_a_bad_file_is_named(text, message, tmp_path):
    (tmp_path / "shapes.json").write_text(text)
    with pytest.raises(ValueError, match=f"shapes.json.*{message}"):
        autotune.warmup(str(tmp_path / "shapes.json"))


def test_record_keeps_the_largest_of_each_bucket_and_adds_to_its_file(tmp_path):
    path, linear = tmp_path / "shapes.json", call_of("linear")
    linear()  # a call that is warm already is recorded too
    with autotune.record(path):
        linear()
        for length in (90, 100, 70):
            call_of("attention", length)()
        call_of("moe")(config={"block_m": 64})
    with pytest.raises(ZeroDivisionError), autotune.record(path):
        linear()
        call_of("moe")()
        _ = 1 / 0
    call_of("linear", 3)()
    assert read(path) == [shape_of(SHAPES[op]) for op in ("linear", "attention", "moe")]
    assert len(entries_in(path)) == 3


def test_record_describes_each_kind_of_attention(tmp_path):
    q, k, v = call_of("attention").arguments
    offsets, packed = torch.tensor([0, 30, 100]), q[0].transpose(0, 1)
    with autotune.record(tmp_path / "shapes.json"):
        tritonark.sageattn(q[:, :, :3], k[:, :1], v[:, :1], is_causal=True, causal_align="top_left", window_size=(9, 0))
        tritonark.sageattn(q, k, v, attn_mask=torch.ones(1, 1, 1, 100, dtype=torch.bool), smooth_k=False)
        tritonark.sageattn_varlen(packed, packed, packed, offsets, offsets, 70, 70)
        integers = tritonark.quantize_qk(q, k, "int4", block_size=32)
        tritonark.sage_s4(*integers[:2], v, *integers[2:], block_size=32)
    changes = [
        {"seq": 3, "kv_seq": 100, "kv_heads": 1, "causal": True, "causal_align": "top_left", "window": 9},
        {"mask": "keys", "smooth_k": False},
        {"varlen": True, "batch": 2, "seq": 70},
        {"qk_dtype": "int4", "block_size": 32},
    ]
    assert read(tmp_path / "shapes.json") == [shape_of(SHAPES["attention"] | change) for change in changes]


def test_record_fails_before_the_run_and_overwrites_no_other_file(tmp_path):
    for text in ("my notes", '{"name": "mine"}', "[1, 2]"):
        (tmp_path / "mine.json").write_text(text)
        with pytest.raises(ValueError, match=r"mine\.json"), autotune.record(tmp_path / "mine.json"):
            pytest.fail("the run began")
        assert (tmp_path / "mine.json").read_text() == text
    with pytest.raises(FileNotFoundError), autotune.record(tmp_path / "missing" / "shapes.json"):
        pytest.fail("the run began")


def test_record_keeps_what_a_person_wrote(tmp_path):
    path = tmp_path / "shapes.json"
    path.write_text(f'{{"comment": "mine", "shapes": {TYPED}}}')
    path.chmod(0o600)
    with autotune.record(path):
        call_of("linear")()
    document = json.loads(path.read_text())
    assert document["comment"] == "mine" and document["shapes"][0] == json.loads(TYPED)[0] and len(read(path)) == 2
    assert path.stat().st_mode & 0o777 == 0o600


def record_one(path, tokens, barrier):
    with autotune.record(path):
        _policy.recorders[0](shape_of(SHAPES["linear"] | {"tokens": tokens}))
        barrier.wait()


def test_ranks_that_record_to_one_file_lose_nothing(tmp_path):
    context, path = multiprocessing.get_context("fork"), tmp_path / "shapes.json"
    barrier = context.Barrier(6, timeout=60)
    ranks = [context.Process(target=record_one, args=(path, 1 << rank, barrier)) for rank in range(6)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert sorted(shape.tokens for shape in read(path)) == [1, 2, 4, 8, 16, 32]

"""Which config a call gets, and when it may search."""

import threading
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import tritonark
from tests import devices
from tests.autotune.calls import SHAPES, call_of, configs_used, entry_for
from tritonark import autotune
from tritonark.autotune import _cache, _policy
from tritonark.kernels._space import UnfitConfigError

pytestmark = pytest.mark.hardware
every_op = pytest.mark.parametrize("op", SHAPES)
OURS, SHIPPED, EXPLICIT = {"block_n": 32}, {"block_n": 64}, {"block_m": 64}


def ship(monkeypatch, entry):
    table = {_cache._digest(entry.shape, entry.machine._replace(source="")): entry}
    monkeypatch.setattr(_cache, "tables", lambda: table)
    _policy.forget_lookups()


@every_op
def test_the_order_is_explicit_cache_shipped_default(op, monkeypatch, searches):
    call = call_of(op)
    with configs_used() as used:
        call()
        ship(monkeypatch, entry_for(op, SHIPPED, source="of the release"))
        call()
        _cache.store(entry_for(op, OURS))
        call()
        call(config=EXPLICIT)
    assert used == [{}, SHIPPED, OURS, EXPLICIT] and not searches


@every_op
def test_a_hit_reads_no_file_and_serves_its_whole_bucket(op):
    _cache.store(entry_for(op, OURS))
    lengths = (65, 128, 129) if op == "attention" else (17, 32, 33)
    with configs_used() as used, mock.patch.object(_cache, "load", wraps=_cache.load) as load:
        for length in (None, None, *lengths[:2]):
            call_of(op, length)()
        assert load.call_count == 1
        call_of(op, lengths[2])()
    assert used == [OURS] * 4 + [{}]


@pytest.mark.parametrize("change", [{"device": "other"}, {"threads": 99}, {"triton": "0"}, {"source": "older"}])
def test_an_entry_for_anything_else_is_kept_but_not_used(change, monkeypatch):
    _cache.store(entry_for("linear", OURS, **change))
    with configs_used() as used:
        call_of("linear")()
    assert used == [{}] and len(_cache.our_files()) == 1
    monkeypatch.setenv("TRITONARK_AUTOTUNE", "strict")
    [(name, value)] = change.items()
    with pytest.raises(autotune.NotTunedError, match=f"The nearest entry has {name} {value!r}, not "):
        call_of("linear")()


@pytest.mark.cpu_only
def test_threads_and_the_instruction_set_are_in_the_key(monkeypatch):
    _cache.store(entry_for("linear", OURS))
    call, threads = call_of("linear"), torch.get_num_threads()
    with configs_used() as used:
        call()
        torch.set_num_threads(threads + 1)
        try:
            call()
        finally:
            torch.set_num_threads(threads)
        call()
        best = tritonark.backend_for("cpu").isa
        monkeypatch.setenv("TRITONARK_CPU_ISA", "portable")
        call()
    assert used == [OURS, {}, OURS, OURS if best == "portable" else {}]


@every_op
@pytest.mark.parametrize("how", ["context", "variable"])
def test_tuning_searches_once_and_leaves_the_users_state_alone(op, how, searches, monkeypatch):
    call = call_of(op)
    tensors = [x for x in call.arguments if isinstance(x, torch.Tensor)]
    before, state = [x.clone() for x in tensors], torch.get_rng_state()
    call()
    monkeypatch.setenv("TRITONARK_AUTOTUNE", " On " if how == "variable" else "strict")
    with autotune.tuning() if how == "context" else mock.MagicMock(), torch.inference_mode():
        first, second = call(), call()
    assert len(searches) == 1 and torch.equal(first, second) and torch.equal(first, call(config=searches[0].winner))
    assert all(map(torch.equal, tensors, before)) and torch.equal(state, torch.get_rng_state())
    assert [entry.config for _, entry in _cache.cached()] == [searches[0].winner]


@every_op
def test_strict_names_the_miss_and_lets_the_rest_through(op, monkeypatch):
    call = call_of(op)
    call()
    monkeypatch.setenv("TRITONARK_AUTOTUNE", "strict")
    with pytest.raises(autotune.NotTunedError, match=rf'no config for {{"op": "{op}".*`tritonark warmup file`'):
        call()
    assert call(config=EXPLICIT).isfinite().all()
    _cache.store(entry_for(op, OURS))
    assert call().isfinite().all()


def test_strict_allows_calls_with_nothing_to_tune(monkeypatch):
    monkeypatch.setenv("TRITONARK_AUTOTUNE", "strict")
    x, weight = call_of("linear").arguments
    assert tritonark.w4a16_linear(x[:0], weight).shape == (0, 96)
    q, k, v = call_of("attention").arguments
    assert not tritonark.sageattn(q, k[:, :, :0], v[:, :, :0]).any()
    if not devices.is_gpu():
        assert tritonark.sageattn(q[:, :, :1], k, v).isfinite().all()


def test_bad_settings_are_named(monkeypatch):
    monkeypatch.setenv("TRITONARK_AUTOTUNE", "1")
    with pytest.raises(ValueError, match="TRITONARK_AUTOTUNE is '1'; unset it or use one of off, on, strict"):
        call_of("linear")()
    for budget, error in ((0, ValueError), (float("nan"), ValueError), ("9", TypeError)):
        with pytest.raises(error, match="budget is"):
            autotune.tuning(budget=budget)


@every_op
def test_a_config_that_the_kernels_do_not_take_is_a_warned_miss(op):
    _cache.store(entry_for(op, {"block_n": 7}))
    with configs_used() as used, pytest.warns(RuntimeWarning, match=r"ignoring .*config\['block_n'\] is 7"):
        call_of(op)()
    assert used == [{}]


def test_a_tuned_config_that_does_not_fit_gives_way_to_the_default(kernels, monkeypatch):
    _cache.store(entry_for("attention", OURS))
    attention, call = type(kernels).attention, call_of("attention")

    def cramped(self, plan, call, settings, out, lse):
        if settings:
            raise UnfitConfigError("too large")
        attention(self, plan, call, settings, out, lse)

    monkeypatch.setattr(type(kernels), "attention", cramped)
    with pytest.warns(RuntimeWarning, match="default in place of the tuned config.*too large") as caught:
        assert torch.equal(call(), call())
    assert len(caught) == 1
    with pytest.raises(ValueError, match="too large"):
        call(config=OURS)


def test_no_room_for_scratch_tensors_costs_only_the_tuning():
    with (
        mock.patch("tritonark.linear._tuning.cold_copies", side_effect=torch.OutOfMemoryError),
        autotune.tuning(),
        pytest.warns(RuntimeWarning, match="has no room"),
    ):
        assert call_of("linear")().isfinite().all()


@every_op
def test_tracing_never_searches_and_a_compiled_call_does_when_it_runs(op, searches):
    call = call_of(op)
    with autotune.tuning():
        make_fx(lambda: call())()
        assert not searches
        torch.compiler.reset()
        with configs_used() as used:
            torch.compile(lambda: call(), fullgraph=True, backend="aot_eager")()
    assert len(searches) == 1 and used[-1] == searches[0].winner


@every_op
@pytest.mark.gpu_only
def test_graph_capture_never_searches(op, searches):
    if devices.NAME != "cuda":
        pytest.skip("needs CUDA graphs")
    call, graph = call_of(op), torch.cuda.CUDAGraph()
    expected = call()
    with autotune.tuning():
        with torch.cuda.graph(graph):
            out = call()
        graph.replay()
        assert torch.equal(out, expected) and not searches
        call()
    assert len(searches) == 1


def test_threads_that_miss_together_search_once(searches):
    call, results = call_of("linear"), []
    with autotune.tuning():
        count = torch.get_num_threads()
        threads = [
            threading.Thread(target=lambda: (torch.set_num_threads(count), results.append(call()))) for _ in "1234"
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(results) == 4 and len(searches) == 1 and all(torch.equal(results[0], each) for each in results)


def test_the_fallback_has_nothing_to_tune(fallback, searches, monkeypatch):
    monkeypatch.setenv("TRITONARK_AUTOTUNE", "on")
    assert call_of("moe")().isfinite().all() and not searches

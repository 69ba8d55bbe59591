from types import SimpleNamespace

import pytest

from tests import devices
from tritonark.autotune import _cache, _search, _tune


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty folder, and no shipped tables."""
    monkeypatch.setenv("TRITONARK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(_cache, "tables", dict)
    return tmp_path / "cache"


@pytest.fixture
def kernels(device):
    return devices.kernels()


@pytest.fixture
def searches(monkeypatch):
    """Lists the searches. Each tries three candidates, of which the last wins."""
    made = []

    def search(trial, candidates, *_):
        assert all(map(trial.is_right, candidates[:3]))
        made.append(SimpleNamespace(winner=candidates[2]))
        return _search.Outcome(candidates[2], 1e-3, 2e-3, 3, [], [], len(candidates) - 3)

    monkeypatch.setattr(_tune, "search", search)
    return made

"""A release of another library that lacks what we build on must still import."""

import importlib
import sys

import pytest

from tritonark.integrations import _on_import


@pytest.mark.parametrize("error", [ImportError, AttributeError, TypeError])
def test_an_integration_that_fails_leaves_its_library_alone(monkeypatch, error):
    def fail(name):
        raise error(name)

    monkeypatch.setattr(importlib, "import_module", fail)
    _on_import._integrate("transformers", None)


def test_only_what_a_release_has_is_wrapped(tmp_path, monkeypatch):
    (tmp_path / "another_release.py").write_text("def present():\n    return 1\n", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("absent", "Absent.method", "present"):
        _on_import.wrap_on_import("another_release", name, lambda function, *_: function() + 1)
    assert importlib.import_module("another_release").present() == 2
    del sys.modules["another_release"]

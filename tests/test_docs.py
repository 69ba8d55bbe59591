"""The manual's examples run, and its links lead somewhere."""

import os
import re
import runpy

import pytest

from bench import models
from tests import devices
from tests.manual import blocks_of
from tests.processes import ROOT

PAGES = [page.relative_to(ROOT).as_posix() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]]


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Runs blocks as one program, and gives its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITONARK_CACHE_DIR", str(tmp_path))

    def run(*blocks):
        (tmp_path / "example.py").write_text("\n".join(blocks), encoding="utf-8")
        return runpy.run_path(str(tmp_path / "example.py"))

    return run


@pytest.mark.cpu_only
@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)))
def test_examples_run(page, run_example):
    if "HuggingFaceTB" in "".join(blocks_of(page)) and not (os.environ.get("CI") or models._hub_answers()):
        pytest.skip("its model cannot be downloaded")
    assert run_example(*blocks_of(page))["out"].isfinite().all()


@pytest.mark.gpu_only
@pytest.mark.hardware
def test_the_engines_graph_takes_the_next_token(run_example):
    if devices.NAME != "cuda":
        pytest.skip("the example captures a CUDA graph")
    [engine], [graph] = blocks_of("docs/engine.md"), blocks_of("docs/engine.md", "py")
    with devices.unobserved():
        names = run_example(
            engine.replace('"cpu", torch.float32', '"cuda", torch.float16'), graph, "again = decode(x, slot, seqlens)"
        )
    assert names["out"].is_cuda and names["out"].isfinite().all() and names["out"].equal(names["again"])


def test_links_lead_to_pages():
    for page in map(ROOT.joinpath, PAGES):
        prose = re.sub(r"`[^`\n]+`", "", page.read_text(encoding="utf-8"))
        for target in re.findall(r"\]\(([\w./-]+)[#)]", prose):
            assert (page.parent / target).is_file(), f"{page.name} links to {target}"

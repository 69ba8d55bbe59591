"""The manual's examples run, and its links lead somewhere."""

import os
import re
import runpy
from pathlib import Path

import pytest

from bench import models

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[1]
PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITONARK_CACHE_DIR", str(tmp_path))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    (tmp_path / "example.py").write_text("\n".join(blocks), encoding="utf-8")
    if "HuggingFaceTB" in "".join(blocks) and not (os.environ.get("CI") or models._hub_answers()):
        pytest.skip("its model cannot be downloaded")
    assert runpy.run_path(str(tmp_path / "example.py"))["out"].isfinite().all()


def test_links_lead_to_pages():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"`[^`\n]+`", "", page.read_text(encoding="utf-8"))
        for target in re.findall(r"\]\(([\w./-]+)[#)]", prose):
            assert (page.parent / target).is_file(), f"{page.name} links to {target}"

"""Reads the manual's programs."""

import re

from tests.processes import ROOT


def blocks_of(page, fence="python"):
    """A page's `python` blocks make one program that runs on any CPU. Its `py` blocks need more than that."""
    return re.findall(rf"```{fence}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)

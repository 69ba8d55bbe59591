"""Notices when a loader fills a state dict in place, as `torch.distributed.checkpoint.load` does.

That changes a float module, whose state dict shares its memory. A weight's saved form is a copy, so its module must
look whether the copy was filled.
"""

from __future__ import annotations

import torch


class Loan:
    """One weight's tensors in a state dict that is in other hands."""

    def __init__(self, name: str, state: dict[str, torch.Tensor]) -> None:
        self.name = name
        self.state = {key: x.detach() for key, x in state.items()}  # other objects, with the same count of writes
        self._seen = self._writes()

    def _writes(self) -> list[int]:
        return [x._version for x in self.state.values()]

    def was_filled(self) -> bool:
        """Since it last was. Only a loader writes to every tensor: other changes stay in the copy."""
        writes = self._writes()
        if filled := all(map(int.__ne__, writes, self._seen)):
            self._seen = writes
        return filled

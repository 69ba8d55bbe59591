"""Takes many batches through a model together, one block of layers at a time.

Nothing is assumed of how the model calls its blocks. Each batch has a thread, which waits at the end of a block until
all have passed it. Only one thread runs at a time, and always in the same order.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch.nn import Module


class _AbandonedError(BaseException):
    """Ends a batch's thread. Models do not catch it."""


class _Pass(threading.Thread):
    def __init__(self, function: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self._function, self._go, self._stopped = function, threading.Semaphore(0), threading.Semaphore(0)
        self._threads = torch.get_num_threads()
        self.block: Module | None = None  # at whose end it waits
        self.error: BaseException | None = None
        self.is_over = self.is_abandoned = False

    def run(self) -> None:
        try:
            self._wait_for_turn()
            torch.set_num_threads(self._threads)
            with torch.no_grad():
                self._function()
        except BaseException as error:
            self.error = error
        self.block, self.is_over = None, True
        self._stopped.release()

    def _wait_for_turn(self) -> None:
        self._go.acquire()
        if self.is_abandoned:
            raise _AbandonedError

    def pause(self, block: Module) -> None:
        self.block = block
        self._stopped.release()
        self._wait_for_turn()

    def advance(self) -> None:
        """To the end of the next block."""
        self._go.release()
        self._stopped.acquire()
        if self.error is not None:
            raise self.error

    def abandon(self) -> None:
        self.is_abandoned = True
        self._go.release()
        self.join()


def _pause(block: Module, *_: Any) -> None:
    if isinstance(thread := threading.current_thread(), _Pass):
        thread.pause(block)


def passed_blocks(calls: Sequence[Callable[[], object]], blocks: Sequence[Module]) -> Generator[Module, None, None]:
    """Runs `calls`, and yields each block once every one has left it, or ended. A block that none uses comes last."""
    with contextlib.ExitStack() as stack:
        waiting = {block: stack.enter_context(block.register_forward_hook(_pause)) for block in blocks}
        passes = [_Pass(call) for call in calls]
        for each in passes:
            each.start()
            stack.callback(each.abandon)
        while waiting:
            for each in passes:
                if not each.is_over and each.block not in waiting:
                    each.advance()
            reached = {each.block for each in passes}
            block = next((block for block in waiting if block in reached), next(iter(waiting)))
            waiting.pop(block).remove()
            yield block

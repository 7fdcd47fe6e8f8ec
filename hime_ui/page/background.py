"""Slow work on its own thread, so that the page can show progress and a visitor can walk away from it.

Gradio may run a generator's steps on different threads and never stops a running one, so no lock or torch mode
is held across a `yield`: the work keeps its thread, and stops at its next report once nobody listens.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from typing import Any

import torch

from hime_core.common.errors import HimeError, explained
from hime_core.common.progress import listening
from hime_ui.page.clients import Client
from hime_ui.page.turns import FairQueue

_REFRESH_SECONDS = 0.15
_WAITING = "Waiting for your turn"

# A job of minutes has a queue of its own, and shares the model with short jobs a batch at a time.
SHORT_JOBS = FairQueue()
# Two threads that use Apple's GPU at once abort the process.
LONG_JOBS = SHORT_JOBS if torch.backends.mps.is_available() else FairQueue()


class Stopped(BaseException):
    """The work was cancelled. Not an Exception, so that no library's handler swallows it."""


class Job[T]:
    """Runs `work` when its client's turn in `queue` comes. Iterate to follow it, then take `result()`."""

    def __init__(
        self, work: Callable[[], T], wanted: Callable[[], bool] = lambda: True, queue: FairQueue | None = SHORT_JOBS
    ) -> None:
        self.partial: Any = None
        self.message, self._wanted, self._closed = "Starting", wanted, False
        self._client = Client.current() if queue else Client()
        self._future: Future[T] = Future()
        turn = queue.turn(self._client.identity, lambda: self._report(_WAITING)) if queue else nullcontext()
        # The context tells ZeroGPU whose quota to use.
        threading.Thread(target=copy_context().run, args=(self._run, work, turn), daemon=True).start()

    def _report(self, message: str, partial: Any = None) -> None:
        """Hears the work, whose thread it stops if the result is no longer wanted."""
        if self._closed or not self._wanted() or self._client.has_gone():
            raise Stopped
        self.message = message or self.message
        if partial is not None:
            self.partial = partial

    def __iter__(self) -> Iterator[str]:
        """A status line until the work ends: less often as it goes on, since each takes processor time from it."""
        started, pause = time.monotonic(), _REFRESH_SECONDS
        try:
            while not wait([self._future], pause).done:
                elapsed = time.monotonic() - started
                pause = min(1, _REFRESH_SECONDS + elapsed / (2 if self.message == _WAITING else 20))
                yield f"{self.message} ({elapsed:.0f} s)"
        finally:
            self._closed = True

    def result(self) -> T:
        """Raises HimeError for whatever a visitor should be told in a line, cancelling included."""
        try:
            return self._future.result()
        except Stopped:
            raise HimeError("Stopped.") from None
        except Exception as error:
            if (line := explained(error)) is None:
                raise
            raise HimeError(line) from error

    def _run(self, work: Callable[[], T], turn: AbstractContextManager[None]) -> None:
        try:
            with turn, listening(self._report):
                self._report("Starting")
                self._future.set_result(work())
        except BaseException as error:
            self._future.set_exception(error)

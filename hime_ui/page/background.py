"""Slow work on its own thread, so that the page can show progress and a visitor can walk away from it.

Gradio may run a generator's steps on different threads and never stops a running one, so no lock or torch mode
is held across a `yield`: the work keeps its thread, and stops at its next report once nobody wants it.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from contextvars import copy_context
from typing import Any

import torch

from hime_core.common.errors import HimeError, explained
from hime_core.common.progress import Progress, listening
from hime_core.models.hardware import return_freed_memory
from hime_ui.page.clients import Client
from hime_ui.page.turns import FairQueue

_ENOUGH_TO_ESTIMATE = 0.03  # of a job

# A job of minutes has a queue of its own, and shares the model with short jobs a batch at a time.
SHORT_JOBS = FairQueue()
# Two threads that use Apple's GPU at once abort the process.
LONG_JOBS = SHORT_JOBS if torch.backends.mps.is_available() else FairQueue()


class Stopped(BaseException):
    """The work was cancelled. Not an Exception, so that no library's handler swallows it."""


class Job[T]:
    """Runs `work` when its client's turn in `queue` comes. By default it is wanted until that client hangs up."""

    def __init__(
        self, work: Callable[[], T], wanted: Callable[[], bool] | None = None, queue: FairQueue | None = SHORT_JOBS
    ) -> None:
        client = Client.current() if queue else Client()
        self.progress, self.future = Progress("Starting"), Future[T]()
        self._wanted, self._stopped = wanted or (lambda: not client.has_gone()), False
        self._began = self._advanced = time.monotonic()  # when its measured part began, and when it last moved on
        turn = queue.turn(client.identity, lambda: self._hear(Progress("Waiting for your turn"))) if queue else None
        # The context tells ZeroGPU whose quota to use.
        threading.Thread(target=copy_context().run, args=(self._run, work, turn or nullcontext()), daemon=True).start()

    def stop(self) -> None:
        self._stopped = True

    @property
    def seconds_left(self) -> float | None:
        """At the pace so far. None where that is not yet known, or has proved too quick."""
        if (done := self.progress.fraction or 0) < _ENOUGH_TO_ESTIMATE:
            return None
        left = (self._advanced - self._began) / done - (time.monotonic() - self._began)
        return left if left > 0 else None

    def result(self) -> T:
        """Waits for it. Raises HimeError for whatever a visitor should be told in a line, stopping included."""
        try:
            return self.future.result()
        except Stopped:
            raise HimeError("Stopped, since nobody was waiting for it.") from None
        except Exception as error:
            if (line := explained(error)) is None:
                raise
            raise HimeError(line) from error

    def _hear(self, new: Progress) -> None:
        """Runs on the work's thread, which it stops if the result is no longer wanted."""
        if self._stopped or not self._wanted():
            raise Stopped
        old = self.progress
        if old.fraction is None:
            self._began = time.monotonic()
        if new.fraction != old.fraction:
            self._advanced = time.monotonic()
        so_far: Any = old.so_far if new.so_far is None else new.so_far
        self.progress = Progress(new.message or old.message, so_far, new.fraction)

    def _run(self, work: Callable[[], T], turn: AbstractContextManager[None]) -> None:
        try:
            with turn, listening(self._hear):
                self._hear(Progress("Starting"))
                self.future.set_result(work())
        except BaseException as error:
            self.future.set_exception(error)
        return_freed_memory()

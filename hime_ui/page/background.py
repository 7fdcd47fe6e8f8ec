"""Slow work on its own thread, so that the page can show progress and a visitor can walk away from it.

Gradio may run a generator's steps on different threads and never stops a running one, so no lock or torch mode
is held across a `yield`: the work keeps its thread, and stops at its next report once nobody listens.
"""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextvars import copy_context
from typing import Any

from hime_core.errors import HimeError, explained
from hime_core.progress import listening

_REFRESH_SECONDS = 0.15
_ABANDONED_SECONDS = 30


class Stopped(BaseException):
    """The work was cancelled. Not an Exception, so that no library's handler swallows it."""


class Job[T]:
    """Runs `work`. Iterate to follow it, then take `result()`."""

    def __init__(self, work: Callable[[], T], wanted: Callable[[], bool] = lambda: True) -> None:
        self.partial: Any = None
        self.message, self._wanted, self._closed = "Starting", wanted, False
        self._started = self._watched = time.monotonic()
        self._future: Future[T] = Future()
        # The context tells ZeroGPU whose quota to use.
        threading.Thread(target=copy_context().run, args=(self._run, work), daemon=True).start()

    def _report(self, message: str, partial: Any) -> None:
        """Hears the work, whose thread it stops if the result is no longer wanted."""
        if self._closed or not self._wanted() or time.monotonic() - self._watched > _ABANDONED_SECONDS:
            raise Stopped
        self.message = message
        if partial is not None:
            self.partial = partial

    def __iter__(self) -> Iterator[str]:
        """A status line until the work ends: less often as it goes on, since each takes processor time from it."""
        try:
            while not wait([self._future], min(1, _REFRESH_SECONDS + (self._watched - self._started) / 20)).done:
                self._watched = time.monotonic()
                yield f"{self.message} ({self._watched - self._started:.0f} s)"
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

    def _run(self, work: Callable[[], T]) -> None:
        try:
            with listening(self._report):
                self._future.set_result(work())
        except BaseException as error:
            self._future.set_exception(error)

"""On a ZeroGPU Space, the GPU exists only inside a forked worker that the `spaces` package starts for a while."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import gradio as gr
import spaces

from hime_core.errors import HimeError
from hime_core.progress import announce
from hime_ui.page.background import Job
from hime_ui.page.shelf import Shelf

# What each piece of work may take. It starts only if the visitor's quota has that much left, and is stopped after it.
SECONDS = {"captions": 40, "detect": 10, "ask": 10, "name_directions": 10, "measure_pair": 15, "calibrate": 120}


class _Outcome(NamedTuple):
    result: Any = None
    error: str | None = None  # a worker's exception would lose its message


class _Remote:
    def __init__(self, shelf: Shelf) -> None:
        @spaces.GPU(duration=lambda name, *arguments: SECONDS[name])
        def worker(name: str, *arguments: Any) -> Iterator[Any]:
            job = Job(lambda: getattr(shelf, name)(*arguments))
            for _ in job:
                yield job.message, job.partial
            try:
                yield _Outcome(job.result())
            except HimeError as error:
                yield _Outcome(error=str(error))

        self._shelf, self._worker = shelf, worker

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return (lambda *arguments: self._run(name, arguments)) if name in SECONDS else getattr(self._shelf, name)

    def _run(self, name: str, arguments: tuple[Any, ...]) -> Any:
        announce("Waiting for a GPU")
        outcome = _Outcome()
        try:
            for step in self._worker(name, *arguments):
                if isinstance(step, _Outcome):
                    outcome = step
                else:
                    announce(*step)
        except gr.Error as error:  # such as a spent quota
            raise HimeError(error.message) from error
        if outcome.error:
            raise HimeError(outcome.error)
        return outcome.result


def in_workers(shelf: Shelf) -> Shelf:
    """A stand-in for a stocked `shelf`, which does its GPU work in a worker."""
    return cast(Shelf, _Remote(shelf))

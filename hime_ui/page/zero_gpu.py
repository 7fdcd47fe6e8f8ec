"""On a ZeroGPU Space, the GPU exists only inside a forked worker that the `spaces` package starts for a while."""

import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, cast

import gradio as gr
import spaces

from hime_core.common.errors import HimeError
from hime_core.common.progress import advance, announce
from hime_ui.page.background import Job
from hime_ui.page.model_pool import ModelPool

# What each piece of work may take. It starts only if the visitor's quota has room for 1.5 times as much, and a
# visitor who is not logged in has 120 seconds a day.
SECONDS = {
    "compare": 30,
    "compare_all": 60,
    "explain": 10,
    "check": 30,
    "name_directions": 10,
    "measure_pair": 15,
    "calibrate": 60,
}
_PAUSE_SECONDS = 0.2  # between a worker's reports


class _Outcome(NamedTuple):
    result: Any = None
    error: str | None = None  # a worker's exception would lose its message


class _Remote:
    def __init__(self, pool: ModelPool, models: Sequence[str]) -> None:
        # `spaces` imitates CUDA in this thread alone, and transformers would move the weights in others.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
        pool.preload(models)
        # At launch `spaces` deletes the weight files that are no longer mapped into memory. Exports are made from them.
        self._mapped = [pool.vlm(name).checkpoint.weights() for name in models]

        @spaces.GPU(duration=lambda name, arguments: SECONDS[name])
        def worker(name: str, arguments: bytes) -> Iterator[Any]:
            job = Job(lambda: getattr(pool, name)(*pickle.loads(arguments)), queue=None)
            try:
                while not wait([job.future], _PAUSE_SECONDS).done:
                    yield job.progress
                yield _Outcome(job.result())
            except HimeError as error:
                yield _Outcome(error=str(error))
            finally:
                job.stop()

        self._pool, self._worker = pool, worker

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._run, name) if name in SECONDS else getattr(self._pool, name)

    def _run(self, name: str, *arguments: Any) -> Any:
        announce("Waiting for a GPU")
        outcome = _Outcome()
        try:
            # Pickled here, since the queue to the worker would hold a file descriptor for every tensor.
            with closing(self._worker(name, pickle.dumps(arguments))) as steps:
                for step in steps:
                    if isinstance(step, _Outcome):
                        outcome = step
                    else:
                        announce(step.message, step.so_far)
                        if step.fraction is not None:
                            advance(step.fraction)
        except gr.Error as error:  # such as a spent quota
            raise HimeError(str(error.message)) from error
        if outcome.error:
            raise HimeError(outcome.error)
        return outcome.result


def in_workers(pool: ModelPool, models: Sequence[str]) -> ModelPool:
    """Load `models` now, for workers to inherit, and return a stand-in for `pool` that does its GPU work in one."""
    return cast(ModelPool, _Remote(pool, models))

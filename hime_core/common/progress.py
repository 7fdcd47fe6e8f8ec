"""Progress on standard error, and to a listener such as the app.

A listener is told one fraction for the whole job. A step that calls several others gives each its `portion`, and the
innermost ones say how far they have come with `advance`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tqdm import tqdm


class Progress(NamedTuple):
    message: str = ""  # empty if the last one still holds
    so_far: Any = None  # the unfinished result, if it has changed
    fraction: float | None = None  # of the whole job; None until its measured part begins


type Listener = Callable[[Progress], None]


@dataclass(eq=False)
class _Span:
    start: float  # as a fraction of the whole job, like `size`
    size: float
    done: float = 0.0  # as a fraction of this span


@dataclass
class _Job:
    listener: Listener
    spans: list[_Span] = field(default_factory=lambda: [_Span(0, 1)])  # each lies within the one before
    fraction: float | None = None


_job: ContextVar[_Job | None] = ContextVar("job", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's progress to `listener`, which may raise to stop the work."""
    token = _job.set(_Job(listener))
    try:
        yield
    finally:
        _job.reset(token)


def announce(message: str, so_far: Any = None) -> None:
    """Tell the listener which step has begun."""
    if job := _job.get():
        job.listener(Progress(message, so_far, job.fraction))


def heartbeat() -> None:
    """Give the listener a chance to stop the work, with nothing new to tell it."""
    announce("")


def advance(done: float) -> None:
    """This much of the current portion is done. The job's fraction never falls."""
    if job := _job.get():
        span = job.spans[-1]
        span.done = min(1.0, max(span.done, done))
        job.fraction = max(job.fraction or 0.0, span.start + span.size * span.done)
        heartbeat()


def remaining() -> float:
    """The share of the current portion that is not yet done."""
    return 1 - job.spans[-1].done if (job := _job.get()) else 1.0


@contextmanager
def portion(share: float) -> Iterator[None]:
    """The block is the next `share` of the current portion, which at first is the whole job."""
    if (job := _job.get()) is None:
        yield
        return
    outer = job.spans[-1]
    if share:
        advance(0)
    job.spans.append(own := _Span(outer.start + outer.size * outer.done, outer.size * min(share, 1 - outer.done)))
    try:
        yield
    finally:
        job.spans.remove(own)
    outer.done = min(1.0, outer.done + share)


class Bar(tqdm):
    """A progress bar that also names its step to the listener of the thread that made it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._job = _job.get()
        kwargs.pop("name", None)  # huggingface_hub names its bars
        super().__init__(*args, **{"leave": False, "delay": 1, **kwargs})
        self._step = kwargs.get("desc") or ""
        self.update(0)

    def update(self, n: float | None = 1) -> Any:
        drawn = super().update(n)
        if self._job and self.total:
            downloaded = f": {self.n / self.total:.0%}" if getattr(self, "unit", "") == "B" else ""
            self._job.listener(Progress(self._step + downloaded, None, self._job.fraction))
        return drawn

    def refresh(self, *args: Any, **kwargs: Any) -> Any:
        return self.total != 0 and super().refresh(*args, **kwargs)  # the Hub draws its bars even with nothing to fetch


def slices[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    """`items` in even slices of at most `size`."""
    count = -(-len(items) // size)
    return [items[index * len(items) // count : (index + 1) * len(items) // count] for index in range(count)]


def batches[T](
    items: Sequence[T], size: int, description: str, share: float = 1, **bar_options: Any
) -> Iterator[Sequence[T]]:
    """The slices of `items`, under a progress bar. Together they are `share` of the current portion."""
    with Bar(total=len(items), desc=description, **bar_options) as bar:
        for batch in slices(items, size):
            with portion(share * len(batch) / len(items)):
                yield batch
            bar.update(len(batch))

"""Progress on standard error, and to a listener such as the app."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

Listener = Callable[[str, Any], None]  # takes a message, and the result so far or None

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send this thread's progress to `listener`, which may raise to stop the work."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(message: str, so_far: Any = None) -> None:
    """Tell the listener about a step that has no count."""
    if listener := _listener.get():
        listener(message, so_far)


def heartbeat() -> None:
    """Give the listener a chance to stop the work, with nothing new to tell it."""
    announce("")


class Bar(tqdm):
    """A progress bar that also reports to the listener of the thread that made it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._listener = _listener.get()
        kwargs.pop("name", None)  # huggingface_hub names its bars
        super().__init__(*args, **{"leave": False, "delay": 1, **kwargs})
        self.update(0)

    def update(self, n: float | None = 1) -> Any:
        drawn = super().update(n)
        if self._listener and self.total and not self.disable:
            self._listener(self.format_meter(**{**self.format_dict, "ncols": 0}), None)
        return drawn

    def refresh(self, *args: Any, **kwargs: Any) -> Any:
        return self.total != 0 and super().refresh(*args, **kwargs)  # the Hub draws its bars even with nothing to fetch


def slices[T](items: Sequence[T], size: int) -> list[Sequence[T]]:
    """`items` in even slices of at most `size`."""
    count = -(-len(items) // size)
    return [items[index * len(items) // count : (index + 1) * len(items) // count] for index in range(count)]


def batches[T](items: Sequence[T], size: int, description: str) -> Iterator[Sequence[T]]:
    """The slices of `items`, under a progress bar."""
    with Bar(total=len(items), desc=description) as bar:
        for batch in slices(items, size):
            yield batch
            bar.update(len(batch))

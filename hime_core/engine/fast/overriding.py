"""Giving one module another `forward` for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overridden(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    before = vars(module).get("forward")  # accelerate puts its own there
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if before:
            module.forward = before

"""The one exception that stands for a mistake the user can mend."""

import errno
import logging

from pydantic import ValidationError

from hime_core.common.text import printable

log = logging.getLogger("hime")


class HimeError(ValueError):
    """Bad input or an unusable setting. The message is one line and names the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message).replace("\n", " "))


def is_out_of_memory(error: BaseException) -> bool:
    """torch has a class for it on CUDA only; on a CPU or MPS it is a RuntimeError that says so."""
    said = isinstance(error, RuntimeError) and any(s in str(error) for s in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError)


def explained(error: Exception) -> str | None:
    """The line to show for a failure that the user can mend, or None for a fault of ours."""
    if is_out_of_memory(error):
        return "The machine ran out of memory; try fewer tokens or beams, or a quantised model."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return "The disk is full; free some space and run this again. Finished work is kept."
    return printable(first_line(error)) if isinstance(error, HimeError | OSError) else None


def first_line(error: BaseException) -> str:
    """Shorten a library's exception to something that fits in our own message."""
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        field = ".".join(str(part) for part in problem["loc"])
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            return f"the field `{field}` is missing"
        return f"{field}: {reason}" if field else reason
    return next(iter(str(error).strip().splitlines()), type(error).__name__)

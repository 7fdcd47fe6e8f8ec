"""The one exception that stands for a mistake the user can mend."""

from pydantic import ValidationError


class HimeError(ValueError):
    """Bad input or an unusable setting. The message is one line and names the cause."""


def first_line(error: BaseException) -> str:
    """Shorten a library's exception to something that fits in our own message."""
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        field = ".".join(str(part) for part in problem["loc"])
        reason = problem["msg"].removeprefix("Value error, ")
        return f"{field}: {reason}" if field else reason
    return next(iter(str(error).strip().splitlines()), type(error).__name__)

"""Making other people's text, and a model's, safe to store and to print."""

import re

# Control characters but the tab and the line feed, and the marks that reverse the direction of a line.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def encodable(text: str) -> str:
    """With an escape in place of each byte of a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """With an escape in place of everything that a terminal would obey."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], encodable(text))


def as_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts as a formula does."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + encodable(text)

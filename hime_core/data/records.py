"""Reading text, JSON and JSON Lines, with errors that name the file and the line."""

import gzip
import json
import re
import unicodedata
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, StringConstraints, ValidationError

from hime_core.errors import HimeError, first_line
from hime_core.files import PathLike

_SPACE = re.compile(r"\s*")
_NUMBERED = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d+)(?:\.0|\.[a-z]{3,4})?", re.IGNORECASE)


def canonical_id(value: object) -> str:
    """One spelling for 42, "42", "000000000042" and "COCO_val2014_000000000042.jpg"."""
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("an id must be a number or a name")
    text = str(value).strip()
    return str(int(match[1])) if (match := _NUMBERED.fullmatch(text)) else text


Id = Annotated[str, BeforeValidator(canonical_id)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
# Unlike a file name, a caption means the same with no-break spaces or decomposed accents.
Prose = Annotated[Text, AfterValidator(partial(unicodedata.normalize, "NFKC"))]


class Record(NamedTuple):
    where: str
    value: Any

    def parse[Schema: BaseModel](self, schema: type[Schema]) -> Schema:
        try:
            return schema.model_validate(self.value)
        except ValidationError as error:
            raise HimeError(f"{self.where}: {first_line(error)}") from None


def read_text(path: PathLike) -> str:
    try:
        with (gzip.open if Path(path).suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            text: str = file.read()
    except UnicodeDecodeError:
        raise HimeError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (OSError, EOFError) as error:
        raise HimeError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if not text.strip():
        raise HimeError(f"{path} is empty.")
    return text


def read_lines(path: PathLike) -> list[Record]:
    """The lines of a text file that are not blank."""
    lines = enumerate(read_text(path).split("\n"), start=1)
    return [Record(f"{path}, line {number}", line) for number, line in lines if line.strip()]


def read_records(path: PathLike) -> list[Record]:
    """The values of a JSON Lines file or of a JSON array, whatever the file is called."""
    text, decoder = read_text(path), json.JSONDecoder()
    records: list[Record] = []
    line, start, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise HimeError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        if isinstance(value, list):
            records += [Record(f"{path}, entry {number}", entry) for number, entry in enumerate(value, start=1)]
        else:
            records.append(Record(f"{path}, line {line}", value))
    if not records:
        raise HimeError(f"{path} has no entries.")
    return records


def refuse_duplicates(ids: Iterable[tuple[str, str]], noun: str) -> None:
    """`ids` pairs each id with where it was read."""
    seen: dict[str, str] = {}
    for key, where in ids:
        if key in seen:
            raise HimeError(f"{where}: {noun} {key} was already given ({seen[key]}).")
        seen[key] = where

"""Reading text, JSON and JSON Lines, with errors that name the file and the line."""

import gzip
import json
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from mimetypes import guess_type
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    FailFast,
    PlainValidator,
    StringConstraints,
    ValidationError,
)

from hime_core.common.defaults import MAX_FILE_MB
from hime_core.common.errors import HimeError, first_line
from hime_core.common.files import PathLike
from hime_core.common.text import encodable

_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_NUMBERED = re.compile(r"(?:COCO_[a-z]+\d{4}_)?(\d+)(?:\.0|\.[a-z]{3,4})?", re.IGNORECASE)
_LONGEST_ID = 1000


def canonical_id(value: object) -> str:
    """One spelling for 42, "42", "000000000042" and "COCO_val2014_000000000042.jpg"."""
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("an id must be a number or a name")
    if len(text := str(value).strip()) > _LONGEST_ID:
        raise ValueError(f"an id may have at most {_LONGEST_ID:,} characters")
    return str(int(match[1])) if (match := _NUMBERED.fullmatch(text)) else encodable(text)


def _file_name(value: object) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("a file's name is needed")
    return str(value).strip()


Id = Annotated[str, BeforeValidator(canonical_id)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
FileName = Annotated[str, PlainValidator(_file_name)]  # unlike Text, it may hold bytes that are not UTF-8
# Unlike a file name, a caption means the same with no-break spaces or decomposed accents.
Prose = Annotated[Text, AfterValidator(partial(unicodedata.normalize, "NFKC"))]
# These stop at their first error. A report for each of a million bad entries would fill the memory.
type Items[T] = Annotated[list[T], FailFast()]
type Table[K, V] = Annotated[dict[K, V], FailFast()]


class Record(NamedTuple):
    where: str
    value: Any

    def parse[Schema: BaseModel](self, schema: type[Schema]) -> Schema:
        try:
            return schema.model_validate(self.value)
        except ValidationError as error:
            raise HimeError(f"{self.where}: {first_line(error)}") from None


def require_within_limit(size: int, path: PathLike) -> None:
    if size > MAX_FILE_MB * 2**20:
        raise HimeError(f"{path} holds more than {MAX_FILE_MB} MB of text, which is the limit.")


def read_text(path: PathLike) -> str:
    """UTF-8, UTF-16 or UTF-32, gzipped or not, with any line ends."""
    limit, packed = MAX_FILE_MB * 2**20, Path(path).suffix.lower() == ".gz"
    try:
        with gzip.open(path) if packed else Path(path).open("rb") as file:
            # Seeking in a gzip unpacks it piece by piece, and keeps nothing.
            size = file.seek(limit + 1) if packed else Path(path).stat().st_size
            require_within_limit(size, path)
            if packed:
                file.seek(0)
            data = file.read((size or limit) + 1)  # a pipe has no size
        require_within_limit(len(data), path)
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if (guess_type(Path(path).name)[0] or "").startswith("image/"):
            raise HimeError(f"{path} is a photo, where a text file was expected.") from None
        line = error.object.count(b"\n", 0, error.start) + 1
        raise HimeError(f"{path}, line {line}: this is not Unicode text; save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise HimeError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if not text.strip():
        raise HimeError(f"{path} is empty.")
    return re.sub(r"\r+\n?", "\n", text)


def read_lines(path: PathLike) -> list[Record]:
    """The lines of a text file that are not blank."""
    lines = enumerate(read_text(path).split("\n"), start=1)
    return [Record(f"{path}, line {number}", line) for number, line in lines if line.strip()]


def read_document(path: PathLike) -> Record:
    """The first value of a JSON file."""
    return next(_values(path, read_text(path)))


def read_records(path: PathLike) -> list[Record]:
    """The objects of a JSON Lines file or of a JSON array, whatever the file is called."""
    return parse_records(path, read_text(path))


def parse_records(path: PathLike, text: str) -> list[Record]:
    records = [record for value in _values(path, text) for record in entries(value, path)]
    if not records:
        raise HimeError(f"{path} has no entries.")
    return records


def entries(record: Record, path: PathLike) -> Iterator[Record]:
    """The objects of an array, or the lone object."""
    listed = isinstance(record.value, list)
    for number, value in enumerate(record.value if listed else [record.value], start=1):
        where = f"{path}, entry {number}" if listed else record.where
        if not isinstance(value, dict):
            raise HimeError(f"{where}: expected a JSON object, in braces.")
        yield Record(where, value)


def _values(path: PathLike, text: str) -> Iterator[Record]:
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise HimeError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        except RecursionError:
            raise HimeError(f"{path}, line {line}: the JSON is nested too deeply.") from None
        except ValueError:
            raise HimeError(f"{path}, line {line}: a number has too many digits.") from None
        yield Record(f"{path}, line {line}", value)


def refuse_duplicates(ids: Iterable[tuple[str, str]], noun: str) -> None:
    """`ids` pairs each id with where it was read."""
    seen: dict[str, str] = {}
    for key, where in ids:
        if key in seen:
            raise HimeError(f"{where}: {noun} {key} was already given ({seen[key]}).")
        seen[key] = where

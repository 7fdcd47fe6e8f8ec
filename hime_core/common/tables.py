"""Reading rows with named fields from JSON, from delimited text, or from a workbook."""

import csv
import io
import re
import zipfile
from collections.abc import Collection, Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from hime_core.common.errors import HimeError, first_line
from hime_core.common.records import Record, entries, parse_records, read_text, require_within_limit

_WRAPPERS = ("sentences", "logs", "annotations")  # lists of rows, as the CHAIR script, lmms-eval and COCO have them
_ROWS_ABOVE_A_HEADER = 20

csv.field_size_limit(2**31 - 1)  # VLMEvalKit keeps whole photos in a column


def field_name(name: object) -> str:
    """One spelling for "Question ID" and "question_id"."""
    return "" if name is None else re.sub(r"[\s-]+", "_", str(name).strip().lower())


def read_rows(path: Path, known: Collection[str]) -> list[Record]:
    """Each row as a dict by `field_name`. A table's header is the row near its top with the most `known` names."""
    if path.suffix.lower() in (".xls", ".ods", ".numbers", ".parquet"):
        raise HimeError(f"{path} cannot be read; save it as .xlsx, .csv or JSON Lines.")
    if path.suffix.lower() == ".xlsx":
        return _workbook_rows(path, known)
    text = read_text(path)
    if text.lstrip()[0] not in "{[" and ".json" not in path.name.lower():
        return _delimited_rows(path, text, known)
    records = parse_records(path, text)
    if len(records) == 1:
        for inner in (records[0].value.get(name) for name in _WRAPPERS):
            if isinstance(inner, list) and inner and isinstance(inner[0], dict):
                records = list(entries(Record(str(path), inner), path))
                break
        else:  # it may be one object from each id to its text
            table = records[0].value
            if all(isinstance(text, str) and field_name(key) not in known for key, text in table.items()):
                records = [Record(f"{path}, entry {key}", {"id": key, "text": text}) for key, text in table.items()]
    rows = [Record(where, {field_name(name): value for name, value in row.items()}) for where, row in records]
    return _some(rows, path, known)


def _delimited_rows(path: Path, text: str, known: Collection[str]) -> list[Record]:
    top = list(islice(io.StringIO(text), _ROWS_ABOVE_A_HEADER))
    delimiter = max("\t,;|", key=lambda mark: max(_known_in(row, known) for row in csv.reader(top, delimiter=mark)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        rows = _under_header([Record(f"{path}, line {reader.line_num}", row) for row in reader], known)
    except csv.Error as error:
        raise HimeError(f"{path}, line {reader.line_num}: the quotes do not pair up ({error}).") from None
    return _some(rows, path, known)


def _workbook_rows(path: Path, known: Collection[str]) -> list[Record]:
    import openpyxl  # slow to import, and seldom needed

    def numbered(sheet: Any) -> Iterator[Record]:
        sheet.reset_dimensions()  # a sheet may claim any size
        for number, row in enumerate(sheet.iter_rows(values_only=True), start=1):
            yield Record(f"{path}, sheet {sheet.title}, row {number}", row)

    try:
        with path.open("rb") as file:
            require_within_limit(sum(part.file_size for part in zipfile.ZipFile(file).infolist()), path)
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {sheet.title: list(numbered(sheet)) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    except HimeError:
        raise
    except (zipfile.BadZipFile, KeyError, SyntaxError, ValueError, OSError) as error:
        raise HimeError(f"{path} cannot be read as a workbook: {first_line(error)}") from error
    tables = {title: rows for title, cells in sheets.items() if (rows := _under_header(cells, known))}
    if len(tables) > 1:
        raise HimeError(f"{path} has tables on the sheets {' and '.join(tables)}; save the one to score by itself.")
    return _some(next(iter(tables.values()), []), path, known)


def _known_in(row: Sequence[Any], known: Collection[str]) -> int:
    return sum(field_name(cell) in known for cell in row)


def _under_header(lines: list[Record], known: Collection[str]) -> list[Record]:
    lines = [line for line in lines if any(map(field_name, line.value))]
    counts = [_known_in(line.value, known) for line in lines[:_ROWS_ABOVE_A_HEADER]]
    if not any(counts):
        return []
    header, *body = lines[counts.index(max(counts)) :]
    names = list(map(field_name, header.value))
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise HimeError(f"{header.where}: two columns are both called {twice}; rename one.")
    rows = []
    for where, cells in body:
        if any(map(field_name, cells[len(names) :])):
            raise HimeError(f"{where}: the row has more cells than the header; put quotes around text with commas.")
        if list(map(field_name, cells)) != names:  # files that were joined repeat their header
            rows.append(Record(where, {name: cell for name, cell in zip_longest(names, cells) if name}))
    return rows


def _some(rows: list[Record], path: Path, known: Collection[str]) -> list[Record]:
    if not rows:
        raise HimeError(f"{path} has no rows under a header with names such as {', '.join(islice(known, 4))}.")
    return rows

"""Files of captions that came from anywhere, each line with its photo."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hime_core.common.defaults import MAX_CAPTION_CHARACTERS
from hime_core.common.errors import HimeError
from hime_core.common.files import PathLike
from hime_core.common.records import Record
from hime_core.common.tables import read_rows
from hime_core.data.datasets import locate_photo, photo_folders

_PHOTO_FIELDS = ("image", "file_name", "filename", "image_path", "photo", "image_id")
_TEXT_FIELDS = ("text", "caption", "alt", "alt_text", "description")


@dataclass(frozen=True)
class CaptionLine:
    """A photo and a text about it. One with a `problem` cannot be checked."""

    image: str  # as it was given
    text: str
    photo: Path
    where: str
    problem: str | None = None

    @classmethod
    def of(cls, photo: Path, text: str) -> "CaptionLine":
        return cls(str(photo), text, photo, str(photo), None if photo.is_file() else f"There is no photo at {photo}.")


def require_text(text: str) -> None:
    if not text.strip():
        raise HimeError("The text is empty.")
    if len(text) > MAX_CAPTION_CHARACTERS:
        raise HimeError(f"The text has {len(text):,} characters; the limit is {MAX_CAPTION_CHARACTERS:,}.")


def read_captions(path: PathLike, images: PathLike | None = None, *, by_name: bool = False) -> list[CaptionLine]:
    """Every line of a JSON Lines file or a table with `image` and `text`. A bad line says what is wrong with it.

    Args:
        path: JSON Lines, JSON, CSV, TSV or an .xlsx workbook.
        images: The photos' folder. By default they are looked for beside the file, and then in the working folder.
        by_name: Ignore the folders in the file's paths.
    """
    rows = read_rows(Path(path), ("image", "text", *_PHOTO_FIELDS[1:], *_TEXT_FIELDS[1:]))
    folders = photo_folders(Path(path), images) + ([] if images else [Path()])
    return [_line(row, folders, by_name) for row in rows]


def _line(row: Record, folders: list[Path], by_name: bool) -> CaptionLine:
    image, text = (_first(row.value, fields) for fields in (_PHOTO_FIELDS, _TEXT_FIELDS))
    name = str(image).strip() if isinstance(image, str | int) else ""
    given = Path(name.replace("\\", "/"))
    photo, problem = locate_photo(Path(given.name) if by_name else given, folders), None
    try:
        if not name or not isinstance(text, str):
            raise HimeError("It needs `image`, the name of a photo, and `text`, its caption.")
        require_text(text)
        if not os.path.isfile(photo):  # noqa: PTH113 (a name that is too long is simply no file)
            raise HimeError(f"There is no photo {given.name[:200]}" + ("." if by_name else f" in {photo.parent}."))
    except HimeError as error:
        problem = f"{row.where}: {error}"
    return CaptionLine(name, text if isinstance(text, str) else "", photo, row.where, problem)


def _first(row: dict[str, Any], fields: tuple[str, ...]) -> Any:
    return next((row[field] for field in fields if field in row), None)

"""Many photos' comparisons, as a table for a spreadsheet and as one HTML file with thumbnails."""

import csv
from collections.abc import Sequence
from pathlib import Path

from hime_core.common.files import staged
from hime_core.common.text import as_cell, encodable
from hime_core.workflows.compare_all import ComparedPhoto, worst_first
from hime_ui.markup import environment, thumbnail
from hime_ui.wording import GROUPS

_COLUMNS = ["image", *GROUPS, "original", "edited", "error"]
_ENCODING = "utf-8-sig"  # Excel needs the byte order mark


def write_table(path: Path, compared: Sequence[ComparedPhoto], root: Path | None = None) -> None:
    """With `root`, photos are named from that folder on."""
    with staged(path) as draft, draft.open("w", encoding=_ENCODING, newline="") as file:
        table = csv.DictWriter(file, _COLUMNS, quoting=csv.QUOTE_ALL)
        table.writeheader()
        for photo in worst_first(compared):
            row = {"image": _name(photo, root), "error": photo.problem or ""}
            if pair := photo.comparison:
                row |= {name: ", ".join(objects) for name, objects in pair.summary().items()}
                row |= {"original": pair.original.text, "edited": pair.edited.text}
            table.writerow({name: as_cell(cell) for name, cell in row.items()})


def is_table(path: Path) -> bool:
    """Whether a file has our columns and no others, so that a newer table may replace it."""
    if not path.is_file():
        return False
    with path.open(encoding=_ENCODING, errors="replace") as file:
        return next(csv.reader([file.readline(1024)]), None) == _COLUMNS


def write_report(path: Path, compared: Sequence[ComparedPhoto], about: str, root: Path | None = None) -> None:
    """It is written as it is rendered, so only one thumbnail is in memory at a time."""
    pieces = environment.get_template("photos.jinja").generate(
        photos=worst_first(compared),
        totals=totals(compared),
        name=lambda photo: _name(photo, root),
        about=about,
        thumbnail=thumbnail,
    )
    with staged(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(map(encodable, pieces))


def totals(compared: Sequence[ComparedPhoto]) -> dict[str, int]:
    summaries = [photo.comparison.summary() for photo in compared if photo.comparison]
    return {name: sum(len(summary[name]) for summary in summaries) for name in GROUPS}


def _name(photo: ComparedPhoto, root: Path | None) -> str:
    return str(photo.image.relative_to(root) if root else photo.image)

"""Where our files live, and how they are written so that they appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hime_core.errors import HimeError

PathLike = str | os.PathLike[str]

_PACKAGE = Path(__file__).parent
# A wheel carries the assets inside the package; a checkout keeps them beside it.
ASSETS = _PACKAGE / "assets" if (_PACKAGE / "assets").is_dir() else _PACKAGE.parent / "assets"


def require_vacant(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise HimeError(f"{folder} already holds something; name a new or empty folder.")


@contextmanager
def staged(target: PathLike) -> Iterator[Path]:
    """Yield a path to build a file or folder at, and move it to `target` if the block succeeds."""
    target = Path(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".hime-") as scratch:
        draft = Path(scratch) / "draft"
        yield draft
        draft.replace(target)


def write_text(target: PathLike, text: str) -> None:
    with staged(target) as draft:
        draft.write_text(text, encoding="utf-8")

"""Where our files live, and how they are written so that they appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from hime_core.common.errors import HimeError

PathLike = str | os.PathLike[str]

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the assets inside the package; a checkout keeps them beside it.
ASSETS = _PACKAGE / "assets" if (_PACKAGE / "assets").is_dir() else _PACKAGE.parent / "assets"


def cache_folder() -> Path:
    return Path(os.environ.get("HIME_CACHE") or platformdirs.user_cache_path("hime"))


def require_vacant(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise HimeError(f"{folder} already holds something; name a new or empty folder.")


def same_file(first: Path, second: Path) -> bool:
    """Under any spelling, and through any link."""
    return first.exists() and second.exists() and first.samefile(second)


def require_not_an_input(out: Path, inputs: Iterable[Path | None]) -> None:
    if any(path is not None and same_file(out, path) for path in inputs):
        raise HimeError(f"{out} is also an input of this command; name another file to write.")


@contextmanager
def staged(target: PathLike, workshop: Path | None = None) -> Iterator[Path]:
    """Yield a path to build a file or folder at, and move it to `target` if the block succeeds.

    The draft lies in a hidden folder beside `target`, or in `workshop`. Drafts of killed processes are removed there.
    """
    target = Path(target)
    workshop = workshop or target.parent
    for folder in (target.parent, workshop):
        folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(workshop)
    with tempfile.TemporaryDirectory(dir=workshop, prefix=".hime-") as scratch, FileLock(Path(scratch) / "lock"):
        draft = Path(scratch) / "draft"
        yield draft
        if draft.is_dir() and target.is_dir():
            target.rmdir()  # it must be empty; Windows replaces no folder
        draft.replace(target)


def _remove_abandoned_drafts(workshop: Path) -> None:
    """A draft's lock is held from before it is begun, and the system releases it when its process dies."""
    for scratch in workshop.glob(".hime-????????"):
        with suppress(OSError):  # a lock that is held is an OSError too
            if (scratch / "draft").exists():
                with FileLock(scratch / "lock", blocking=False):
                    pass
                shutil.rmtree(scratch)


@contextmanager
def usual_permissions(path: Path) -> Iterator[None]:
    """Leave a file that the block writes as readable as any new file. safetensors would keep it to its owner."""
    path.touch()
    mode = path.stat().st_mode
    yield
    path.chmod(mode)


def write_text(target: PathLike, text: str) -> None:
    with staged(target) as draft:
        draft.write_text(text, encoding="utf-8")

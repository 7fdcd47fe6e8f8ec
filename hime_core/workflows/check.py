"""Marking captions that came from anywhere: one, or a whole file of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, groupby
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hime_core.common.errors import HimeError
from hime_core.common.files import PathLike, cache_folder
from hime_core.common.keys import work_key
from hime_core.common.progress import Bar, portion
from hime_core.data.captions import CaptionLine, require_text
from hime_core.data.images import ImageLike, load_image
from hime_core.editing.provenance import MarkCalibration
from hime_core.judging.checker import Checker
from hime_core.judging.memory import Remembering, SavedFindings
from hime_core.judging.verdicts import Caption, Verifier, deciding_claims, mark
from hime_core.profile import read_provenance

if TYPE_CHECKING:
    from hime_core.engine.vlm import VLM

_LINES_A_SAVE = 16


@dataclass(frozen=True)
class CheckedLine:
    image: str  # as it was given
    caption: Caption
    problem: str | None = None  # why it could not be checked, naming its line

    @classmethod
    def refused(cls, line: CaptionLine) -> "CheckedLine":
        return cls(line.image, Caption(text=line.text, mentions=[]), line.problem)

    def document(self) -> dict[str, Any]:
        return {"image": self.image, **self.caption.model_dump()} | ({"error": self.problem} if self.problem else {})


def check(judge: "VLM | Verifier", image: ImageLike, text: str) -> Caption:
    """Give each object that a text names a verdict, a confidence and a reason.

    Args:
        judge: A model, or a `Checker` or any other verifier.
        image: The photo, as a path or a PIL image.
        text: In English, from any writer.
    """
    require_text(text)
    return mark(load_image(image), [text], _verifier(judge))[0]


def check_all(
    judge: "VLM | Checker", lines: Sequence[CaptionLine], work: PathLike | None = None, *, resume: bool = True
) -> Iterator[CheckedLine]:
    """Check each line in turn. One that cannot be checked has a `problem`, and stops no other.

    Args:
        judge: A model, or a `Checker`.
        lines: From `read_captions`.
        work: A folder in which findings are kept, so that the same call resumes. By default one in the user's cache.
        resume: If false, nothing is kept.
    """
    verifier, saved = _verifier(judge), None
    if resume and lines:
        saved = SavedFindings(verifier, Path(work) if work else cache_folder() / "checks" / work_key(of=lines[0].where))
    with Bar(total=len(lines), desc="Checking") as bar:
        for _, of_one_photo in groupby(lines, key=attrgetter("photo")):
            for together in batched(of_one_photo, _LINES_A_SAVE):
                with portion(len(together) / len(lines)):
                    checked = _check_photo(verifier, saved, together)
                yield from checked
                bar.update(len(together))


def _check_photo(verifier: Verifier, saved: SavedFindings | None, lines: Sequence[CaptionLine]) -> list[CheckedLine]:
    """Neighbouring lines about one photo share the model's look at it."""
    photo, texts = lines[0].photo, [line.text for line in lines if not line.problem]
    try:
        picture = load_image(photo) if texts else photo
    except HimeError as error:
        return [CheckedLine.refused(replace(n, problem=n.problem or f"{n.where}: {error}")) for n in lines]
    claims, known = [claim for text in texts for claim in deciding_claims([text])], Remembering({}, verifier)
    if saved and claims:
        saved.complete([(photo, claims)])
        known = saved.of(photo)
    known.verify(picture, claims)
    return [
        CheckedLine.refused(line) if line.problem else CheckedLine(line.image, mark(picture, [line.text], known)[0])
        for line in lines
    ]


def load_judge(model: PathLike, profile: PathLike | None, **loading: Any) -> tuple["VLM", MarkCalibration | None]:
    """A model to judge with, and the calibration that its profile holds."""
    from hime_core.engine.vlm import load

    provenance = read_provenance(profile) if profile else None
    vlm = load(model, **loading)
    if provenance:
        provenance.model.require_same(vlm.identity)
    return vlm, provenance.marks if provenance else None


def _verifier(judge: Any) -> Any:
    return judge if isinstance(judge, Verifier) else Checker(judge)

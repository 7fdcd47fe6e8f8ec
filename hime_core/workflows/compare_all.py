"""Comparing the captions of many photos, a batch at a time, so that a run resumes and its memory stays flat."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.common.files import PathLike, cache_folder
from hime_core.common.journal import Journal
from hime_core.common.keys import file_digest, work_key
from hime_core.common.progress import Bar, portion
from hime_core.data.datasets import Sample, locate_samples
from hime_core.data.images import load_image
from hime_core.editing.edit import Edit
from hime_core.engine.arms import ORIGINAL, Arm, answer
from hime_core.engine.values import Decoding, PhotoPrompt
from hime_core.judging.checker import Checker
from hime_core.judging.labels import Labels
from hime_core.judging.memory import SavedFindings
from hime_core.judging.verdicts import deciding_claims, mark
from hime_core.workflows.compare import Comparison

if TYPE_CHECKING:
    from hime_core.engine.vlm import VLM

_PHOTOS_A_SAVE = {"cpu": 16}  # a CPU gains little from more, and would keep the user waiting


@dataclass(frozen=True)
class ComparedPhoto:
    image: Path
    comparison: Comparison | None
    problem: str | None = None  # why the photo could not be read

    def document(self) -> dict[str, Any]:
        return {"image": str(self.image)} | (self.comparison.document() if self.comparison else {"error": self.problem})


def list_photos(paths: Iterable[PathLike]) -> list[Path]:
    """The paths, with each folder replaced by the photos in it and below it."""
    return [
        photo
        for path in map(Path, paths)
        for photo in ([sample.image for sample in locate_samples(path, None)] if path.is_dir() else [path])
    ]


def compare_all(
    vlm: "VLM",
    photos: PathLike | Sequence[PathLike],
    edit: Edit | Arm,
    judge: Checker | None = None,
    prompt: str = defaults.PROMPT,
    *,
    max_new_tokens: int = defaults.NEW_TOKENS,
    num_beams: int = 1,
    labels: Iterable[Sample] = (),
    work: PathLike | None = None,
) -> Iterator[ComparedPhoto]:
    """Do what `compare` does for each photo in turn. One that cannot be read has a `problem`, and stops no other.

    Args:
        vlm: The model.
        photos: A folder, or a list of photos and folders.
        edit: An edit or an arm.
        judge: By default the unedited model.
        prompt: What the model is asked.
        max_new_tokens: The longest caption.
        num_beams: 1 is greedy decoding.
        labels: A dataset whose labels overrule the judge, for the photos that it lists.
        work: A folder in which captions and findings are kept, so that the same call resumes. By default one in the
            user's cache.
    """
    paths = list_photos(photos if isinstance(photos, Sequence) and not isinstance(photos, str) else [photos])
    arm, decoding = Arm.of(edit), Decoding(prompt, max_new_tokens, num_beams)
    place = work_key(of=[str(path.resolve().parent) for path in paths[:1]])
    folder = Path(work) if work else cache_folder() / "comparisons" / place
    sides = [_SavedCaptions(vlm, ORIGINAL, decoding, folder)]
    sides.append(sides[0] if arm.digest == ORIGINAL.digest else _SavedCaptions(vlm, arm, decoding, folder))
    findings = SavedFindings(judge or Checker(vlm, arm.edit.marks if arm.edit else None), folder)
    labelled = {sample.image.resolve(): sample for sample in labels}
    with Bar(total=len(paths), desc="Comparing") as bar:
        for batch in batched(paths, _PHOTOS_A_SAVE.get(vlm.device.type, defaults.BATCH_SIZE)):
            problems = {photo: _problem(photo) for photo in batch}
            for side, share in zip(sides, (0.5, 0.3), strict=True):  # the first also runs the vision tower
                with portion(share * len(batch) / len(paths)):
                    side.complete([photo for photo in batch if not problems[photo]])
            for photo in batch:
                if problems[photo]:
                    yield ComparedPhoto(photo, None, problems[photo])
                else:
                    with portion(0.2 / len(paths)):
                        lines = [side.of(photo) for side in sides]
                        marked = _marked(photo, [line["text"] for line in lines], findings, labelled)
                    yield ComparedPhoto(photo, marked.with_cuts([line.get("cut", False) for line in lines]))
                bar.update()


def worst_first(compared: Iterable[ComparedPhoto]) -> list[ComparedPhoto]:
    """By the edited caption's invented and lost objects, then by the original's invented ones. Unreadable ones last."""

    def faults(photo: ComparedPhoto) -> tuple[int, int]:
        if not (pair := photo.comparison):
            return -1, 0
        edited = len(pair.edited.named("hallucinated")) + len(pair.dropped("present"))
        return edited, len(pair.original.named("hallucinated"))

    return sorted(compared, key=faults, reverse=True)


def _problem(photo: Path) -> str | None:
    try:
        load_image(photo)
    except HimeError as error:
        return str(error)
    return None


def _marked(photo: Path, texts: list[str], findings: SavedFindings, labelled: Mapping[Path, Sample]) -> Comparison:
    verifier = Labels.of_sample(labelled.get(photo.resolve()), findings.of(photo))
    settled = verifier.present | verifier.absent if isinstance(verifier, Labels) else ()
    findings.complete([(photo, [claim for claim in deciding_claims(texts) if claim.object not in settled])])
    return Comparison(tuple(mark(photo, texts, verifier)))


class _SavedCaptions:
    """One arm's captions by the digest of their photo, so that a photo which is replaced is captioned again."""

    def __init__(self, vlm: "VLM", arm: Arm, decoding: Decoding, folder: Path) -> None:
        self._vlm, self._arm, self._decoding = vlm, arm, decoding
        self._journal = Journal(folder / f"captions-{work_key(model=vlm, arm=arm, decoding=decoding)}.jsonl")
        self._lines = {line["photo"]: line for line in self._journal.read()}

    def of(self, photo: Path) -> dict[str, Any]:
        return self._lines[file_digest(photo)]

    def complete(self, photos: Sequence[Path]) -> None:
        if new := {digest: photo for photo in photos if (digest := file_digest(photo)) not in self._lines}:
            prompt, tokens, beams = self._decoding
            (written,) = answer(self._vlm, [PhotoPrompt(p, prompt) for p in new.values()], [self._arm], tokens, beams)
            pairs = zip(new, written, strict=True)
            lines = {key: {"photo": key, "text": own.text, "cut": own.stop == "limit"} for key, own in pairs}
            self._journal.append(lines.values())
            self._lines |= lines

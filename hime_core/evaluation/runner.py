"""Running a benchmark for the original and any number of edits, into a folder that can be resumed."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from hime_core import defaults
from hime_core.data.images import file_digest, look_alike, sketch
from hime_core.editing.edit import Edit
from hime_core.editing.profile import Profile
from hime_core.errors import HimeError
from hime_core.evaluation.benchmark import Benchmark, Question
from hime_core.evaluation.journal import Journal
from hime_core.evaluation.manifest import MANIFEST, ArmRecord, Manifest, PhotoRecord
from hime_core.evaluation.results import ORIGINAL, Results
from hime_core.files import PathLike, write_text
from hime_core.models.vlm import VLM, check_decoding
from hime_core.progress import Bar, batches, slices

ANSWERS = "answers.jsonl"


def evaluate(
    vlm: VLM,
    profile: Profile,
    benchmark: Benchmark,
    out: PathLike,
    edits: Sequence[Edit] | None = None,
    *,
    max_new_tokens: int | None = None,
    num_beams: int = 1,
    batch_size: int = defaults.BATCH_SIZE,
) -> Results:
    """Answer and score `benchmark` with identical decoding in every arm; by default, for the default edit.

    Answers already in `out` are kept, so the same call resumes a run, and a call with other edits adds to it.
    """
    out, edits = Path(out), [profile.edit()] if edits is None else edits
    tokens = benchmark.max_new_tokens if max_new_tokens is None else max_new_tokens
    check_decoding(tokens, num_beams)
    if batch_size < 1:
        raise HimeError("The batch size must be at least 1.")
    profile.model.require_same(vlm.identity)
    arms: dict[str, Edit | None] = {ORIGINAL: None, **{edit.setting.label: edit for edit in edits}}
    manifest = Manifest(
        benchmark=benchmark.name,
        model=vlm.identity,
        precision=vlm.precision,
        max_new_tokens=tokens,
        num_beams=num_beams,
        prompts=sorted({question.prompt for question in benchmark.questions}),
        questions=hashlib.sha256(
            repr(sorted((q.id, q.image_id, q.prompt) for q in benchmark.questions)).encode()
        ).hexdigest(),
        photos=_held_out_photos(benchmark, profile),
        arms={name: ArmRecord(setting=edit.setting, digest=edit.digest) for name, edit in arms.items() if edit},
        scoring=benchmark.details,
    )
    with _claimed(out):
        if (out / MANIFEST).exists():
            manifest = manifest.continuing(Manifest.load(out), out)
        write_text(out / MANIFEST, manifest.model_dump_json(indent=1))
        journal = Journal(out / ANSWERS)
        answers: dict[str, dict[str, str]] = {name: {} for name in (ORIGINAL, *manifest.arms)} | read_answers(out)

        def missing(questions: Sequence[Question], arm: str) -> list[Question]:
            return [question for question in questions if question.id not in answers[arm]]

        with Bar(total=sum(len(missing(benchmark.questions, name)) for name in arms), desc="Answering") as bar:
            for batch in slices(benchmark.questions, batch_size):
                todo = {name: questions for name in arms if (questions := missing(batch, name))}
                needed = {question for questions in todo.values() for question in questions}
                queries = {q.id: vlm.encode(q.image, q.prompt, persist=not q.private) for q in batch if q in needed}
                for name, questions in todo.items():
                    texts = vlm.answer([queries[q.id] for q in questions], arms[name], tokens, num_beams)
                    new = dict(zip((question.id for question in questions), texts, strict=True))
                    journal.append({"arm": name, "id": key, "text": text} for key, text in new.items())
                    answers[name] |= new
                    bar.update(len(new))

        results = benchmark.score(
            {name: given for name, given in answers.items() if not missing(benchmark.questions, name)}
        )
        results.model = vlm.name
        results.details |= {"precision": vlm.precision, "token limit": tokens, "beams": num_beams}
        if len(manifest.prompts) == 1:
            results.details["prompt"] = manifest.prompts[0]
        for arm in results.arms[1:]:
            arm.setting = manifest.arms[arm.name].setting
        write_text(out / "scores.json", results.model_dump_json())
    return results


def read_answers(folder: Path) -> dict[str, dict[str, str]]:
    """A run's answers so far, by arm and question id."""
    answers: dict[str, dict[str, str]] = {}
    for line in Journal(folder / ANSWERS).read():
        answers.setdefault(line["arm"], {})[line["id"]] = line["text"]
    return answers


def _held_out_photos(benchmark: Benchmark, profile: Profile) -> dict[str, PhotoRecord]:
    """Check that every photo opens and that none was fitted on, under its own name or another."""
    by_id = {photo.image_id: photo for photo in profile.provenance.photos}
    digests = {photo.digest for photo in profile.provenance.photos}
    photos, seen = {}, []
    for batch in batches([questions[0] for questions in benchmark.by_photo()], 64, "Checking photos"):
        for question in batch:
            digest, outline, namesake = (
                file_digest(question.image),
                sketch(question.image),
                by_id.get(question.image_id),
            )
            # An id alone proves nothing: two datasets may both count from 1.
            if digest in digests or (namesake and look_alike(namesake.sketch, outline)):
                seen.append(question.image.name)
            photos[question.image_id] = PhotoRecord(path=question.image.absolute(), digest=digest)
    if seen:
        raise HimeError(
            f"The profile was fitted on {len(seen)} of these photos, such as {seen[0]}; use photos it has not seen."
        )
    return photos


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    if out.is_file() or (out.is_dir() and not (out / MANIFEST).exists() and any(out.glob("[!.]*"))):
        raise HimeError(f"{out} holds something other than a run; name a new folder.")
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", blocking=False):
            yield
    except Timeout:
        raise HimeError(f"Another run is writing to {out}.") from None

"""Running a benchmark for the original and any number of edits, into a folder that can be resumed."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain, groupby
from pathlib import Path

from filelock import FileLock, Timeout

from hime_core.common import defaults, distributed
from hime_core.common.errors import HimeError
from hime_core.common.files import PathLike, write_text
from hime_core.common.journal import Journal
from hime_core.common.progress import Bar, portion, slices
from hime_core.data.images import look_alike
from hime_core.data.photo_checks import CheckedPhotos, check_photos
from hime_core.editing.edit import Edit
from hime_core.editing.provenance import CalibrationPhoto
from hime_core.engine.arms import ORIGINAL, Arm, answer, original_with, traits_of
from hime_core.engine.values import check_decoding
from hime_core.engine.vlm import VLM
from hime_core.evaluation.benchmark import Benchmark, Question
from hime_core.evaluation.manifest import MANIFEST, MODEL_FILES, ArmRecord, Manifest, PhotoRecord, other_run
from hime_core.evaluation.results import ANSWERS, Results
from hime_core.judging.checker import Checker
from hime_core.profile import Profile

_ASKED_AGAIN, _OPENING_WORDS = 16, 16
_ANSWERING_SHARE = 0.8  # of a run's time; the rest is for checking nouns


def evaluate(
    vlm: VLM,
    profile: Profile,
    benchmark: Benchmark,
    out: PathLike,
    edits: Sequence[Edit | Arm] | None = None,
    *,
    max_new_tokens: int | None = None,
    num_beams: int = 1,
    batch_size: int = defaults.BATCH_SIZE,
    checker: Checker | None = None,
) -> Results:
    """Answer a benchmark with the original model and under each edit, and return the scores.

    Args:
        vlm: The model.
        profile: Its photos, and those that any edit was fitted on, are refused.
        benchmark: Such as `Chair(samples)`.
        out: The run folder. Answers in it are kept, so the same call resumes, and a call with other edits adds to it.
        edits: Edits or arms. By default the profile's default edit. One with beams of its own is compared with the
            original under as many, which is then run too.
        max_new_tokens: By default the benchmark's own limit.
        num_beams: 1 is greedy decoding.
        batch_size: The most questions that are answered between two saves.
        checker: What judges the nouns that labels do not cover. By default the unedited model, with no detector.
    """
    out, arms = Path(out), named_arms([profile.edit()] if edits is None else edits, num_beams)
    used = [arm.edit for arm in arms.values() if arm.edit]
    tokens = benchmark.max_new_tokens if max_new_tokens is None else max_new_tokens
    check_decoding(tokens, num_beams)
    if batch_size < 1:
        raise HimeError("The batch size must be at least 1.")
    profile.model.require_same(vlm.identity)
    for arm in arms.values():
        if (traits := traits_of(arm.decoder)).captions_only and not benchmark.asks_for_text:
            raise HimeError(f"{traits.title} acts on a caption's nouns, and {benchmark.name} asks for yes or no.")
        arm.prepare(vlm)
    checked = check_photos(question.image for question in benchmark.questions)
    benchmark = benchmark.only(checked.readable)
    manifest = Manifest(
        benchmark=benchmark.name,
        model=vlm.identity,
        model_digest=vlm.digest,
        ignored_generation_settings=vlm.ignored_generation_settings,
        precision=vlm.precision,
        max_new_tokens=tokens,
        num_beams=num_beams,
        prompts=sorted({question.prompt for question in benchmark.questions}),
        questions=hashlib.sha256(
            repr(sorted((q.id, q.image_id, q.prompt) for q in benchmark.questions)).encode()
        ).hexdigest(),
        photos=_held_out_photos(benchmark, checked, [profile.provenance.photos, *(e.fitted_on for e in used)]),
        unreadable=checked.problems,
        arms={name: ArmRecord.of(arm) for name, arm in arms.items() if arm is not ORIGINAL},
        scoring=benchmark.details,
    )
    with _claimed(out) if distributed.is_main() else nullcontext():
        manifest = distributed.on_main(partial(_recorded, manifest, out, vlm, benchmark))
        answers: dict[str, dict[str, str]] = {name: {} for name in (ORIGINAL.name, *manifest.arms)} | read_answers(out)

        def missing(questions: Sequence[Question], arm: str) -> list[Question]:
            return [question for question in questions if question.id not in answers[arm]]

        total = sum(len(missing(benchmark.questions, name)) for name in arms)
        with Bar(total=total, desc="Answering") as bar, portion(_ANSWERING_SHARE):
            for batch in slices(benchmark.questions, batch_size * distributed.world_size()):
                lacking = {name: missing(distributed.shard(batch), name) for name in arms}
                for todo, names in groupby(arms, lacking.__getitem__):
                    alike = {name: arms[name] for name in names}
                    with portion(len(todo) * len(alike) / max(total, 1)):
                        written = answer(vlm, [q.photo_prompt for q in todo], list(alike.values()), tokens, num_beams)
                        for name, texts in zip(alike, written, strict=True):
                            new = dict(distributed.gather([(q.id, g.text) for q, g in zip(todo, texts, strict=True)]))
                            Journal(out / ANSWERS).append({"arm": name, "id": key, "text": t} for key, t in new.items())
                            answers[name] |= new
                            bar.update(len(new))

        complete = {name: given for name, given in answers.items() if not missing(benchmark.questions, name)}
        persist = not any(question.private for question in benchmark.questions)
        checker = checker or Checker(vlm, profile.provenance.marks, None, persist=persist)
        with portion(1 - _ANSWERING_SHARE):
            benchmark = benchmark.verified(complete, checker, out)
        return distributed.on_main(partial(_scored, benchmark, complete, manifest, out))


def named_arms(edits: Sequence[Edit | Arm], num_beams: int) -> dict[str, Arm]:
    """A run's arms, after the originals that they are compared with.

    Different arms of one name, such as two profiles' edits of one setting, also get their digests.
    """
    asked = [Arm.of(edit) for edit in edits]
    other_beams = sorted({arm.beams for arm in asked if arm.beams and arm.beams != num_beams})
    arms = [ORIGINAL, *map(original_with, other_beams), *asked]
    distinct = {(arm.name, arm.digest): arm for arm in arms}
    uses = Counter(name for name, _ in distinct)
    return {n if uses[n] == 1 or arm is ORIGINAL else f"{n} #{key[:8]}": arm for (n, key), arm in distinct.items()}


def _recorded(manifest: Manifest, out: Path, vlm: VLM, benchmark: Benchmark) -> Manifest:
    if (out / MANIFEST).exists():
        earlier = Manifest.load(out)
        manifest = manifest.continuing(earlier, out)
        if earlier.model_digest is None and not _answers_as_before(vlm, benchmark, manifest, out):
            raise other_run(out, [MODEL_FILES])
    manifest.save(out)
    return manifest


def _answers_as_before(vlm: VLM, benchmark: Benchmark, manifest: Manifest, out: Path) -> bool:
    """Whether a run that recorded no digest of its model is this model's, by asking some of its questions again."""
    stored = read_answers(out).get(ORIGINAL.name, {})
    asked = [question for question in benchmark.questions if question.id in stored][:_ASKED_AGAIN]
    (again,) = answer(vlm, [q.photo_prompt for q in asked], [ORIGINAL], manifest.max_new_tokens, manifest.num_beams)
    pairs = [(new.text, stored[question.id]) for new, question in zip(again, asked, strict=True)]
    if manifest.precision == "float32":
        return all(new == old for new, old in pairs)
    # In fewer bits, rounding depends on the batch, and sooner or later flips a near-tie in many answers.
    return 2 * sum(new.split()[:_OPENING_WORDS] == old.split()[:_OPENING_WORDS] for new, old in pairs) >= len(pairs)


def _scored(benchmark: Benchmark, answers: dict[str, dict[str, str]], manifest: Manifest, out: Path) -> Results:
    results = benchmark.score_against(answers, manifest.baseline)
    results.model = manifest.model.name
    results.details |= {
        "precision": manifest.precision,
        "token limit": manifest.max_new_tokens,
        "beams": manifest.num_beams,
    }
    if manifest.unreadable:
        results.details["unreadable photos"] = len(manifest.unreadable)
        results.arms[0].warnings += [f"Left out of every arm: {problem}" for problem in manifest.unreadable]
    if "repetition_penalty" in manifest.ignored_generation_settings:
        results.details["the checkpoint's repetition penalty"] = "not applied"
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


def _held_out_photos(
    benchmark: Benchmark, checked: CheckedPhotos, fitted_on: Sequence[Sequence[CalibrationPhoto]]
) -> dict[str, PhotoRecord]:
    """Check that no photo was fitted on, under its own name or another."""
    digests, sketches = set(), defaultdict(set)
    for photo in chain(*fitted_on):
        digests.add(photo.digest)
        sketches[photo.image_id].add(photo.sketch)
    photos, seen = {}, []
    for question, *_ in benchmark.by_photo():
        marks = checked.readable[question.image]
        # An id alone proves nothing: two datasets may both count from 1.
        if marks.digest in digests or any(look_alike(other, marks.sketch) for other in sketches[question.image_id]):
            seen.append(question.image.name)
        photos[question.image_id] = PhotoRecord(path=str(question.image.absolute()), digest=marks.digest)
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

"""Choosing a method's setting: screen many cheaply, then caption with the best few and keep only what does no harm."""

import random
from collections.abc import Sequence
from pathlib import Path

from hime_core.common.errors import HimeError
from hime_core.common.files import PathLike
from hime_core.common.keys import file_digest, work_key
from hime_core.data.datasets import Sample
from hime_core.data.photo_checks import check_photos
from hime_core.editing.provenance import Measurement, Tuned
from hime_core.editing.settings import Setting
from hime_core.engine.arms import ORIGINAL
from hime_core.engine.vlm import VLM
from hime_core.evaluation.benchmark import Benchmark
from hime_core.evaluation.chair import LENGTH_TOLERANCE, REPETITION_TOLERANCE, VAGUE_TOLERANCE, Chair
from hime_core.evaluation.intervals import TOO_FEW
from hime_core.evaluation.pope import Pope
from hime_core.evaluation.results import ArmScores
from hime_core.evaluation.runner import evaluate, read_answers
from hime_core.judging.checker import shipped_calibration
from hime_core.methods import find_method
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary
from hime_core.profile import Profile
from hime_core.workflows.calibrate_marks import calibrate_marks
from hime_core.workflows.screening import Screen

TUNING_SHARE = 0.3
MIN_PHOTOS = 8
ACCURACY_TOLERANCE = 1.0  # points of POPE accuracy


def split(samples: Sequence[Sample], seed: int = 0) -> tuple[list[Sample], list[Sample]]:
    """Photos to fit on and photos to choose on. A photo's several pairs stay on one side, as do its copies."""
    digests = [file_digest(sample.image) for sample in samples]
    ids = sorted(set(digests))
    if len(ids) < MIN_PHOTOS:
        raise HimeError(
            f"Tuning needs at least {MIN_PHOTOS} photos, and a few hundred to work well; there are {len(ids)}."
        )
    held_out = set(random.Random(seed).sample(ids, round(TUNING_SHARE * len(ids))))
    return (
        [sample for sample, digest in zip(samples, digests, strict=True) if digest not in held_out],
        list({digest: sample for sample, digest in zip(samples, digests, strict=True) if digest in held_out}.values()),
    )


def tune(
    vlm: VLM,
    profile: Profile,
    samples: Sequence[Sample],
    work: PathLike,
    method: str | None = None,
    *,
    vocabulary: Vocabulary | None = None,
    screen_photos: int = 64,
    finalists: int = 3,
) -> Profile:
    """Search for a method's best setting. Returns `profile` with that setting, its scores and calibrated marks.

    Args:
        vlm: The model that the profile was fitted for.
        profile: It is not changed.
        samples: Labelled photos that the profile was not fitted on.
        work: A folder in which finished steps are kept, so that the same call resumes.
        method: By default the profile's first.
        vocabulary: The object words that count. By default ours.
        screen_photos: How many photos every candidate setting is screened on.
        finalists: How many of the candidates then caption all the photos.
    """
    if screen_photos < 1 or finalists < 1:
        raise HimeError("Tuning needs at least one photo to screen on and one finalist.")
    work, prompt, vocabulary = Path(work), profile.provenance.prompt, vocabulary or coco_vocabulary()
    samples = check_photos(sample.image for sample in samples).keep(samples)
    start = profile.setting(method or profile.methods[0], paper=True)
    chair = Chair(samples, "tuning photos", vocabulary=vocabulary, prompt=prompt, any_noun=False)
    few = samples[:screen_photos]

    def run_folder(benchmark: Benchmark) -> Path:
        return work / f"{benchmark.name}-{work_key(model=vlm, profile=profile, questions=benchmark.questions)}"

    evaluate(vlm, profile, chair, captioned := run_folder(chair), [])
    captions = read_answers(captioned)[ORIGINAL.name]
    journal = captioned / "screening.jsonl"
    screen = Screen(vlm, few, [captions[s.image_id] for s in few], prompt, vocabulary, journal)
    edits = [profile.edit(**dict(setting)) for setting in _search(profile, start, screen)[:finalists]]

    original, *arms = evaluate(vlm, profile, chair, captioned, edits).arms
    by_label = {edit.label: edit for edit in edits}
    ranked = sorted((arm for arm in arms if arm.name in by_label), key=_hallucination)

    def answers_as_well(arm: ArmScores) -> bool:
        pope = Pope.from_samples(few)
        results = evaluate(vlm, profile, pope, run_folder(pope), [by_label[arm.name]])
        return next(a for a in results.arms if a.name == arm.name).differences["accuracy"].change >= -ACCURACY_TOLERANCE

    harmless = [arm for arm in ranked if keeps_quality(original, arm)]
    winner = next((a for a in harmless if _hallucination(a) < _hallucination(original) and answers_as_well(a)), None)
    best = winner or (harmless or ranked)[0]
    measured = Measurement(
        photos=len(samples),
        vocabulary=str(chair.details["vocabulary"]),
        original=original.scores,
        edited=best.scores,
        verdict=best.verdict or TOO_FEW,
    )
    if not shipped_calibration(vlm.identity):
        profile = profile.recording(
            marks=calibrate_marks(vlm, profile, samples, work, vocabulary) or profile.provenance.marks
        )
    return profile.with_tuned(
        Tuned(setting=by_label[best.name].setting, beats_original=bool(winner), measured=measured)
    )


def keeps_quality(original: ArmScores, edited: ArmScores) -> bool:
    """Whether recall, length and fluency are as good as the original's, within the tolerances."""
    before, after = ({name: score or 0.0 for name, score in arm.scores.items()} for arm in (original, edited))
    return (
        after["recall_without_person"] >= before["recall_without_person"]
        and abs(after["words"] - before["words"]) <= LENGTH_TOLERANCE * before["words"]
        and after["repetition"] <= before["repetition"] + REPETITION_TOLERANCE
        and after["vague"] <= before["vague"] * (1 + VAGUE_TOLERANCE)
    )


def _hallucination(arm: ArmScores) -> float:
    """CHAIRs runs at about twice CHAIRi, so this weighs the two alike."""
    return (arm.scores["chair_s"] or 0.0) + 2 * (arm.scores["chair_i"] or 0.0)


def _search(profile: Profile, start: Setting, screen: Screen) -> list[Setting]:
    """One pass of coordinate descent. Returns the settings tried, best first."""
    method, best, losses = find_method(start.method), start, dict[Setting, float]()
    for axis in method.search_axes(profile.pair_styles, profile.model.depth):
        for setting in (best, *(best.but(**change) for change in axis)):
            setting = setting.but(k=min(setting.k, profile.rank(setting)))
            edit = profile.edit(**dict(setting))
            if edit.factors:  # HIS can leave a short range with no strength at all
                losses[setting] = screen(edit).loss - method.screening_bonus(setting)
        best = min(losses, key=losses.__getitem__, default=start)
    settled = {name: getattr(best, name) for name in method.screened_only}
    return sorted((setting for setting in losses if setting.but(**settled) == setting), key=losses.__getitem__)

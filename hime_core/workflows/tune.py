"""Choosing a method's setting: find a few candidates, caption with them, and keep only one that loses nothing."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path

from hime_core.analysis.calibration import Calibration
from hime_core.common.errors import HimeError
from hime_core.common.files import PathLike
from hime_core.common.keys import file_digest
from hime_core.common.progress import portion
from hime_core.data.datasets import Sample
from hime_core.data.photo_checks import check_photos
from hime_core.editing.edit import Edit
from hime_core.editing.provenance import Tuned
from hime_core.editing.settings import Setting
from hime_core.engine.vlm import VLM
from hime_core.judging.checker import shipped_calibration
from hime_core.judging.detector import Detector
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary
from hime_core.profile import Profile
from hime_core.workflows.calibrate_marks import calibrate_marks
from hime_core.workflows.screening import Screen
from hime_core.workflows.trials import Trials

TUNING_SHARE = 0.3
MIN_PHOTOS = 8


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
    detector: Callable[[], Detector] | None = Detector,
    vocabulary: Vocabulary | None = None,
    screen_photos: int = 64,
    finalists: int = 3,
) -> Profile:
    """Search for a method's best setting. Returns `profile` with that setting, its scores and calibrated marks.

    Args:
        vlm: The model that the profile was fitted for.
        profile: It is not changed.
        samples: Photos that the profile was not fitted on. Unless all have labels, the unedited model judges.
        work: A folder in which finished steps are kept, so that the same call resumes.
        method: By default the profile's first.
        detector: Called to make one only where it can calibrate the marks: for a model that has no shipped
            calibration, and photos that have no labels. With None, such marks stay uncalibrated.
        vocabulary: The object words that count against labels. By default ours.
        screen_photos: How many photos every candidate setting is screened on, and a finalist is asked questions about.
        finalists: How many of the candidates at most then caption all the photos.
    """
    if screen_photos < 1 or finalists < 1:
        raise HimeError("Tuning needs at least one photo to screen on and one finalist.")
    profile.model.require_same(vlm.identity)
    work, vocabulary = Path(work), vocabulary or coco_vocabulary()
    start = profile.setting(method or profile.methods[0], paper=True)
    samples = check_photos(sample.image for sample in samples).keep(samples)
    trials = Trials(vlm, profile, samples, work, vocabulary)
    with portion(0.15):
        originals = trials.originals
    if not shipped_calibration(vlm.identity):
        with portion(0.1):
            marks = calibrate_marks(vlm, samples, originals, work, vocabulary, detector)
        trials.profile = profile = profile.recording(marks=marks or profile.provenance.marks)

    if profile.method(start.method).is_screened:
        few = Calibration(vlm, samples[:screen_photos], profile.provenance.prompt, vocabulary, seed=0)
        screen = Screen(few, [originals[s.image_id] for s in few.samples], trials.folder / "screening.jsonl")
        with portion(0.3):
            edits = _search(profile, start, screen)[:finalists]
        edits.sort(key=lambda edit: trials.measure(edit).invented_share)
    else:
        edits = _in_order(profile, start)[:finalists]
    tried = []
    for edit in edits:
        measured, losses = trials.measure(edit), trials.losses(edit, screen_photos)
        wins = measured.invented_share < 1 and not losses
        tried.append(Tuned(setting=edit.setting, beats_original=wins, measured=measured, losses=losses))
        if wins:
            break
    best = min(tried, key=lambda one: (not one.beats_original, len(one.losses), one.measured.invented_share))
    return profile.with_tuned(best).recording(invented=trials.invented())


def _in_order(profile: Profile, start: Setting) -> list[Edit]:
    """The starting setting, and then each single change to it."""
    axes = profile.method(start.method).search_axes(profile.pair_styles, profile.model.depth)
    settings = dict.fromkeys([start, *(start.but(**change) for axis in axes for change in axis)])
    return [profile.edit(**dict(setting)) for setting in settings]


def _search(profile: Profile, start: Setting, screen: Screen) -> list[Edit]:
    """One pass of coordinate descent. Returns the edits tried, best first."""
    best, losses = start, dict[Setting, float]()
    for axis in profile.method(start.method).search_axes(profile.pair_styles, profile.model.depth):
        for setting in (best, *(best.but(**change) for change in axis)):
            setting = setting.but(k=min(setting.k, profile.rank(setting)))
            edit = profile.edit(**dict(setting))
            if edit.factors:  # HIS can leave a short range with no strength at all
                losses[setting] = screen(edit).loss
        best = min(losses, key=losses.__getitem__, default=start)
    return [profile.edit(**dict(setting)) for setting in sorted(losses, key=losses.__getitem__) or [start]]

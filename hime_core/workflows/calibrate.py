"""From a model and some photos to a tuned profile, in steps that are each done only once."""

from collections.abc import Callable, Sequence
from typing import Any

from hime_core.common.files import PathLike
from hime_core.common.progress import portion
from hime_core.data.datasets import Sample
from hime_core.data.photo_checks import check_photos
from hime_core.engine.vlm import VLM
from hime_core.judging.detector import Detector
from hime_core.methods import METHODS, find_method
from hime_core.objects.vocabulary import Vocabulary
from hime_core.profile import Profile
from hime_core.workflows.fit import check_fit, fit
from hime_core.workflows.tune import split, tune

_PAIRS_FOR_HIS = 160  # where the method to tune needs nothing else of them


def calibrate(
    vlm: VLM,
    samples: Sequence[Sample],
    work: PathLike,
    method: str | None = None,
    *,
    profile: Profile | None = None,
    detector: Callable[[], Detector] | None = Detector,
    vocabulary: Vocabulary | None = None,
    screen_photos: int = 64,
    finalists: int = 3,
) -> Profile:
    """Fit on most of the photos, which need no labels, and tune on the rest. Returns the tuned profile.

    Given a `profile`, fit nothing and tune that on all the photos. The other arguments are those of `tune`. A slow
    method is fitted only if it is the one to tune.
    """
    tuned = find_method(method or next(iter(METHODS)))
    methods = [name for name, each in METHODS.items() if each is tuned or not each.is_slow]
    if profile is None:
        check_fit(vlm, samples, (), methods)
        checked = check_photos(sample.image for sample in samples)
        fitting, samples = split(checked.keep(samples))
        pairs = _PAIRS_FOR_HIS if tuned.is_slow else None
        with portion(0.65 if tuned.is_slow else 0.2):
            profile = fit(vlm, fitting, max_pairs=pairs, methods=methods, vocabulary=vocabulary, work=work)
        profile = profile.recording(unreadable=checked.problems)
    options: dict[str, Any] = {"screen_photos": screen_photos, "finalists": finalists, "vocabulary": vocabulary}
    with portion(0.35 if tuned.is_slow else 0.8):
        return tune(vlm, profile, samples, work, method, detector=detector, **options)

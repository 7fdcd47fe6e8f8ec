"""The one slow step: from calibration photos to a profile."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, get_args

from hime_core.analysis import his
from hime_core.analysis.calibration import Calibration
from hime_core.analysis.capture import require_short
from hime_core.common import defaults, distributed
from hime_core.common.errors import HimeError
from hime_core.common.files import PathLike
from hime_core.common.keys import work_key
from hime_core.common.progress import portion
from hime_core.data.datasets import Sample, require_labels
from hime_core.data.photo_checks import CheckedPhotos, check_photos
from hime_core.editing.provenance import CalibrationPhoto, Provenance
from hime_core.editing.settings import PairStyle
from hime_core.engine.vlm import VLM
from hime_core.methods import METHODS, find_method
from hime_core.methods.base import Method
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary
from hime_core.profile import Profile

NEED_LABELS = frozenset({"swap", "add"})  # of the pair styles
_PAIRS_SHARE = 0.25  # of the time, beside a slow method
_CHOICES: dict[str, Any] = {
    "attention": "softmax weights in fp32, averaged over heads",
    "histogram": f"{his.BINS} equal bins on [0, 1] over all J x J entries, padding left out, pooled over pairs",
    "smoothing": f"{his.SMOOTHING:g} added to every bin before normalising",
    "his_complement": "1 minus HIS min-max scaled over all decoder layers",
    "pooling": "column mean of the attention map (hime); plain mean over all tokens (nullu)",
    "hidden_state": "the decoder block's output, before any final norm, not centred",
    "matrices": "W_up @ N and N @ W_down in torch's layout; gate_proj untouched",
    "layers": "counted from 0, half-open ranges",
}


def fit(
    vlm: VLM,
    samples: Sequence[Sample],
    *,
    prompt: str = defaults.PROMPT,
    pairs: Sequence[str] = (),
    max_pairs: int | None = None,
    methods: Sequence[str] | None = None,
    vocabulary: Vocabulary | None = None,
    seed: int = 0,
    work: PathLike | None = None,
) -> Profile:
    """Measure each layer's HIS and fit the methods. Returns a profile that is not yet tuned.

    Args:
        vlm: The model.
        samples: Photos, which need no labels. Any that cannot be read are left out.
        prompt: What the model is asked about each photo.
        pairs: The pair styles. By default `given` if the dataset has pairs, `swap` if it has labels, and else `own`.
        max_pairs: The most pairs of each style to use.
        methods: The names of those to fit. By default all.
        vocabulary: The categories that the labels speak of. By default COCO's.
        seed: For building pairs, and for everything that is sampled.
        work: A folder in which the fit is saved as it goes, so that the same call resumes.
    """
    methods = methods or list(METHODS)
    styles, chosen = check_fit(vlm, samples, pairs, methods), [find_method(name) for name in methods]
    if max_pairs is not None and max_pairs < 1:
        raise HimeError("The number of pairs must be at least 1.")
    checked, quick = check_photos(sample.image for sample in samples), [m for m in chosen if not m.is_slow]
    words = vocabulary or coco_vocabulary()
    calibration = Calibration(vlm, checked.keep(samples), prompt, words, seed, Path(work) if work else None)
    choices = _CHOICES | {method.name: method.constants() for method in quick}

    def from_pairs() -> Profile:
        provenance = Provenance(
            model=vlm.identity,
            precision=vlm.precision,
            prompt=prompt,
            photos=recorded_photos(calibration.samples, checked),
            pairs={style: calibration.measure_pairs(style, max_pairs) for style in styles},
            choices=choices,
            seed=seed,
        )
        stored = {name: fitted for method in quick for name, fitted in method.fit(calibration).items()}
        return Profile(provenance, calibration.scores, stored)

    slow = [method for method in chosen if method.is_slow]
    with portion(_PAIRS_SHARE if slow else 1):
        if calibration.work:
            key = work_key(calibration=calibration, styles=styles, max_pairs=max_pairs, choices=choices)
            path = calibration.work / f"pairs-{key}.safetensors"
            if not distributed.on_main(path.exists):
                distributed.on_main(partial(from_pairs().save, path))
            profile = distributed.on_main(partial(Profile.load, path))
        else:
            profile = from_pairs()
    for method in slow:
        with portion((1 - _PAIRS_SHARE) / len(slow)):
            profile = with_method(profile, method, calibration)
    return profile.recording(unreadable=checked.problems)


def recorded_photos(samples: Sequence[Sample], checked: CheckedPhotos) -> list[CalibrationPhoto]:
    return [CalibrationPhoto(image_id=s.image_id, **checked.readable[s.image]._asdict()) for s in samples]


def with_method(profile: Profile, method: Method, calibration: Calibration) -> Profile:
    """Fit a method that needs no more of the pairs than their HIS, in place of any earlier fit and tuning of it."""
    stored, known = method.fit(replace(calibration, scores=profile.scores)), profile.provenance
    return replace(profile, subspaces={**profile.subspaces, **stored}).recording(
        choices=known.choices | {method.name: method.constants()},
        tuned={name: tuned for name, tuned in known.tuned.items() if name != method.name},
    )


def check_fit(vlm: VLM, samples: Sequence[Sample], pairs: Sequence[Any], methods: Sequence[str]) -> list[PairStyle]:
    """Raise, before any slow work, for what would stop a fit. Returns the pair styles that it will use."""
    if not samples:
        raise HimeError("There are no photos to fit on.")
    built = "swap" if all(sample.objects is not None for sample in samples) else "own"
    styles = list(dict.fromkeys(pairs)) or ["given" if any(sample.truthful for sample in samples) else built]
    if unknown := [style for style in styles if style not in get_args(PairStyle)]:
        raise HimeError(f"The pair style must be one of {', '.join(get_args(PairStyle))}, not {unknown[0]!r}.")
    if NEED_LABELS & set(styles):
        require_labels(samples, "these pairs")
    for sample in samples:
        texts = [" ".join(sample.captions)] if NEED_LABELS & set(styles) else []
        for text in [*texts, sample.truthful, sample.hallucinated] if "given" in styles else texts:
            if text is None:
                raise HimeError(f"{sample.where}: no pair is given; add one, or build all pairs with --pairs swap.")
            require_short(vlm, text, sample.where)
    for name in methods:
        find_method(name).check(vlm)
    return styles

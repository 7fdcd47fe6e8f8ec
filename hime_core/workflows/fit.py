"""The one slow step: from calibration photos to a profile."""

from collections.abc import Sequence
from typing import Any, get_args

from hime_core.analysis import his
from hime_core.analysis.calibration import Calibration
from hime_core.analysis.capture import require_short
from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.data.datasets import Sample, require_labels
from hime_core.data.photo_checks import check_photos
from hime_core.editing.provenance import CalibrationPhoto, Provenance
from hime_core.editing.settings import PairStyle
from hime_core.engine.vlm import VLM
from hime_core.methods import METHODS, find_method
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary
from hime_core.profile import Profile

_CHOICES = {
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
) -> Profile:
    """Measure each layer's HIS and fit the methods' directions. Returns a profile that is not yet tuned.

    Args:
        vlm: The model.
        samples: Photos with labels or caption pairs. Any that cannot be read are left out.
        prompt: What the model is asked about each photo.
        pairs: The pair styles. By default `given` if the dataset has pairs, and otherwise `swap`.
        max_pairs: The most pairs of each style to use.
        methods: The names of those to fit. By default all, but the slow ones only if every photo has labels.
        vocabulary: The object words that count. By default ours.
        seed: For building pairs, and for everything that is sampled.
    """
    labelled = all(sample.objects is not None for sample in samples)
    methods = methods or [name for name, method in METHODS.items() if labelled or not method.is_slow]
    styles, chosen = check_fit(vlm, samples, pairs, methods), [find_method(name) for name in methods]
    if set(styles) != {"given"} or any(method.is_slow for method in chosen):
        require_labels(samples, "this fit")
    if max_pairs is not None and max_pairs < 1:
        raise HimeError("The number of pairs must be at least 1.")
    checked = check_photos(sample.image for sample in samples)
    samples, tokens = checked.keep(samples), max(defaults.NEW_TOKENS, *(method.caption_tokens for method in chosen))
    calibration = Calibration(vlm, samples, prompt, vocabulary or coco_vocabulary(), seed, tokens)
    provenance = Provenance(
        model=vlm.identity,
        precision=vlm.precision,
        prompt=prompt,
        photos=[CalibrationPhoto(image_id=s.image_id, **checked.readable[s.image]._asdict()) for s in samples],
        unreadable=checked.problems,
        pairs={style: calibration.measure_pairs(style, max_pairs) for style in styles},
        choices={**_CHOICES, "vocabulary": calibration.vocabulary.name} | {m.name: m.constants() for m in chosen},
        seed=seed,
    )
    subspaces = {name: subspace for method in chosen for name, subspace in method.fit(calibration).items()}
    return Profile(provenance, calibration.scores, subspaces)


def check_fit(vlm: VLM, samples: Sequence[Sample], pairs: Sequence[Any], methods: Sequence[str]) -> list[PairStyle]:
    """Raise, before any slow work, for what would stop a fit. Returns the pair styles that it will use."""
    if not samples:
        raise HimeError("There are no photos to fit on.")
    styles = list(dict.fromkeys(pairs)) or ["given" if any(sample.truthful for sample in samples) else "swap"]
    if unknown := [style for style in styles if style not in get_args(PairStyle)]:
        raise HimeError(f"The pair style must be one of {', '.join(get_args(PairStyle))}, not {unknown[0]!r}.")
    for sample in samples:
        texts = [" ".join(sample.captions)] if "swap" in styles or "add" in styles else []
        for text in [*texts, sample.truthful, sample.hallucinated] if "given" in styles else texts:
            if text is None:
                raise HimeError(f"{sample.where}: no pair is given; add one, or build all pairs with --pairs swap.")
            require_short(vlm, text, sample.where)
    for name in methods:
        find_method(name).check(vlm)
    return styles

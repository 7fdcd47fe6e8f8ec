"""The one slow step: from calibration photos to a profile."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import Any, get_args

import torch

from hime_core.analysis import his
from hime_core.analysis.capture import capture, require_short, rows_to_capture
from hime_core.analysis.svd import Subspace, leading_directions
from hime_core.common import defaults, distributed
from hime_core.common.errors import HimeError
from hime_core.common.progress import batches
from hime_core.data.datasets import Sample, require_labels
from hime_core.data.pairs import Pair, PairBuilder
from hime_core.data.photo_checks import check_photos
from hime_core.editing.edit import Edit
from hime_core.editing.provenance import CalibrationPhoto, Provenance
from hime_core.editing.settings import PairStyle
from hime_core.engine.inputs import PhotoPrompt, Query
from hime_core.engine.vlm import VLM
from hime_core.methods.grounded import statistics as grounded
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary
from hime_core.profile import LayerScores, Profile, pair_subspaces

_GRADIENT_ROWS = 8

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
    with_grounded: bool = True,
    vocabulary: Vocabulary | None = None,
    seed: int = 0,
) -> Profile:
    """Fit HIS and every method's directions.

    `pairs` names the pair styles: by default `given` if the dataset has pairs, else `swap`. At most `max_pairs`
    of each are used. `grounded` is fitted if every photo has labels, against the words of `vocabulary`.
    """
    vocabulary = vocabulary or coco_vocabulary()
    styles = _styles(samples, pairs)
    if max_pairs is not None and max_pairs < 1:
        raise HimeError("The number of pairs must be at least 1.")
    require_short_pairs(vlm, samples, styles)
    checked = check_photos(sample.image for sample in samples)
    samples = checked.keep(samples)
    photos = [CalibrationPhoto(image_id=s.image_id, **checked.readable[s.image]._asdict()) for s in samples]
    with_grounded = with_grounded and all(sample.objects is not None for sample in samples)
    if with_grounded:
        grounded.statistics_device(vlm)  # a lack of memory is found before the slow part
    tokens = grounded.ROUNDS[0].caption_tokens if with_grounded else defaults.NEW_TOKENS
    captions = _own_captions(vlm, samples, prompt, tokens) if with_grounded or "own" in styles else []
    builder = PairBuilder(samples, coco_vocabulary(), lambda text: len(vlm.answer_ids(text)), seed)

    scores: dict[PairStyle, LayerScores] = {}
    subspaces: dict[str, Subspace] = {}
    counts: dict[PairStyle, int] = {}
    for style in styles:
        built = _build_pairs(vlm, style, samples, captions, builder)[:max_pairs]
        scores[style], directions = _fit_pairs(vlm, built, prompt, seed, f"Capturing {style} pairs")
        subspaces |= zip(pair_subspaces(style), directions, strict=True)
        counts[style] = len(built)
    choices: dict[str, Any] = {**_CHOICES, "vocabulary": vocabulary.name}
    if with_grounded:
        choices["grounded"] = grounded.CHOICES
    provenance = Provenance(
        model=vlm.identity,
        precision=vlm.precision,
        prompt=prompt,
        photos=photos,
        unreadable=checked.problems,
        pairs=counts,
        choices=choices,
        seed=seed,
    )
    profile = Profile(provenance, scores, subspaces)
    return _with_grounded(vlm, profile, samples, captions, vocabulary) if with_grounded else profile


def require_short_pairs(vlm: VLM, samples: Sequence[Sample], styles: Sequence[str]) -> None:
    """Check, before any slow work, the texts that pairs of these styles are made from."""
    for sample in samples:
        if "given" in styles:
            require_short(vlm, sample.truthful or "", sample.where)
            require_short(vlm, sample.hallucinated or "", sample.where)
        if "swap" in styles or "add" in styles:
            require_short(vlm, " ".join(sample.captions), sample.where)


def default_style(samples: Sequence[Sample]) -> PairStyle:
    return "given" if any(sample.truthful for sample in samples) else "swap"


def _styles(samples: Sequence[Sample], asked: Sequence[Any]) -> list[PairStyle]:
    if not samples:
        raise HimeError("There are no photos to fit on.")
    styles = list(dict.fromkeys(asked)) or [default_style(samples)]
    for style in styles:
        if style not in get_args(PairStyle):
            raise HimeError(f"The pair style must be one of {', '.join(get_args(PairStyle))}, not {style!r}.")
        if style != "given":
            require_labels(samples, "building pairs")
        elif unpaired := next((sample for sample in samples if sample.truthful is None), None):
            raise HimeError(f"{unpaired.where}: no pair is given; add one, or build all pairs with --pairs swap.")
    return styles


def encode_all(vlm: VLM, samples: Sequence[Sample], prompt: str) -> list[Query]:
    return list(_encode_each(vlm, samples, prompt))


def _encode_each(vlm: VLM, samples: Sequence[Sample], prompt: str) -> Generator[Query, None, None]:
    return vlm.encode_each([PhotoPrompt(sample.image, prompt, not sample.private) for sample in samples])


def _own_captions(vlm: VLM, samples: Sequence[Sample], prompt: str, tokens: int, edit: Edit | None = None) -> list[str]:
    return distributed.gather(
        [
            text
            for batch in batches(distributed.shard(samples), defaults.BATCH_SIZE, "Captioning")
            for text in vlm.answer(encode_all(vlm, batch, prompt), edit, tokens)
        ]
    )


def _build_pairs(
    vlm: VLM, style: PairStyle, samples: Sequence[Sample], captions: list[str], builder: PairBuilder
) -> list[tuple[Sample, Pair]]:
    pairs: list[Pair | None]
    if style == "given":
        pairs = [Pair(sample.truthful or "", sample.hallucinated or "") for sample in samples]
    elif style == "own":
        openings = [vlm.tokenizer.decode(vlm.answer_ids(text)[: defaults.NEW_TOKENS]).strip() for text in captions]
        pairs = list(map(builder.own, samples, openings))
    else:
        pairs = list(map(builder.swap if style == "swap" else builder.add, samples))
    built = [(sample, pair) for sample, pair in zip(samples, pairs, strict=True) if pair]
    if not built:
        raise HimeError(f"No {style} pair can be built: no caption names an object that its photo is labelled with.")
    return built


def _fit_pairs(
    vlm: VLM, pairs: list[tuple[Sample, Pair]], prompt: str, seed: int, description: str
) -> tuple[LayerScores, list[Subspace]]:
    pairs = sorted(pairs, key=lambda item: len(item[1].hallucinated))  # like lengths together waste less on padding
    longest = max(len(vlm.answer_ids(text)) for _, pair in pairs for text in pair)
    longest += len(encode_all(vlm, [pairs[-1][0]], prompt)[0])
    pairs, captured = list(distributed.shard(pairs)), []
    with closing(_encode_each(vlm, [sample for sample, _ in pairs], prompt)) as queries:
        for batch in batches(pairs, rows_to_capture(vlm, longest), description):
            sides = zip(*(pair for _, pair in batch), strict=True)
            true, false = capture(vlm, list(islice(queries, len(batch))), *sides)
            captured.append((true.counts, false.counts, true.features - false.features))
    truthful, hallucinated, differences = zip(*distributed.gather(captured), strict=True)
    p, q = torch.cat(truthful).double().numpy(), torch.cat(hallucinated).double().numpy()
    scores = LayerScores(his.his(p.sum(0), q.sum(0)), *his.interval(p, q, seed))
    return scores, [leading_directions(pooled, vlm.device) for pooled in torch.cat(differences).unbind(1)]


def _with_grounded(
    vlm: VLM, profile: Profile, samples: Sequence[Sample], captions: list[str], vocabulary: Vocabulary
) -> Profile:
    """`captions` are the original's. Each later round writes its own, under the untuned edit so far."""
    prompt, seed, weights = profile.provenance.prompt, profile.provenance.seed, grounded.photo_weights(samples)
    statistics, edit = grounded.Statistics(vlm, vocabulary, captions), None
    for number, this in enumerate(grounded.ROUNDS, 1):
        if edit:
            captions = _own_captions(vlm, samples, prompt, this.caption_tokens, edit)
        spoken = [(index, *row) for index, row in enumerate(zip(samples, captions, weights, strict=True)) if row[1]]
        longest = len(encode_all(vlm, samples[:1], prompt)[0]) + this.caption_tokens
        rows = min(_GRADIENT_ROWS, vlm.rows_that_fit(longest, copies=8))
        description = f"Taking gradients, round {number} of {len(grounded.ROUNDS)}"
        for batch in batches(spoken[distributed.rank() :: distributed.world_size()], rows, description):
            indices, photos, texts, shares = zip(*batch, strict=True)
            thorough = [i for i in indices if i < grounded.FISHER_CAPTIONS_PER_DIMENSION * vlm.identity.width]
            seeds = [seed * len(samples) + index for index in thorough]
            statistics.add(encode_all(vlm, photos, prompt), texts, photos, shares, seeds, edit)
        profile = replace(profile, subspaces=profile.subspaces | {"grounded": statistics.solve(this)})
        edit = profile.edit("grounded")
    return profile

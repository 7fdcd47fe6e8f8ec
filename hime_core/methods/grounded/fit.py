"""Fitting `grounded` in two rounds. The second captions the photos under the first's edit, and corrects its errors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hime_core.analysis import object_mass
from hime_core.analysis.calibration import Calibration
from hime_core.common import distributed
from hime_core.common.progress import batches
from hime_core.data.datasets import Sample
from hime_core.editing.edit import Edit, Subspace
from hime_core.methods.base import Method
from hime_core.methods.grounded.statistics import DAMPING, VAGUE_WEIGHT, Statistics


class Round(NamedTuple):
    recall_weight: float  # of log T against log H; higher under an edit, where little of H is left to trade
    weight: float  # of this round's gradient in the sum


ROUNDS = (Round(recall_weight=0.8, weight=1), Round(recall_weight=1.8, weight=0.5))
LATER_CAPTION_TOKENS = 64
SIMILARITY_LIMIT = 0.015  # photos that are more like the rest than this share their weight
# The Fisher matrix and the vague words settle long before the objects do, and each costs a backward pass.
FISHER_CAPTIONS_PER_DIMENSION = 0.25
_ROWS = 8

CONSTANTS = object_mass.CONSTANTS | {
    "rounds": [each._asdict() for each in ROUNDS],
    "later_caption_tokens": LATER_CAPTION_TOKENS,
    "vague_weight": VAGUE_WEIGHT,
    "damping": DAMPING,
    "similarity_limit": SIMILARITY_LIMIT,
}


def fit_rounds(method: Method, calibration: Calibration) -> Subspace:
    vlm, samples, captions = calibration.vlm, calibration.samples, calibration.original_captions
    statistics, weights, edit = Statistics(vlm, calibration.vocabulary, captions), photo_weights(samples), None
    setting, tokens = method.default(vlm.identity), method.caption_tokens
    for number, this in enumerate(ROUNDS, 1):
        if edit:
            captions = calibration.captions(tokens := LATER_CAPTION_TOKENS, edit)
        spoken = [(index, *row) for index, row in enumerate(zip(samples, captions, weights, strict=True)) if row[1]]
        rows = min(_ROWS, vlm.rows_that_fit(len(calibration.queries(samples[:1])[0]) + tokens, copies=8))
        description = f"Taking gradients, round {number} of {len(ROUNDS)}"
        for batch in batches(spoken[distributed.rank() :: distributed.world_size()], rows, description):
            indices, photos, texts, shares = zip(*batch, strict=True)
            sampled = [index for index in indices if index < FISHER_CAPTIONS_PER_DIMENSION * vlm.identity.width]
            seeds = [calibration.seed * len(samples) + index for index in sampled]
            statistics.add(calibration.queries(photos), texts, photos, shares, seeds, edit)
        subspace = statistics.solve(*this)
        edit = Edit(method.label(setting), setting, vlm.identity, method.factors(setting, subspace, calibration.his))
    return subspace


def photo_weights(samples: Sequence[Sample]) -> list[float]:
    """Less than 1 for photos whose labels many others have. A set full of bathrooms would teach "sink sink sink"."""
    things = [(sample.objects or frozenset()) - {"person"} for sample in samples]
    names = sorted(frozenset().union(*things))
    labels = torch.nn.functional.normalize(torch.tensor([[float(name in own) for name in names] for own in things]))
    likeness = (labels @ (labels.T @ labels) * labels).sum(1) / len(samples)  # the mean squared cosine to all photos
    return (SIMILARITY_LIMIT / likeness.clamp(min=SIMILARITY_LIMIT)).tolist()

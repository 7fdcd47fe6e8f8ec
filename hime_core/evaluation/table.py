"""The contents of `table.json`: the paper's Table 1, and what it takes to make it again."""

import random
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel

from hime_core.common.errors import HimeError
from hime_core.data.datasets import Sample
from hime_core.evaluation.intervals import Counts, Formula, Metric, totals

SAMPLES, SAMPLE_SIZE = 3, 500  # the size is the paper's
# In the order of the columns. The first three are the paper's.
COLUMNS = {
    "chair_s": Metric("CHAIRs", -1),
    "chair_i": Metric("CHAIRi", -1),
    "bleu": Metric("BLEU", 1),
    "recall_without_person": Metric("Recall", 1),
    "words": Metric("Words", 0),
    "repetition": Metric("Repetition", -1),
    "other_denied": Metric("Other denied", -1),
    "other_confirmed": Metric("Other confirmed", 1),
}


class Spread(NamedTuple):
    mean: float
    deviation: float  # the standard deviation of the samples' scores, with n - 1


class Row(BaseModel):
    title: str
    arm: str  # with all its parameters, as `--edit` takes it
    baseline: str | None  # the title of the row that its verdict is about
    verdict: str | None  # from all the photos, paired
    scores: dict[str, Spread]
    seconds: float | None = None
    gigabytes: float | None = None


class Table(BaseModel):
    model: str
    data: str
    rows: list[Row]
    samples: list[list[str]]  # the image ids of each
    details: dict[str, str | int]  # decoding, vocabulary, hardware and the like
    tuning: dict[str, list[str]] = {}  # for each arm that was chosen, all that were tried
    versions: dict[str, str] = {}
    command: str | None = None

    @property
    def columns(self) -> dict[str, Metric]:
        """BLEU is missing without reference captions, and the other nouns without a checker."""
        return {name: metric for name, metric in COLUMNS.items() if all(name in row.scores for row in self.rows)}


def draw_samples(photos: Sequence[Sample], count: int, size: int | None, seed: int) -> list[Sequence[Sample]]:
    """Random samples that share no photo, so that they vary as new ones would. By default they use up a small set."""
    if count < 2 or (size is not None and size < 1):
        raise HimeError("A standard deviation needs at least 2 samples, of at least 1 photo.")
    if (needed := count * (size or 1)) > len(photos):
        raise HimeError(f"{count} samples need {needed} photos, and there are {len(photos)}.")
    shuffled = sorted(photos, key=lambda photo: photo.image_id)
    random.Random(seed).shuffle(shuffled)
    drawn = shuffled[: count * (size or SAMPLE_SIZE)]
    return [drawn[start::count] for start in range(count)]


def spreads(counts: Counts, formula: Formula, samples: Sequence[Sequence[int]]) -> dict[str, Spread]:
    """Each sample lists its rows of `counts`. A score that one of them lacks is left out."""
    scored = [totals({name: values[list(rows)] for name, values in counts.items()}, formula) for rows in samples]
    found = {name: [score for own in scored if (score := own.get(name)) is not None] for name in COLUMNS}
    return {
        name: Spread(statistics.fmean(scores), statistics.stdev(scores))
        for name, scores in found.items()
        if len(scores) == len(samples)
    }

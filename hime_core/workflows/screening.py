"""A cheap, smooth stand-in for counting objects: one forward pass over the original's captions, under an edit."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from hime_core.analysis.calibration import Calibration
from hime_core.analysis.near_misses import Judged, NounJudge
from hime_core.analysis.soft_counts import CONSTANTS, SoftCounts
from hime_core.common import defaults, distributed
from hime_core.common.journal import Journal
from hime_core.common.keys import work_key
from hime_core.common.progress import Bar
from hime_core.editing.edit import Edit
from hime_core.engine.forcing import log_probabilities, read_reply
from hime_core.engine.values import Generation
from hime_core.evaluation.chair import VAGUE_TOLERANCE

KL_LIMIT = 0.2  # nats a token; edits far beyond it begin to repeat themselves


class Shift(NamedTuple):
    """An edit's soft counts as multiples of the original's, and its KL divergence from the original."""

    absent: float
    present: float
    vague: float
    kl: float

    @property
    def loss(self) -> float:
        """Lower is better: less on absent objects and more on present ones, with a steep penalty for what is lost."""
        lost = -math.log(self.present) * (8 if self.present < 1 else 2)
        vaguer = max(0.0, math.log(self.vague / (1 + VAGUE_TOLERANCE)))
        return math.log(self.absent) + lost + 2 * vaguer + 10 * max(0.0, self.kl - KL_LIMIT)


class Screen:
    def __init__(self, calibration: Calibration, texts: Sequence[str], journal: Path) -> None:
        """`texts` are the original's captions. Results are kept in `journal`, so that a resumed search repeats none."""
        vlm, self._calibration, self._journal = calibration.vlm, calibration, Journal(journal)
        captions = [Generation.of(vlm.answer_ids(text)[: defaults.NEW_TOKENS], vlm.tokenizer, ()) for text in texts]
        listed = calibration.vocabulary.categories
        self._judge, self._counts = NounJudge(vlm, calibration.checker, captions, listed), SoftCounts(vlm, listed)
        self._rows = distributed.shard(list(zip(calibration.samples, captions, strict=True)))
        self._key = work_key(calibration=calibration, captions=captions, counts=CONSTANTS)
        self._known = {line["key"]: Shift(**line["shift"]) for line in self._journal.read()}
        self._original: list[tuple[Judged, torch.Tensor]] = []  # with the final states, since logits would not fit

    def __call__(self, edit: Edit) -> Shift:
        key = work_key(screen=self._key, edit=edit)
        if key not in self._known:
            self._known[key] = self._measure(edit)
            self._journal.append([{"key": key, "setting": edit.label, "shift": self._known[key]._asdict()}])
        return self._known[key]

    @torch.no_grad()
    def _measure(self, edit: Edit) -> Shift:
        vlm, soft = self._calibration.vlm, self._counts
        counts = soft.false_listed, soft.false_other, soft.true_listed, soft.true_other, soft.vague
        totals, divergence = (
            torch.full((2, len(counts)), 1e-9),
            torch.zeros(2),
        )  # the second holds the KL and its positions
        for index, (sample, caption) in enumerate(Bar(self._rows, desc=f"Screening {edit.label}")):
            query = self._calibration.queries([sample])[0]
            if index == len(self._original):
                with vlm.editing():
                    states = read_reply(vlm, query, caption.tokens)
                    log_probs = log_probabilities(vlm, states)
                self._original.append((self._judge(sample, caption, log_probs, {}), states))
            judged, states = self._original[index]
            with vlm.editing([edit]):
                before, after = (log_probabilities(vlm, s) for s in (states, read_reply(vlm, query, caption.tokens)))
            totals += torch.tensor([[count(judged, side) for count in counts] for side in (before, after)])
            divergence += torch.tensor([(before.exp() * (before - after)).sum(), len(before)])
        distributed.all_reduce(totals)
        distributed.all_reduce(divergence)
        absent, present, vague = (float(part[1].sum() / part[0].sum()) for part in totals.split(2, dim=1))
        return Shift(absent, present, vague, float(divergence[0] / divergence[1].clamp(min=1)))

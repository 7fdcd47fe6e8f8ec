"""A cheap, smooth stand-in for CHAIR: one forward pass over the original's captions, under an edit."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from hime_core.analysis.object_mass import CONSTANTS, ObjectTokens
from hime_core.common import distributed
from hime_core.common.journal import Journal
from hime_core.common.keys import work_key
from hime_core.common.progress import batches
from hime_core.data.datasets import Sample
from hime_core.editing.edit import Edit
from hime_core.engine.forcing import logits, teacher_force
from hime_core.engine.inputs import prompts_for
from hime_core.engine.vlm import VLM
from hime_core.evaluation.chair import VAGUE_TOLERANCE
from hime_core.objects.vocabulary import Vocabulary

KL_LIMIT = 0.2  # nats a token; edits far beyond it begin to repeat themselves
_ROWS = 8


class Shift(NamedTuple):
    """An edit's probability mass as a multiple of the original's, and its KL divergence from the original."""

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
    def __init__(
        self,
        vlm: VLM,
        samples: Sequence[Sample],
        captions: Sequence[str],
        prompt: str,
        vocabulary: Vocabulary,
        journal: Path,
    ) -> None:
        """Results are kept in `journal`, so that a resumed search repeats none."""
        self._vlm, self._tokens, self._journal = vlm, ObjectTokens(vlm, vocabulary, captions), Journal(journal)
        spoken = [(sample, caption) for sample, caption in zip(samples, captions, strict=True) if caption]
        self._rows, self._prompt = spoken, prompt
        self._key = work_key(
            model=vlm, photos=samples, captions=captions, prompt=prompt, words=vocabulary, counts=CONSTANTS
        )
        self._known = {line["key"]: Shift(**line["shift"]) for line in self._journal.read()}
        self._original: list[torch.Tensor] = []  # final hidden states by batch; logits would not fit

    def __call__(self, edit: Edit) -> Shift:
        key = work_key(screen=self._key, edit=edit)
        if key not in self._known:
            self._known[key] = self._measure(edit)
            self._journal.append([{"key": key, "setting": edit.label, "shift": self._known[key]._asdict()}])
        return self._known[key]

    @torch.no_grad()
    def _measure(self, edit: Edit) -> Shift:
        vlm = self._vlm
        masses, divergence = torch.full((2, 3), 1e-9), torch.zeros(2)  # the second holds the KL and its positions
        for index, batch in enumerate(batches(distributed.shard(self._rows), _ROWS, f"Screening {edit.label}")):
            samples, captions = zip(*batch, strict=True)
            queries = vlm.encode_all(prompts_for(samples, self._prompt))
            if index == len(self._original):
                with vlm.editing():
                    self._original.append(teacher_force(vlm, queries, captions).hidden)
            with vlm.editing([edit]):
                ids, mask, edited = teacher_force(vlm, queries, captions)
                before, after = (logits(vlm, hidden).log_softmax(-1) for hidden in (self._original[index], edited))
            probs = before.exp()
            masses += torch.tensor([self._tokens.mass(p, ids, mask, samples) for p in (probs, after.exp())])
            divergence += torch.tensor([(probs * (before - after)).sum(-1)[mask].sum(), mask.sum()])
        distributed.all_reduce(masses)
        distributed.all_reduce(divergence)
        absent, present, vague = (masses[1] / masses[0]).tolist()
        return Shift(absent, present, vague, float(divergence[0] / divergence[1].clamp(min=1)))

"""What every method learns from: the calibration photos, the model's captions of them, and what its pairs show."""

import random
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path

import torch

from hime_core.analysis import his
from hime_core.analysis.capture import POOLINGS, capture, rows_to_capture
from hime_core.analysis.svd import leading_directions
from hime_core.common import defaults, distributed
from hime_core.common.errors import HimeError
from hime_core.common.journal import Journal
from hime_core.common.keys import work_key
from hime_core.common.progress import Bar, batches, portion
from hime_core.data.datasets import Sample
from hime_core.data.pairs import Pair, PairBuilder
from hime_core.editing.edit import Edit, Subspace
from hime_core.editing.settings import PairStyle
from hime_core.engine.arms import Arm, answer
from hime_core.engine.inputs import Query, prompts_for
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.engine.vlm import VLM
from hime_core.judging.checker import RED_BELOW, Checker
from hime_core.objects.claims import find_claims
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary

_STRANGERS = 5  # nouns of other photos, among which the checker finds one that is absent
_SPARE_NOUNS = "A lamp, a curtain, a dog, a bicycle and a bottle."  # for when there are few other photos


@dataclass
class Calibration:
    vlm: VLM
    samples: Sequence[Sample]
    prompt: str
    vocabulary: Vocabulary  # the categories that labels speak of
    seed: int
    work: Path | None = None  # where finished steps are kept
    scores: dict[PairStyle, his.LayerScores] = field(default_factory=dict)
    pair_directions: dict[PairStyle, dict[str, Subspace]] = field(default_factory=dict)  # by style and pooling

    @property
    def his(self) -> "his.Array":
        """Each layer's HIS, under the first pair style."""
        return next(iter(self.scores.values())).his

    @cached_property
    def checker(self) -> Checker:
        """The unedited model as the judge of its own nouns."""
        return Checker(self.vlm, None, None, persist=not any(sample.private for sample in self.samples))

    @property
    def digest(self) -> str:
        return work_key(
            checker=self.checker, photos=self.samples, prompt=self.prompt, words=self.vocabulary, seed=self.seed
        )

    def queries(self, samples: Sequence[Sample]) -> list[Query]:
        return self.vlm.encode_all(prompts_for(samples, self.prompt))

    def answers(self, prompts: Sequence[PhotoPrompt], tokens: int, edit: Edit | None = None) -> list[Generation]:
        """A greedy answer to each prompt."""
        vlm, journal = self.vlm, None
        if self.work:
            key = work_key(model=vlm, prompts=prompts, tokens=tokens, edit=edit)
            journal = Journal(self.work / f"answers-{key}.jsonl")
        replies = [line["tokens"] for line in journal.read()] if journal else []
        for batch in batches(prompts[len(replies) :], defaults.BATCH_SIZE * distributed.world_size(), "Captioning"):
            (own,) = answer(vlm, distributed.shard(batch), [Arm("", edit)], tokens, 1)
            replies += (new := distributed.gather([generation.tokens for generation in own]))
            if journal:
                journal.append({"tokens": ids} for ids in new)
        # Read again, a reply would have this token taken for a part of the photo, so it ends there.
        placeholder = getattr(vlm.model.config, "image_token_id", -1)
        return [Generation.of(ids, vlm.tokenizer, [placeholder]) for ids in replies]

    def measure_pairs(self, style: PairStyle, limit: int | None) -> int:
        """Add one style's HIS and directions, from at most `limit` pairs. Returns how many pairs there were."""
        vlm = self.vlm
        building = 0.7 if style == "own" else 0  # of the time
        with portion(building):  # sorted for less padding
            pairs = sorted(self._pairs(style, limit)[:limit], key=lambda item: len(item[1].hallucinated))
        longest = max(len(vlm.answer_ids(text)) for _, pair in pairs for text in pair)
        rows, share = rows_to_capture(vlm, longest + len(self.queries([pairs[-1][0]])[0])), distributed.shard(pairs)
        captured = []
        with closing(vlm.encode_each(prompts_for([sample for sample, _ in share], self.prompt))) as queries:
            for batch in batches(share, rows, f"Capturing {style} pairs", 1 - building):
                sides = zip(*(pair for _, pair in batch), strict=True)
                true, false = capture(vlm, list(islice(queries, len(batch))), *sides)
                captured.append((true.counts, false.counts, true.features - false.features))
        truthful, hallucinated, differences = map(torch.cat, zip(*distributed.gather(captured), strict=True))
        p, q = truthful.double().numpy(), hallucinated.double().numpy()  # (pairs, layers, bins)
        self.scores[style] = his.LayerScores(his.his(p.sum(0), q.sum(0)), *his.interval(p, q, self.seed))
        by_pooling = zip(POOLINGS, differences.unbind(1), strict=True)  # each (pairs, layers, width)
        self.pair_directions[style] = {name: leading_directions(rows, vlm.device) for name, rows in by_pooling}
        return len(pairs)

    def _pairs(self, style: PairStyle, limit: int | None) -> list[tuple[Sample, Pair]]:
        tokens, samples = self.vlm.answer_ids, self.samples
        builder = PairBuilder(samples, coco_vocabulary(), lambda text: len(tokens(text)), self.seed)
        pairs: list[Pair | None]
        if style == "given":
            pairs = [Pair(sample.truthful or "", sample.hallucinated or "") for sample in samples]
        elif style == "own":
            samples = samples[:limit]
            texts = [each.text for each in self.answers(prompts_for(samples, self.prompt), defaults.NEW_TOKENS)]
            labelled = all(sample.objects is not None for sample in samples)
            pairs = list(map(builder.own, samples, texts)) if labelled else self._checked_pairs(builder, samples, texts)
        else:
            pairs = list(map(builder.swap if style == "swap" else builder.add, samples))
        if not any(pairs):
            raise HimeError(f"No {style} pair can be built: no caption names an object that is known to be there.")
        return [(sample, pair) for sample, pair in zip(samples, pairs, strict=True) if pair]

    def _checked_pairs(
        self, builder: PairBuilder, samples: Sequence[Sample], texts: Sequence[str]
    ) -> list[Pair | None]:
        """The false noun is the least likely of a few from the other photos' captions."""
        nouns, pairs = {claim.object: claim for text in (*texts, _SPARE_NOUNS) for claim in find_claims(text)}, []
        for sample, text in Bar(distributed.shard(list(zip(samples, texts, strict=True))), desc="Building pairs"):
            own, rng = find_claims(text), random.Random(f"{self.seed}/{sample.image_id}")
            others = sorted(nouns.keys() - {claim.object for claim in own})
            strangers = [nouns[name] for name in rng.sample(others, min(_STRANGERS, len(others)))]
            confidences = self.checker.ask(sample.image, [*own, *strangers])
            present = {claim.object for claim, c in zip(own, confidences, strict=False) if c >= RED_BELOW}
            ranked = sorted(zip(confidences[len(own) :], (claim.object for claim in strangers), strict=True))
            absent = [name for confidence, name in ranked if confidence < RED_BELOW or name == ranked[0][1]]
            pairs.append(builder.own_without_labels(sample, text, present, absent))
        return distributed.gather(pairs)

"""What every method learns from: the calibration photos, the model's captions of them, and what its pairs show."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import torch

from hime_core.analysis import his
from hime_core.analysis.capture import POOLINGS, capture, rows_to_capture
from hime_core.analysis.svd import leading_directions
from hime_core.common import defaults, distributed
from hime_core.common.errors import HimeError
from hime_core.common.progress import batches
from hime_core.data.datasets import Sample
from hime_core.data.pairs import Pair, PairBuilder
from hime_core.editing.edit import Edit, Subspace
from hime_core.editing.settings import PairStyle
from hime_core.engine.inputs import Query, prompts_for
from hime_core.engine.vlm import VLM
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary


@dataclass
class Calibration:
    vlm: VLM
    samples: Sequence[Sample]
    prompt: str
    vocabulary: Vocabulary
    seed: int
    caption_tokens: int  # of `original_captions`
    scores: dict[PairStyle, his.LayerScores] = field(default_factory=dict)
    pair_directions: dict[PairStyle, dict[str, Subspace]] = field(default_factory=dict)  # by style and pooling

    @property
    def his(self) -> "his.Array":
        """Each layer's HIS, under the first pair style."""
        return next(iter(self.scores.values())).his

    @cached_property
    def original_captions(self) -> list[str]:
        return self.captions(self.caption_tokens)

    def queries(self, samples: Sequence[Sample]) -> list[Query]:
        return self.vlm.encode_all(prompts_for(samples, self.prompt))

    def captions(self, tokens: int, edit: Edit | None = None) -> list[str]:
        """A greedy caption of each photo."""
        texts = []
        for batch in batches(distributed.shard(self.samples), defaults.BATCH_SIZE, "Captioning"):
            texts += [generation.text for generation in next(self.vlm.answer(self.queries(batch), [edit], tokens))]
        return distributed.gather(texts)

    def measure_pairs(self, style: PairStyle, limit: int | None) -> int:
        """Add one style's HIS and directions, from at most `limit` pairs. Returns how many pairs there were."""
        vlm = self.vlm
        pairs = sorted(self._pairs(style)[:limit], key=lambda item: len(item[1].hallucinated))  # for less padding
        longest = max(len(vlm.answer_ids(text)) for _, pair in pairs for text in pair)
        rows, share = rows_to_capture(vlm, longest + len(self.queries([pairs[-1][0]])[0])), distributed.shard(pairs)
        captured = []
        with closing(vlm.encode_each(prompts_for([sample for sample, _ in share], self.prompt))) as queries:
            for batch in batches(share, rows, f"Capturing {style} pairs"):
                sides = zip(*(pair for _, pair in batch), strict=True)
                true, false = capture(vlm, list(islice(queries, len(batch))), *sides)
                captured.append((true.counts, false.counts, true.features - false.features))
        truthful, hallucinated, differences = map(torch.cat, zip(*distributed.gather(captured), strict=True))
        p, q = truthful.double().numpy(), hallucinated.double().numpy()  # (pairs, layers, bins)
        self.scores[style] = his.LayerScores(his.his(p.sum(0), q.sum(0)), *his.interval(p, q, self.seed))
        by_pooling = zip(POOLINGS, differences.unbind(1), strict=True)  # each (pairs, layers, width)
        self.pair_directions[style] = {name: leading_directions(rows, vlm.device) for name, rows in by_pooling}
        return len(pairs)

    def _pairs(self, style: PairStyle) -> list[tuple[Sample, Pair]]:
        tokens, samples = self.vlm.answer_ids, self.samples
        builder = PairBuilder(samples, coco_vocabulary(), lambda text: len(tokens(text)), self.seed)
        pairs: list[Pair | None]
        if style == "given":
            pairs = [Pair(sample.truthful or "", sample.hallucinated or "") for sample in samples]
        elif style == "own":
            openings = [tokens(text)[: defaults.NEW_TOKENS] for text in self.original_captions]
            pairs = list(map(builder.own, samples, (self.vlm.tokenizer.decode(ids).strip() for ids in openings)))
        else:
            pairs = list(map(builder.swap if style == "swap" else builder.add, samples))
        if not any(pairs):
            raise HimeError(
                f"No {style} pair can be built: no caption names an object that its photo is labelled with."
            )
        return [(sample, pair) for sample, pair in zip(samples, pairs, strict=True) if pair]

"""Building truthful and hallucinated captions from labels, with absent objects that often go with the present ones."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import NamedTuple

from hime_core.data.datasets import Sample
from hime_core.objects import english
from hime_core.objects.claims import Claim, find_claims
from hime_core.objects.vocabulary import Mention, Vocabulary

_CANDIDATES = 5
_ADDITIONS = ("The image also shows {}.", "Nearby, you can see {}.", "The scene includes {} as well.")


class Pair(NamedTuple):
    truthful: str
    hallucinated: str


class Cooccurrence:
    """Which objects appear together in a labelled dataset."""

    def __init__(self, samples: Sequence[Sample], vocabulary: Vocabulary) -> None:
        self._categories = vocabulary.categories
        self.frequency = Counter(name for sample in samples for name in sample.objects or ())
        self._together: dict[str, Counter[str]] = defaultdict(Counter)
        for sample in samples:
            for name in sample.objects or ():
                self._together[name].update(sample.objects)

    def absent(self, sample: Sample) -> list[str]:
        """The objects that are not in the photo, those that most often go with its objects first."""
        present = sample.objects or frozenset()
        return sorted(
            (name for name in self._categories if name not in present and name not in sample.unsure),
            key=lambda name: (-sum(self._together[other][name] for other in present), -self.frequency[name]),
        )


class PairBuilder:
    """Each method returns None for a photo that offers nothing to swap or add."""

    def __init__(
        self, samples: Sequence[Sample], vocabulary: Vocabulary, count_tokens: Callable[[str], int], seed: int
    ) -> None:
        self._vocabulary, self._count_tokens, self._seed = vocabulary, count_tokens, seed
        self._cooccurrence = Cooccurrence(samples, vocabulary)

    def swap(self, sample: Sample) -> Pair | None:
        """The human captions, with one object replaced throughout."""
        return self._swapped(sample, _description(sample))

    def add(self, sample: Sample) -> Pair | None:
        """The human captions, with one more sentence about an absent object."""
        text, rng = _description(sample), self._rng(sample)
        absent = self._candidates(sample, rng)
        if not text or not absent:
            return None
        return Pair(text, f"{text} {rng.choice(_ADDITIONS).format(english.indefinite(absent[0]))}")

    def own(self, sample: Sample, caption: str) -> Pair | None:
        """The model's own caption without its false sentences, with one object replaced throughout."""
        true = [
            sentence
            for sentence in english.sentences(caption)
            if all(mention.object in (sample.objects or ()) for mention in self._vocabulary.find(sentence))
        ]
        return self._swapped(sample, " ".join(true))

    def own_without_labels(self, sample: Sample, caption: str, present: Set[str], absent: Sequence[str]) -> Pair | None:
        """As `own`, for any noun, from what a verifier found."""
        true = [s for s in english.sentences(caption) if all(claim.object in present for claim in find_claims(s))]
        text = " ".join(true)
        return self._swap_one(self._rng(sample), text, find_claims(text), lambda rng: absent)

    def _rng(self, sample: Sample) -> random.Random:
        return random.Random(f"{self._seed}/{sample.image_id}")

    def _candidates(self, sample: Sample, rng: random.Random) -> list[str]:
        absent = self._cooccurrence.absent(sample)[:_CANDIDATES]
        return rng.sample(absent, len(absent))

    def _swapped(self, sample: Sample, text: str) -> Pair | None:
        mentions = [m for m in self._vocabulary.find(text) if m.object in (sample.objects or ())]
        return self._swap_one(self._rng(sample), text, mentions, partial(self._candidates, sample))

    def _swap_one(
        self,
        rng: random.Random,
        text: str,
        mentions: Sequence[Mention | Claim],
        absent: Callable[[random.Random], Sequence[str]],
    ) -> Pair | None:
        if not mentions:
            return None
        victim = rng.choice(sorted({mention.object for mention in mentions}))
        spans = [mention for mention in mentions if mention.object == victim]
        twins = [self._replace(text, spans, name) for name in absent(rng) if english.is_countable(name)]
        if not twins:
            return None
        # A difference in length would swamp the difference in meaning, so the twin closest in tokens wins.
        length = self._count_tokens(text)
        return Pair(text, min(twins, key=lambda twin: abs(self._count_tokens(twin) - length)))

    def _replace(self, text: str, spans: Sequence[Mention | Claim], name: str) -> str:
        for span in reversed(spans):
            old, before = text[span.start : span.end], text[: span.start]
            indefinite = re.search(r"\b([Aa])n? $", before)
            listed = old.lower() in self._vocabulary.synonyms.get(span.object, [span.object])
            several = not indefinite and (not listed or old.lower() in ("skis", "scissors", "cattle", "persons"))
            new = english.plural(name) if several else name
            if indefinite:
                before = f"{before[: indefinite.start()]}{indefinite[1]}{english.article(new)[1:]} "
            text = before + (new.capitalize() if old.istitle() else new) + text[span.end :]
        return text


def _description(sample: Sample) -> str:
    """The human captions as one paragraph, or else a sentence that lists the labels."""
    if sample.captions:
        return " ".join(text[0].upper() + text[1:].rstrip(". ") + "." for text in sample.captions)
    names = [english.indefinite(name) for name in sorted(sample.objects or ())]
    if not names:
        return ""
    return f"The image shows {', '.join(names[:-1])}{' and ' if len(names) > 1 else ''}{names[-1]}."

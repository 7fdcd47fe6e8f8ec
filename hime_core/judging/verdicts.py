"""Captions whose mentions are judged present, hallucinated or unsure, and what judges them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, Self, runtime_checkable

from pydantic import BaseModel, Field, model_validator

from hime_core.common.records import Items
from hime_core.data.images import ImageLike
from hime_core.objects.claims import Claim, find_claims
from hime_core.objects.vocabulary import Mention, Verdict, Vocabulary


class Finding(NamedTuple):
    verdict: Verdict
    confidence: float  # the probability that the object is there
    reason: str


@runtime_checkable
class Verifier(Protocol):
    def verify(self, image: ImageLike, claims: Sequence[Claim]) -> list[Finding]:
        """A finding for each claim about one photo, in one batch."""


class Caption(BaseModel):
    text: str
    mentions: Items[Mention]
    is_cut: bool = Field(default=False, exclude=True)  # by the token limit, where that is known

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        edges = [0, *(edge for mention in self.mentions for edge in (mention.start, mention.end)), len(self.text)]
        if edges != sorted(edges):
            raise ValueError("mentions must lie in the text, in order")
        return self

    def named(self, verdict: str) -> set[str]:
        return {mention.object for mention in self.mentions if mention.verdict == verdict}

    def pieces(self) -> list[tuple[str, Mention | None]]:
        """The whole text, cut at its mentions."""
        pieces: list[tuple[str, Mention | None]] = []
        end = 0
        for mention in self.mentions:
            pieces += [(self.text[end : mention.start], None), (self.text[mention.start : mention.end], mention)]
            end = mention.end
        return [*pieces, (self.text[end:], None)]


def deciding_claims(texts: Sequence[str], vocabulary: Vocabulary | None = None) -> list[Claim]:
    """For each object, each wording that it has in the first text that names it.

    So an object has one verdict in all the texts, and the first text's marks never depend on the others.
    """
    deciding: dict[tuple[str, str], Claim] = {}
    for text in texts:
        settled = {name for name, _ in deciding}
        for claim in find_claims(text, vocabulary):
            if claim.object not in settled:
                deciding.setdefault((claim.object, claim.noun), claim)
    return list(deciding.values())


def judge_objects(image: ImageLike, claims: Sequence[Claim], verifier: Verifier) -> dict[str, Finding]:
    """One finding for each object, which is there if any of its wordings is."""
    judged = sorted(zip(claims, verifier.verify(image, claims), strict=True), key=lambda pair: pair[1].confidence)
    return {claim.object: finding for claim, finding in judged}


def mark(
    image: ImageLike, texts: Sequence[str], verifier: Verifier, vocabulary: Vocabulary | None = None
) -> list[Caption]:
    """Give each claim of each text about one photo its verdict."""
    best = judge_objects(image, deciding_claims(texts, vocabulary), verifier)
    return [
        Caption(
            text=text,
            mentions=[Mention(c.start, c.end, c.object, *best[c.object]) for c in find_claims(text, vocabulary)],
        )
        for text in texts
    ]

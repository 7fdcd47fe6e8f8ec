"""Captions whose mentions are judged present, hallucinated or unsure."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Self

from pydantic import BaseModel, model_validator

from hime_core.common.records import Items
from hime_core.objects.vocabulary import Mention, Verdict, Vocabulary

Verifier = Callable[[str], Verdict]  # from a category to its verdict


def by_labels(present: Collection[str], unsure: Collection[str] = ()) -> Verifier:
    return lambda name: "present" if name in present else "unsure" if name in unsure else "hallucinated"


class Caption(BaseModel):
    text: str
    mentions: Items[Mention]

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        edges = [0, *(edge for mention in self.mentions for edge in (mention.start, mention.end)), len(self.text)]
        if edges != sorted(edges):
            raise ValueError("mentions must lie in the text, in order")
        return self

    @classmethod
    def of(cls, text: str, verifier: Verifier, vocabulary: Vocabulary) -> "Caption":
        return cls(text=text, mentions=[replace(m, verdict=verifier(m.object)) for m in vocabulary.find(text)])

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

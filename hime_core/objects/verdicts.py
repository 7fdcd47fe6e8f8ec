"""Captions whose mentions are judged present, hallucinated or unsure."""

from collections.abc import Callable, Collection
from dataclasses import replace

from pydantic import BaseModel

from hime_core.objects.vocabulary import Mention, Verdict, Vocabulary

Judge = Callable[[str], Verdict]  # from a category to its verdict


def by_labels(present: Collection[str], unsure: Collection[str] = ()) -> Judge:
    return lambda name: "present" if name in present else "unsure" if name in unsure else "hallucinated"


class Caption(BaseModel):
    text: str
    mentions: list[Mention]

    @classmethod
    def of(cls, text: str, judge: Judge, vocabulary: Vocabulary) -> "Caption":
        return cls(text=text, mentions=[replace(m, verdict=judge(m.object)) for m in vocabulary.find(text)])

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

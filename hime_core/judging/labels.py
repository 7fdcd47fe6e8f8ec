"""What people have said about a photo, which overrules any model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hime_core.common.errors import HimeError
from hime_core.data.datasets import Sample
from hime_core.data.images import ImageLike
from hime_core.judging.verdicts import Finding, Verifier
from hime_core.objects.claims import Claim
from hime_core.objects.lexicon import visible_noun
from hime_core.objects.vocabulary import coco_vocabulary


@dataclass(frozen=True)
class Labels:
    """A verifier that settles the objects which it lists, and leaves the others to `fallback`."""

    present: frozenset[str]
    absent: frozenset[str]
    fallback: Verifier
    source: str = "the labels"

    @classmethod
    def of_sample(cls, sample: Sample | None, fallback: Verifier) -> Verifier:
        """A dataset's labels are complete for COCO's categories, so those that they do not list are absent."""
        if sample is None or sample.objects is None:
            return fallback
        return cls(sample.objects, frozenset(coco_vocabulary().categories) - sample.objects - sample.unsure, fallback)

    def verify(self, image: ImageLike, claims: Sequence[Claim]) -> list[Finding]:
        findings = {name: Finding("present", 1.0, f"It is there, by {self.source}.") for name in self.present}
        findings |= {name: Finding("hallucinated", 0.0, f"It is not there, by {self.source}.") for name in self.absent}
        others = iter(self.fallback.verify(image, [claim for claim in claims if claim.object not in findings]))
        return [findings.get(claim.object) or next(others) for claim in claims]


def object_name(words: str) -> str | None:
    """The name that mentions of these words have: "TVs" is a tv, and "Lamps" a lamp."""
    return coco_vocabulary().category(words) or visible_noun(" ".join(words.lower().split()))


def object_names(listed: Iterable[str], where: str) -> frozenset[str]:
    names = {words: object_name(words) for words in listed}
    if unknown := [words.strip() for words, name in names.items() if name is None]:
        raise HimeError(f"{where}: {unknown[0]!r} is not a noun that we know for a visible thing.")
    return frozenset(filter(None, names.values()))

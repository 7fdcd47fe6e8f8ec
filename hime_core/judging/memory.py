"""Verifiers that keep their findings, so that no claim about a photo is checked twice."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hime_core.common import distributed
from hime_core.common.journal import Journal
from hime_core.common.keys import file_digest, work_key
from hime_core.data.images import ImageLike
from hime_core.judging.verdicts import Finding, Verifier
from hime_core.objects.claims import Claim

type Findings = dict[str, Finding]  # about one photo, by the claim's key

UNCHECKED = Finding("unsure", 0.5, "It has not been checked.")


@dataclass(frozen=True)
class Remembering:
    """Answers from `known`, and adds to it what `verifier` finds. Without a verifier, the rest stays unchecked."""

    known: Findings
    verifier: Verifier | None = None

    def lacking(self, claims: Sequence[Claim]) -> list[Claim]:
        return list({claim.key: claim for claim in claims if claim.key not in self.known}.values())

    def verify(self, image: ImageLike, claims: Sequence[Claim]) -> list[Finding]:
        if self.verifier and (new := self.lacking(claims)):
            self.known.update(zip((claim.key for claim in new), self.verifier.verify(image, new), strict=True))
        return [self.known.get(claim.key, UNCHECKED) for claim in claims]


class SavedFindings:
    """The findings about photo files, in a journal in `folder`. The verifier needs a `digest`."""

    def __init__(self, verifier: Verifier, folder: Path) -> None:
        self._verifier, self._journal = verifier, Journal(folder / f"findings-{work_key(verifier=verifier)}.jsonl")
        self._known: dict[str, Findings] = defaultdict(dict)  # by the photo's digest
        self._add(self._journal.read())

    def of(self, photo: Path) -> Remembering:
        """What is known about one photo, as a verifier that needs no model."""
        return Remembering(self._known[file_digest(photo)])

    def complete(self, photos: Sequence[tuple[Path, Sequence[Claim]]]) -> None:
        """Verify and save the claims that have no finding yet. Processes share the photos."""
        lines = []
        for photo, claims in distributed.shard(photos):
            if new := self.of(photo).lacking(claims):
                findings = zip((claim.key for claim in new), self._verifier.verify(photo, new), strict=True)
                lines.append({"photo": file_digest(photo), "findings": dict(findings)})
        if lines := distributed.gather(lines):
            self._journal.append(lines)
            self._add(lines)

    def _add(self, lines: list[dict]) -> None:
        for line in lines:
            self._known[line["photo"]] |= {key: Finding(*finding) for key, finding in line["findings"].items()}

"""`checked`, this project's decoder: the unedited model checks each new noun, and what it denies is rewritten."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from hime_core.editing.edit import Edit
from hime_core.editing.provenance import MarkCalibration
from hime_core.engine.arms import Traits
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.judging.checker import RED_BELOW, Checker
from hime_core.methods.decoders.continuing import Opening, continued
from hime_core.objects.claims import Claim, find_claims

if TYPE_CHECKING:
    from hime_core.engine.vlm import VLM

_TRIES_A_SENTENCE = 2  # other nouns that are tried before the sentence must open differently


@dataclass
class _Draft:
    """One caption while it is being rewritten."""

    asked: PhotoPrompt
    opening: Opening  # of the next try
    failures: Counter[int] = field(default_factory=Counter)  # by the place of a sentence's first token
    confidences: dict[str, float] = field(default_factory=dict)  # by noun
    final: Generation | None = None

    def go_back(self, caption: Generation, claim: Claim) -> None:
        """Go back to a denied noun, or to the start of a sentence that keeps failing, and ban what stood there."""
        noun, sentence = (caption.token_at(character) for character in (claim.start, claim.end - len(claim.context)))
        self.opening.ban_noun(caption, claim)
        self.failures[sentence] += 1
        place = sentence if self.failures[sentence] > _TRIES_A_SENTENCE else noun
        self.opening.banned[place].add(caption.tokens[place])
        self.opening.kept = caption.tokens[:place]


@dataclass(frozen=True)
class Checked:
    traits: ClassVar = Traits(
        "checked (ours)",
        "has the model check each noun, and write again from one that it denies",
        alternatives=("threshold=0.4", "threshold=0.75"),
    )

    threshold: Annotated[float, Field(ge=0, le=1)] = RED_BELOW  # a noun with less confidence is denied
    rewrites: Annotated[int, Field(ge=0, le=100)] = 8  # of one caption, after which it stays as it is
    marks: MarkCalibration | None = field(default=None, repr=False)  # the profile's

    def generate(
        self, vlm: "VLM", prompts: Sequence[PhotoPrompt], edit: Edit | None, max_new_tokens: int, num_beams: int
    ) -> list[Generation]:
        drafts = [_Draft(asked, Opening(query)) for asked, query in zip(prompts, vlm.encode_all(prompts), strict=True)]
        for rewrite in range(self.rewrites + 1):
            todo = [draft for draft in drafts if not draft.final]
            captions = continued(vlm, [draft.opening for draft in todo], edit, max_new_tokens, num_beams)
            for draft, caption in zip(todo, captions, strict=True):
                if rewrite < self.rewrites and (denied := self._first_denied(vlm, draft, caption)):
                    draft.go_back(caption, denied)
                else:
                    draft.final = caption
        return [draft.final for draft in drafts if draft.final]

    def _first_denied(self, vlm: "VLM", draft: _Draft, caption: Generation) -> Claim | None:
        claims, checker = find_claims(caption.text), Checker(vlm, self.marks, None, persist=draft.asked.persist)
        confidences = zip(claims, checker.ask(draft.asked.image, claims, draft.confidences), strict=True)
        accepted = {claim.object for claim, confidence in confidences if confidence >= self.threshold}
        return next((claim for claim in claims if claim.object not in accepted), None)

"""`checked`, this project's decoder: the unedited model checks each new noun, and what it denies is rewritten."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from hime_core.editing.edit import Edit
from hime_core.editing.provenance import MarkCalibration
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.judging.checker import RED_BELOW, Checker
from hime_core.objects.claims import Claim, find_claims

if TYPE_CHECKING:
    from torch import Tensor

    from hime_core.engine.inputs import Query
    from hime_core.engine.vlm import VLM

_TRIES_A_SENTENCE = 2  # other nouns that are tried before the sentence must open differently


@dataclass
class _Draft:
    """One caption while it is being rewritten."""

    asked: PhotoPrompt
    query: "Query"
    kept: tuple[int, ...] = ()  # the tokens that the next try goes on from
    banned: dict[int | None, set[int]] = field(default_factory=lambda: defaultdict(set))  # by place; None is anywhere
    failures: Counter[int] = field(default_factory=Counter)  # by the place of a sentence's first token
    confidences: dict[str, float] = field(default_factory=dict)  # by noun
    final: Generation | None = None

    def go_back(self, caption: Generation, claim: Claim) -> None:
        """Go back to a denied noun, or to the start of a sentence that keeps failing, and ban what stood there."""
        noun, sentence = (caption.token_at(character) for character in (claim.start, claim.end - len(claim.context)))
        if caption.token_at(claim.end - 1) == noun:
            self.banned[None].add(caption.tokens[noun])
        self.failures[sentence] += 1
        place = sentence if self.failures[sentence] > _TRIES_A_SENTENCE else noun
        self.banned[place].add(caption.tokens[place])
        self.kept = caption.tokens[:place]


@dataclass(frozen=True)
class Checked:
    threshold: Annotated[float, Field(ge=0, le=1)] = RED_BELOW  # a noun with less confidence is denied
    rewrites: Annotated[int, Field(ge=0, le=100)] = 8  # of one caption, after which it stays as it is
    marks: MarkCalibration | None = field(default=None, repr=False)  # the profile's

    def generate(
        self, vlm: "VLM", prompts: Sequence[PhotoPrompt], edit: Edit | None, max_new_tokens: int, num_beams: int
    ) -> list[Generation]:
        drafts = [_Draft(*pair) for pair in zip(prompts, vlm.encode_all(prompts), strict=True)]
        for rewrite in range(self.rewrites + 1):
            todo = sorted((draft for draft in drafts if not draft.final), key=lambda draft: len(draft.kept))
            for batch in vlm.batches_that_fit([draft.query for draft in todo], 2 * max_new_tokens, num_beams):
                captions = _continued(vlm, todo[batch], edit, max_new_tokens, num_beams)
                for draft, caption in zip(todo[batch], captions, strict=True):
                    if rewrite < self.rewrites and (denied := self._first_denied(vlm, draft, caption)):
                        draft.go_back(caption, denied)
                    else:
                        draft.final = caption
        return [draft.final for draft in drafts if draft.final]

    def _first_denied(self, vlm: "VLM", draft: _Draft, caption: Generation) -> Claim | None:
        claims, known = find_claims(caption.text), draft.confidences
        new = {claim.noun: claim for claim in claims if claim.noun not in known}
        checker = Checker(vlm, self.marks, None, persist=draft.asked.persist)
        known.update(zip(new, checker.ask(draft.asked.image, list(new.values())), strict=True))
        accepted = {claim.object for claim in claims if known[claim.noun] >= self.threshold}
        return next((claim for claim in claims if claim.object not in accepted), None)


def _continued(vlm: "VLM", drafts: Sequence[_Draft], edit: Edit | None, limit: int, beams: int) -> list[Generation]:
    """Each draft's kept tokens, and what the model writes after them."""
    queries = [draft.query.followed_by(draft.kept) for draft in drafts]
    ban = partial(_ban, drafts, max(map(len, queries)))
    new = vlm.generate(queries, [edit], limit - min(len(draft.kept) for draft in drafts), beams, adjust=ban)
    wholes = [
        [*draft.kept, *more.tokens, *vlm.end_tokens[: more.stop == "end"]][:limit]
        for draft, more in zip(drafts, new, strict=True)
    ]
    return [Generation.of(ids, vlm.tokenizer, vlm.end_tokens) for ids in wholes]


def _ban(drafts: Sequence[_Draft], start: int, ids: "Tensor", scores: "Tensor") -> "Tensor":
    beams, written = len(scores) // len(drafts), ids.shape[1] - start
    for row, draft in enumerate(drafts):
        if tokens := [*draft.banned[None], *draft.banned.get(len(draft.kept) + written, ())]:
            scores[row * beams : (row + 1) * beams, tokens] = -float("inf")
    return scores

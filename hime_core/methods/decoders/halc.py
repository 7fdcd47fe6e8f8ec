"""`halc` (Chen et al., 2024): at an object word, look again at crops around the object, and contrast them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import ceil, floor
from typing import TYPE_CHECKING, Annotated, ClassVar

from PIL import Image
from pydantic import Field

from hime_core.common import defaults
from hime_core.common.progress import portion
from hime_core.data.images import load_image
from hime_core.editing.edit import Edit
from hime_core.editing.provenance import MarkCalibration
from hime_core.engine.arms import Traits
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.judging.checker import RED_BELOW, Checker
from hime_core.judging.detection import Box
from hime_core.methods.decoders.continuing import Opening, continued
from hime_core.methods.decoders.contrast import implausible
from hime_core.methods.decoders.helpers import DetectorName, load_detector_of
from hime_core.objects.claims import Claim, find_claims

if TYPE_CHECKING:
    from torch import Tensor

    from hime_core.engine.inputs import Query
    from hime_core.engine.vlm import VLM

_USUAL_SIDE = 0.6  # of the box around an object that no detector sees, as a share of the photo
_LEAST_SIDE = 0.1  # of a crop
_BETA = 0.1  # the plausibility cut


@dataclass
class _Draft:
    asked: PhotoPrompt
    query: "Query"
    caption: Generation
    settled: int = 0  # the tokens that have had their second look, or needed none
    confidences: dict[str, float] = field(default_factory=dict)  # by noun
    looked_at: set[str] = field(default_factory=set)  # objects


@dataclass(frozen=True)
class Halc:
    traits: ClassVar = Traits(
        "HALC",
        "looks again at crops around a doubted object, and contrasts them",
        adapted=True,
        captions_only=True,
        alternatives=("growth=0.3", "alpha=0.5"),
    )

    threshold: Annotated[float, Field(ge=0, le=1)] = RED_BELOW  # a noun with less confidence gets a second look
    views: Annotated[int, Field(ge=2, le=8)] = 4  # crops around it
    growth: Annotated[float, Field(gt=0, lt=1)] = 0.6  # from one crop to the next
    pairs: Annotated[int, Field(ge=1, le=28)] = 2  # of crops, the most unlike, that are contrasted both ways
    alpha: Annotated[float, Field(ge=0, le=10)] = 0.05  # the weight of the contrast
    detector: DetectorName = defaults.DETECTOR
    marks: MarkCalibration | None = field(default=None, repr=False)  # the profile's

    def prepare(self, vlm: "VLM") -> None:
        load_detector_of(self.detector)

    def generate(
        self, vlm: "VLM", prompts: Sequence[PhotoPrompt], edit: Edit | None, max_new_tokens: int, num_beams: int
    ) -> list[Generation]:
        """Each round takes every caption's next doubted object. The text after a replaced one is written again."""
        queries = vlm.encode_all(prompts)
        with portion(0.25):
            written = next(vlm.answer(queries, [edit], max_new_tokens, num_beams))
        todo = drafts = [_Draft(*own) for own in zip(prompts, queries, written, strict=True)]
        while doubted := [(draft, claim) for draft in todo if (claim := self._next_doubted(vlm, draft))]:
            with portion(0.25):
                tries = [
                    (draft, claim, own) for draft, claim in doubted for own in self._openings(vlm, draft, claim, edit)
                ]
                captions = continued(vlm, [opening for *_, opening in tries], edit, max_new_tokens, num_beams)
            to_beat = {id(draft): draft.confidences[claim.noun] for draft, claim in doubted}
            for (draft, claim, _), caption in zip(tries, captions, strict=True):
                if (score := self._score(vlm, draft, caption, claim.start)) > to_beat[id(draft)]:
                    draft.caption, to_beat[id(draft)] = caption, score
            todo = [draft for draft, _ in doubted]
        return [draft.caption for draft in drafts]

    def _next_doubted(self, vlm: "VLM", draft: _Draft) -> Claim | None:
        place = draft.caption.token_at
        claims = [claim for claim in find_claims(draft.caption.text) if place(claim.start) >= draft.settled]
        for claim, confidence in zip(claims, self._confidences(vlm, draft, claims), strict=True):
            if confidence < self.threshold and claim.object not in draft.looked_at:
                draft.settled = place(claim.start) + 1
                draft.looked_at.add(claim.object)
                return claim
        return None

    def _openings(self, vlm: "VLM", draft: _Draft, claim: Claim, edit: Edit | None) -> list[Opening]:
        """The caption up to the noun, with each other token that a contrast of two crops puts there."""
        picture, (*before, written) = load_image(draft.asked.image), draft.caption.tokens[: draft.settled]
        views = crops(picture, self._box(vlm, draft, claim, picture), self.views, self.growth)
        queries = [vlm.encode(view, draft.asked.prompt).followed_by(before) for view in views]
        logits: list[Tensor] = []

        def read(ids: "Tensor", scores: "Tensor") -> "Tensor":
            logits.extend(scores.clone())
            return scores

        vlm.generate(queries, [edit], 1, adjust=read)
        tokens = [token for token in self.proposals(logits) if token != written and token not in vlm.end_tokens]
        return [Opening(draft.query, (*before, token)) for token in tokens]

    def proposals(self, logits: Sequence["Tensor"]) -> list[int]:
        """From each crop's logits, the best token under each contrast."""
        unlike = sorted(combinations(logits, 2), key=lambda pair: -_jensen_shannon(*pair))[: self.pairs]
        contrasts = [
            (one - self.alpha * other).masked_fill(implausible(one, _BETA), -float("inf"))
            for pair in unlike
            for one, other in (pair, pair[::-1])
        ]
        return list(dict.fromkeys(int(contrast.argmax()) for contrast in contrasts))

    def _box(self, vlm: "VLM", draft: _Draft, claim: Claim, picture: Image.Image) -> Box:
        """The detector's, or else one around the peak of our map, or else the middle of the photo."""
        from hime_core.analysis.support import read_photo, support_map
        from hime_core.judging.grounding import found_box

        if self.detector and (box := found_box(self.detector, picture, claim.object)):
            return box
        with vlm.editing():
            grid = support_map(vlm, draft.query, read_photo(vlm, draft.query), claim.indefinite, picture.size)
        if grid is None:
            return 0.5, 0.5, _USUAL_SIDE, _USUAL_SIDE
        row, column = divmod(int(grid.argmax()), grid.shape[1])
        return (column + 0.5) / grid.shape[1], (row + 0.5) / len(grid), _USUAL_SIDE / 2, _USUAL_SIDE / 2

    def _score(self, vlm: "VLM", draft: _Draft, caption: Generation, start: int) -> float:
        """The confidence of the first object from `start` on. Naming none is as good as passing the threshold."""
        first = [claim for claim in find_claims(caption.text) if claim.end > start][:1]
        return self._confidences(vlm, draft, first)[0] if first else self.threshold

    def _confidences(self, vlm: "VLM", draft: _Draft, claims: Sequence[Claim]) -> list[float]:
        return Checker(vlm, self.marks, None, persist=draft.asked.persist).ask(
            draft.asked.image, claims, draft.confidences
        )


def crops(picture: Image.Image, box: Box, count: int, growth: float) -> list[Image.Image]:
    """One crop inside the box, the box, and ever larger ones around it."""
    views, (x, y, width, height) = [], box
    for scale in [1 - growth, *((1 + growth) ** step for step in range(count - 1))]:
        edges = []
        for centre, side, pixels in ((x, width, picture.width), (y, height, picture.height)):
            centre, half = min(max(centre, 0), 1), max(scale * side, _LEAST_SIDE) / 2
            edges.append((floor(max(centre - half, 0) * pixels), ceil(min(centre + half, 1) * pixels)))
        (left, right), (top, bottom) = edges
        views.append(picture.crop((left, top, right, bottom)))
    return views


def _jensen_shannon(one: "Tensor", other: "Tensor") -> float:
    """The divergence between two distributions, which are given as logits."""
    p, q = one.softmax(-1), other.softmax(-1)
    mean = (p + q) / 2
    return float(((p.xlogy(p) + q.xlogy(q)) / 2 - mean.xlogy(mean)).sum())

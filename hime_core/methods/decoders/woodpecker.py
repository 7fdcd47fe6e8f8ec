"""`woodpecker` (Yin et al., 2024): afterwards, extract an answer's claims, verify them, and rewrite it."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from hime_core.common import defaults
from hime_core.common.progress import advance, portion
from hime_core.editing.edit import Edit
from hime_core.editing.provenance import MarkCalibration
from hime_core.engine.arms import Traits
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.judging.checker import RED_BELOW, Checker
from hime_core.judging.verdicts import deciding_claims, judge_objects
from hime_core.methods.decoders.helpers import Address, DetectorName, load_detector_of, load_rewriter, replies
from hime_core.methods.decoders.rewriting import Faulty, as_generation, rewritten
from hime_core.objects.claims import Claim, find_claims

if TYPE_CHECKING:
    from hime_core.engine.vlm import VLM

_ASKS_IF_THERE = re.compile(r"\s*(?:is|are) there ([^?]+) in (?:the|this) (?:image|picture|photo)\?", re.IGNORECASE)
_YES_OR_NO = re.compile(r"(yes|no)\b", re.IGNORECASE)  # a rewrite could lose such an answer
_INSTRUCTION = """Below is a description of a photo. A check found that the photo shows none of these: {absent}.
Write the description again without them, and change nothing else. Reply with the new description alone.

{text}"""


@dataclass(frozen=True)
class Woodpecker:
    traits: ClassVar = Traits(
        "Woodpecker",
        "checks the finished caption's objects, and rewrites the sentences that fail",
        adapted=True,
        alternatives=("threshold=0.4", "threshold=0.75"),
    )

    threshold: Annotated[float, Field(ge=0, le=1)] | None = None  # by default the checker's, or a grounding detector's
    detector: DetectorName = defaults.DETECTOR  # one that grounds any noun decides alone; another helps the checker
    rewriter: str | None = None  # by default the model itself
    url: Address = None  # where the rewriter is hosted
    marks: MarkCalibration | None = field(default=None, repr=False)  # the profile's

    def prepare(self, vlm: "VLM") -> None:
        load_detector_of(self.detector)
        load_rewriter(self.rewriter, self.url)

    def generate(
        self, vlm: "VLM", prompts: Sequence[PhotoPrompt], edit: Edit | None, max_new_tokens: int, num_beams: int
    ) -> list[Generation]:
        queries, denied = vlm.encode_all(prompts), partial(self._denied, vlm)
        with portion(0.3):
            written = next(vlm.answer(queries, [edit], max_new_tokens, num_beams))
        faulty: dict[int, Faulty] = {}
        for index, (asked, query, caption) in enumerate(zip(prompts, queries, written, strict=True)):
            if thing := _thing_in_question(asked.prompt):
                said = "No" if denied(asked, [thing]) else "Yes"
                if not caption.text.lower().startswith(said.lower()):
                    written[index] = as_generation(vlm, f"{said}.", caption, max_new_tokens)
            elif not _YES_OR_NO.match(caption.text) and (objects := denied(asked, deciding_claims([caption.text]))):
                faulty[index] = Faulty(asked, query, caption, objects)
            advance(0.3 + 0.5 * (index + 1) / len(prompts))
        mended = dict(zip(faulty, self._rewritten(vlm, list(faulty.values()), edit, max_new_tokens), strict=True))
        return [mended.get(index, caption) for index, caption in enumerate(written)]

    def _denied(self, vlm: "VLM", asked: PhotoPrompt, claims: Sequence[Claim]) -> Set[str]:
        from hime_core.judging.grounding import FOUND, GroundingDetector

        if isinstance(detector := load_detector_of(self.detector), GroundingDetector):
            scores, usual = detector.find(asked.image, [claim.object for claim in claims]).scores, FOUND
        else:
            findings = judge_objects(asked.image, claims, Checker(vlm, self.marks, detector, persist=asked.persist))
            scores, usual = {name: finding.confidence for name, finding in findings.items()}, RED_BELOW
        return {name for name, score in scores.items() if score < (usual if self.threshold is None else self.threshold)}

    def _rewritten(self, vlm: "VLM", faulty: list[Faulty], edit: Edit | None, limit: int) -> list[Generation]:
        if self.rewriter is None:
            return rewritten(vlm, faulty, partial(self._denied, vlm), edit, limit)
        requests = [
            own.asked._replace(prompt=_INSTRUCTION.format(absent=", ".join(sorted(own.objects)), text=own.caption.text))
            for own in faulty
        ]
        texts = zip(replies(self.rewriter, self.url, requests, limit, sees=False), faulty, strict=True)
        return [as_generation(vlm, text, own.caption, limit) for text, own in texts]


def _thing_in_question(prompt: str) -> Claim | None:
    """What a question such as POPE's asks about. One about a number, a colour or a place is more than a check tells."""
    match = _ASKS_IF_THERE.match(prompt)
    claims = find_claims(f"There is {match[1]}.") if match else ()
    if match and len(claims) == 1 and re.sub(r"^(an?|any) ", "", match[1].lower()) == claims[0].noun:
        return claims[0]
    return None

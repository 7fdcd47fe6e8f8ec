"""`lure` (Zhou et al., 2024): afterwards, mask the uncertain and the late objects, and rewrite the caption."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field

from hime_core.common.progress import advance, portion
from hime_core.editing.edit import Edit
from hime_core.editing.provenance import MarkCalibration
from hime_core.engine.arms import Traits
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.judging.checker import RED_BELOW, Checker
from hime_core.methods.decoders.helpers import Address, load_rewriter, replies
from hime_core.methods.decoders.rewriting import Faulty, as_generation, rewritten
from hime_core.objects.claims import Claim, find_claims

if TYPE_CHECKING:
    from hime_core.engine.inputs import Query
    from hime_core.engine.vlm import VLM

MASK = "[IDK]"  # what the authors' revisor was trained on
_INSTRUCTION = (
    f"Look at the picture and revise the description below. Where it says {MASK}, name what is really there or leave "
    "that part out. Reply with the revised description alone.\n\n"
)


@dataclass(frozen=True)
class Lure:
    traits: ClassVar = Traits(
        "LURE",
        "masks the objects that were uncertain or came late, and revises the caption",
        adapted=True,
        captions_only=True,
        alternatives=("uncertainty=0.5", "late=0.5"),
    )

    uncertainty: Annotated[float, Field(ge=0)] = 0.9  # minus the log-probability, above which an object is masked
    late: Annotated[float, Field(ge=0, le=1)] = 0.8  # the share of the words after which every object is masked
    rewriter: str | None = None  # the revisor; by default the checker and the model itself take its place
    url: Address = None  # where it is hosted
    marks: MarkCalibration | None = field(default=None, repr=False)  # the profile's

    def prepare(self, vlm: "VLM") -> None:
        load_rewriter(self.rewriter, self.url)

    def generate(
        self, vlm: "VLM", prompts: Sequence[PhotoPrompt], edit: Edit | None, max_new_tokens: int, num_beams: int
    ) -> list[Generation]:
        queries = vlm.encode_all(prompts)
        with portion(0.3):
            written = next(vlm.answer(queries, [edit], max_new_tokens, num_beams))
        masks, denied = {}, partial(self._denied, vlm)
        for index, (query, caption) in enumerate(zip(queries, written, strict=True)):
            if claims := self.masked(vlm, query, caption, edit):
                masks[index] = claims
            advance(0.3 + 0.3 * (index + 1) / len(prompts))
        if self.rewriter is None:  # a masked object is put back unless the checker denies it
            faulty = [Faulty(prompts[n], queries[n], written[n], denied(prompts[n], own)) for n, own in masks.items()]
            revised = rewritten(vlm, faulty, denied, edit, max_new_tokens)
        else:
            asked = [prompts[n]._replace(prompt=_INSTRUCTION + _with_masks(written[n].text, masks[n])) for n in masks]
            texts = zip(masks, replies(self.rewriter, self.url, asked, max_new_tokens, sees=True), strict=True)
            revised = [as_generation(vlm, text, written[n], max_new_tokens) for n, text in texts]
        mended = dict(zip(masks, revised, strict=True))
        return [mended.get(index, caption) for index, caption in enumerate(written)]

    def masked(self, vlm: "VLM", query: "Query", caption: Generation, edit: Edit | None) -> list[Claim]:
        """An object's uncertainty is that of the first token of its first mention."""
        import torch

        from hime_core.engine.forcing import log_probabilities, read_reply

        if not (claims := find_claims(caption.text)):
            return []
        places = {claim.object: caption.token_at(claim.start) for claim in reversed(claims)}
        with vlm.editing([edit]), torch.no_grad():
            states = read_reply(vlm, query, caption.tokens[: max(places.values())])
            log_probs = dict(zip(places, log_probabilities(vlm, states[list(places.values())]), strict=True))
        unsure = {name for name, place in places.items() if -log_probs[name][caption.tokens[place]] > self.uncertainty}
        late = self.late * len(caption.text.split())
        return [c for c in claims if c.object in unsure or len(caption.text[: c.start + 1].split()) > late]

    def _denied(self, vlm: "VLM", asked: PhotoPrompt, claims: Sequence[Claim]) -> Set[str]:
        confidences = Checker(vlm, self.marks, None, persist=asked.persist).ask(asked.image, claims)
        accepted = {claim.object for claim, own in zip(claims, confidences, strict=True) if own >= RED_BELOW}
        return {claim.object for claim in claims} - accepted


def _with_masks(text: str, claims: Sequence[Claim]) -> str:
    for claim in reversed(claims):
        text = text[: claim.start] + MASK + text[claim.end :]
    return text

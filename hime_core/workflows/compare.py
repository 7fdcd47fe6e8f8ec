"""One photo captioned under several arms, with each mention judged."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hime_core.common import defaults
from hime_core.common.progress import advance, announce, portion
from hime_core.data.images import ImageLike
from hime_core.editing.edit import Edit
from hime_core.engine.arms import ORIGINAL, Arm, answer
from hime_core.engine.values import Decoding, Generation, PhotoPrompt
from hime_core.judging.checker import Checker
from hime_core.judging.memory import Findings, Remembering
from hime_core.judging.verdicts import Caption, Verifier, deciding_claims, mark

if TYPE_CHECKING:
    from hime_core.engine.vlm import VLM
    from hime_core.judging.detection import Detection
    from hime_core.judging.detector import Detector

_DRAFTS = 12  # the newest captions of a photo, which the next one may well repeat


@dataclass(frozen=True)
class Comparison:
    captions: tuple[Caption, ...]  # the original's, and then each arm's

    @property
    def original(self) -> Caption:
        return self.captions[0]

    @property
    def edited(self) -> Caption:
        return self.captions[1]

    def with_cuts(self, cuts: Sequence[bool]) -> "Comparison":
        """With whether each caption was cut by the token limit."""
        pairs = zip(self.captions, cuts, strict=True)
        return Comparison(tuple(caption.model_copy(update={"is_cut": is_cut}) for caption, is_cut in pairs))

    def document(self) -> dict[str, Any]:
        return {"original": self.original.model_dump(), "edited": self.edited.model_dump(), "summary": self.summary()}

    def summary(self) -> dict[str, list[str]]:
        """What the edit changed, in four groups, and the objects in doubt, which belong to none of them."""
        return {
            "invented_removed": self.dropped("hallucinated"),
            "invented_left": sorted(self.edited.named("hallucinated")),
            "true_lost": self.dropped("present"),
            "true_gained": self.added("present"),
            "unsure_removed": self.dropped("unsure"),
            "unsure_left": sorted(self.edited.named("unsure")),
        }

    def dropped(self, verdict: str) -> list[str]:
        """Objects with this verdict that only the original names."""
        return sorted(self.original.named(verdict) - self.edited.named(verdict))

    def added(self, verdict: str) -> list[str]:
        """Objects with this verdict that only the edited caption names."""
        return sorted(self.edited.named(verdict) - self.original.named(verdict))


@dataclass
class PhotoCache:
    """What is known of one photo under one model. Arms that answer alike share a caption, in any dtype."""

    generations: dict[tuple[Decoding, str], Generation] = field(default_factory=dict)  # by decoding and arm's digest
    findings: Findings = field(default_factory=dict)

    def texts(self, arms: Sequence[Arm], decoding: Decoding) -> list[str] | None:
        """The original's caption and each arm's, if all are written and their marks need no more evidence."""
        found = [self.generations.get((decoding, arm.digest)) for arm in (ORIGINAL, *arms)]
        texts = [generation.text for generation in found if generation]
        return texts if all(found) and not Remembering(self.findings).lacking(deciding_claims(texts)) else None


def compare(
    vlm: "VLM",
    image: ImageLike,
    edit: Edit | Arm | Sequence[Edit | Arm],
    judge: "Verifier | Detector | Detection | None" = None,
    prompt: str = defaults.PROMPT,
    *,
    max_new_tokens: int = defaults.NEW_TOKENS,
    num_beams: int = 1,
    cache: PhotoCache | None = None,
) -> Comparison:
    """Caption a photo with the original model and under an edit, and give each object that they name a verdict.

    Args:
        vlm: The model.
        image: The photo, as a path or a PIL image.
        edit: An edit or an arm, or several, which are then decoded together.
        judge: Any verifier, such as a `Checker`. By default the unedited model. A `Detector`, or what one has detected
            in this photo, takes the place of the default detector as its second voice.
        prompt: What the model is asked.
        max_new_tokens: The longest caption.
        num_beams: 1 is greedy decoding.
        cache: Pass the same one with the same photo, model and judge, and nothing is worked out twice.
    """
    arms = [ORIGINAL, *map(Arm.of, edit if isinstance(edit, Sequence) else [edit])]
    cache = cache or PhotoCache()
    for arm in arms:
        arm.prepare(vlm)
    with portion(0.85):
        written = _captions(vlm, image, arms, Decoding(prompt, max_new_tokens, num_beams), cache)
    texts = [generation.text for generation in written]
    advance(0)
    announce("Checking the objects", texts)
    if not isinstance(judge, Verifier):
        marks = next((arm.edit.marks for arm in arms if arm.edit), None)
        judge = Checker(vlm, marks, judge or defaults.DETECTOR)
    marked = Comparison(tuple(mark(image, texts, Remembering(cache.findings, judge))))
    return marked.with_cuts([generation.stop == "limit" for generation in written])


def _captions(vlm: "VLM", image: ImageLike, arms: list[Arm], decoding: Decoding, cache: PhotoCache) -> list[Generation]:
    """Write the captions that the cache lacks, announcing all of them as they grow."""
    known, (prompt, tokens, beams) = cache.generations, decoding
    keys = [(decoding, arm.digest) for arm in arms]
    new = {key: arm for key, arm in zip(keys, arms, strict=True) if key not in known}
    batched = {key: arm.edit for key, arm in new.items() if not (arm.decoder or arm.beams)}

    def report(texts: list[str]) -> None:
        so_far = dict(zip(batched, texts, strict=False))
        announce("Captioning", [known[key].text if key in known else so_far.get(key, "") for key in keys])

    if batched:
        report([])
        with portion(0 if known else 0.2):
            queries, drafts = [vlm.encode(image, prompt)] * len(batched), list(known.values())[-_DRAFTS:]
        with portion(1):
            written = vlm.generate(queries, list(batched.values()), tokens, beams, report, drafts)
        known |= zip(batched, written, strict=True)
    for key in new.keys() - batched.keys():
        announce("Captioning", [known[own].text if own in known else "" for own in keys])
        (known[key],) = next(answer(vlm, [PhotoPrompt(image, prompt)], [new[key]], tokens, beams))
    return [known[key] for key in keys]

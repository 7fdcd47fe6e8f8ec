"""Why one word is in a caption: where its support lies, what the verifier makes of it, and how it rises."""

import re

from pydantic import BaseModel

from hime_core.analysis.lens import word_by_layer
from hime_core.analysis.support import read_photo, support_map
from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.common.progress import announce, portion
from hime_core.data.captions import require_text
from hime_core.data.images import ImageLike, load_image
from hime_core.editing.edit import Edit
from hime_core.engine.asking import shared_length
from hime_core.engine.vlm import VLM
from hime_core.judging import signals
from hime_core.judging.checker import Checker
from hime_core.judging.verdicts import Verifier, deciding_claims, judge_objects
from hime_core.objects.claims import Claim, find_claims
from hime_core.objects.vocabulary import Verdict

_LONGEST_WORD = 100  # characters


class Explanation(BaseModel):
    word: str  # as the text has it
    start: int
    end: int
    grid: list[list[float]] | None  # rows laid over the photo, from 0 to 1; None if image tokens have no places
    probability: dict[str, float]  # of the word after the text before it, under "original" and "edited"
    layers: dict[str, list[float]]  # the same after each layer, by the logit lens
    # The rest is None for a word that claims no object.
    question: str | None = None
    verdict: Verdict | None = None
    confidence: float | None = None
    reason: str | None = None


def explain(
    vlm: VLM,
    image: ImageLike,
    text: str,
    word: str | tuple[int, int],
    edit: Edit | None = None,
    judge: Verifier | None = None,
    prompt: str = defaults.PROMPT,
) -> Explanation:
    """Explain one word of a caption, as if the model had written that caption.

    Args:
        vlm: The model.
        image: The photo, as a path or a PIL image.
        text: The caption.
        word: A word or phrase, of which the first mention is taken, or a mention's `start` and `end`.
        edit: With one, the probabilities are also given under it.
        judge: Any verifier. By default the unedited model.
        prompt: What the model was asked.
    """
    start, end = find_word(text, word)
    picture = load_image(image)
    claim = next((c for c in find_claims(text) if c.start < end and start < c.end), None)
    reply = vlm.answer_ids(text[:end])
    cut = shared_length([vlm.answer_ids(text[:start].rstrip()) + reply[-1:], reply])
    announce("Explaining the word")
    with portion(0.3):
        query = vlm.encode(picture, prompt)
        with vlm.editing():
            photo = read_photo(vlm, query)
            grid = support_map(vlm, query, photo, claim.indefinite if claim else text[start:end], picture.size)
    rows = None if grid is None else grid.double().round(decimals=4).tolist()
    found = Explanation(word=text[start:end], start=start, end=end, grid=rows, probability={}, layers={})
    announce("Reading the caption", found)  # the map comes first, since the rest takes longer for a later word
    with portion(0.3), vlm.editing():
        layers = {"original": word_by_layer(vlm, query, photo, reply[:cut], reply[cut:])}
    if edit:
        with portion(0.4), vlm.editing([edit]):
            layers["edited"] = word_by_layer(vlm, query, read_photo(vlm, query), reply[:cut], reply[cut:])
    rest = {"probability": {name: values[-1] for name, values in layers.items()}, "layers": layers}
    if claim:
        rest |= _judged(image, text, claim, judge or Checker(vlm, edit.marks if edit else None))
    return found.model_copy(update=rest)


def find_word(text: str, word: str | tuple[int, int]) -> tuple[int, int]:
    require_text(text)
    if isinstance(word, str):
        pattern = r"\s+".join(map(re.escape, word.split()))
        found = [match.span() for match in re.finditer(rf"(?<!\w){pattern}(?!\w)", text, re.IGNORECASE)]
        if not pattern or not found:
            raise HimeError(f"The text does not have the word {word[:_LONGEST_WORD]!r}; spell it as the text does.")
        claims = find_claims(text)
        word = next((span for span in found if any(c.start < span[1] and span[0] < c.end for c in claims)), found[0])
    if not 0 <= word[0] < word[1] <= min(len(text), word[0] + _LONGEST_WORD):
        raise HimeError(f"A word must lie in the text, and have at most {_LONGEST_WORD} characters.")
    return word


def _judged(image: ImageLike, text: str, claim: Claim, judge: Verifier) -> dict:
    """The verdict is the one that `check` gives the object."""
    own = [other for other in deciding_claims([text]) if other.object == claim.object]
    return {"question": signals.question(claim), **judge_objects(image, own, judge)[claim.object]._asdict()}

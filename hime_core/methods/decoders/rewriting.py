"""Mending finished captions with the model that wrote them, which need not be able to follow instructions."""

from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple

from hime_core.editing.edit import Edit
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.methods.decoders.continuing import Opening, continued
from hime_core.objects.claims import Claim, find_claims
from hime_core.objects.english import sentence_spans

if TYPE_CHECKING:
    from hime_core.engine.inputs import Query
    from hime_core.engine.vlm import VLM

_SENTENCE_TOKENS = 40  # the most that are written to finish one


class Faulty(NamedTuple):
    """A caption, and the objects that it must no longer name."""

    asked: PhotoPrompt
    query: "Query"
    caption: Generation
    objects: Set[str]


def rewritten(
    vlm: "VLM",
    faulty: Sequence[Faulty],
    denied: Callable[[PhotoPrompt, Sequence[Claim]], Set[str]],
    edit: Edit | None,
    limit: int,
) -> list[Generation]:
    """Each sentence that names a faulty object is finished anew from that word, and the others stay as they are.

    The new sentence is left out if it breaks off, repeats another, or names an object that is faulty or `denied`.
    """
    tries = [(n, span, opening) for n, own in enumerate(faulty) for span, opening in _openings(own)]
    written = continued(vlm, [opening for *_, opening in tries], edit, limit, 1, _SENTENCE_TOKENS)
    texts = [own.caption.text for own in faulty]
    for (n, (start, end), _), new in reversed(list(zip(tries, written, strict=True))):
        own, (first, last) = faulty[n], next((span for span in sentence_spans(new.text) if span[1] > start), (0, 0))
        sentence = new.text[first:last].strip()
        known = {claim.object for claim in find_claims(own.caption.text)} - own.objects
        claims = [claim for claim in find_claims(sentence) if claim.object not in known]
        is_whole = last < len(new.text) or new.stop == "end" or sentence.endswith((".", "!", "?"))
        is_whole |= end == len(own.caption.text) and own.caption.stop == "limit"  # as the old one broke off too
        is_sound = is_whole and sentence not in texts[n] and not own.objects & {claim.object for claim in claims}
        if is_sound and not denied(own.asked, claims):
            texts[n] = texts[n][:start] + sentence + texts[n][end:]
        else:
            texts[n] = texts[n][:start] + texts[n][end:].lstrip()
    return [as_generation(vlm, text, own.caption, limit) for text, own in zip(texts, faulty, strict=True)]


def as_generation(vlm: "VLM", text: str, caption: Generation, limit: int) -> Generation:
    """A text that takes the place of `caption`, held to the same limit. A blank one mends nothing."""
    if text.strip() in ("", caption.text):
        return caption
    ids = [*vlm.answer_ids(text.strip()), *vlm.end_tokens[: caption.stop == "end"]]
    return Generation.of(ids[:limit], vlm.tokenizer, vlm.end_tokens)


def _openings(own: Faulty) -> list[tuple[tuple[int, int], Opening]]:
    """The span of each sentence that names a faulty object, and the caption up to the first such word in it."""
    caption, found = own.caption, []
    claims = [claim for claim in find_claims(caption.text) if claim.object in own.objects]
    for start, end in sentence_spans(caption.text):
        if first := next((claim for claim in claims if start <= claim.start < end), None):
            opening = Opening(own.query, caption.tokens[: (place := caption.token_at(first.start))])
            opening.banned[place].add(caption.tokens[place])
            for claim in claims:
                opening.ban_noun(caption, claim)
            found.append(((start, end), opening))
    return found

"""Looking inside: one pair's own HIS, and the words that a direction stands for."""

import torch

from hime_core.analysis import his
from hime_core.analysis.capture import capture, require_short
from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.data.images import ImageLike
from hime_core.engine.vlm import VLM
from hime_core.objects.lexicon import is_word, visible_noun


def pair_scores(
    vlm: VLM, image: ImageLike, truthful: str, hallucinated: str, prompt: str = defaults.PROMPT
) -> his.PairScores:
    for text in (truthful, hallucinated):
        if not text.strip():
            raise HimeError("Each caption of the pair needs some text.")
        require_short(vlm, text, "The pair")
    sides = capture(vlm, [vlm.encode(image, prompt)], [truthful.strip()], [hallucinated.strip()])
    p, q = (side.counts[0].double().numpy() for side in sides)
    return his.PairScores(his.his(p, q), his.distribution(p), his.distribution(q))


@torch.no_grad()
def direction_words(vlm: VLM, directions: torch.Tensor, count: int = 6) -> list[tuple[list[str], list[str]]]:
    """For each direction, the whole words at its two ends under the output embedding."""
    with vlm.editing():
        logits = vlm.model.get_output_embeddings()(vlm.decoder.norm(directions.to(vlm.device, vlm.model.dtype)))

    def words(scores: torch.Tensor) -> list[str]:
        texts = (vlm.tokenizer.decode([token]).strip().lower() for token in scores.argsort(descending=True).tolist())
        found: dict[str, str] = {}
        for text in filter(is_word, texts):
            found.setdefault(visible_noun(text) or text, text)
            if len(found) == count:
                break
        return list(found.values())

    return [(words(row), words(-row)) for row in logits[:, : len(vlm.tokenizer)]]

"""The unedited model's own answer to "is it there?", as a check on a detector that saw nothing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from hime_core.data.images import ImageLike
from hime_core.judging.detection import Detection
from hime_core.objects.english import is_there

if TYPE_CHECKING:
    from hime_core.engine.vlm import VLM


@torch.no_grad()
def second_opinions(vlm: "VLM", image: ImageLike, categories: Sequence[str]) -> dict[str, float]:
    """For each category, the probability of "Yes" against "No". One at a time, so that none sways another."""
    yes, no = (vlm.answer_ids(word)[0] for word in ("Yes", "No"))
    opinions = {}
    for name in categories:
        inputs = vlm.encoder.collate([vlm.encode(image, is_there(name))])
        with vlm.editing():
            logits = vlm.model(**inputs, logits_to_keep=1).logits[0, -1].float()
        opinions[name] = float((logits[yes] - logits[no]).sigmoid())
    return opinions


def with_second_opinions(detection: Detection, vlm: "VLM", image: ImageLike, texts: Sequence[str]) -> Detection:
    """With the model's opinion on whatever `texts` name and the detector denies."""
    return detection.with_opinions(second_opinions(vlm, image, detection.disputed(texts)))

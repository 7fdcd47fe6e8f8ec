"""A grounding detector, such as Grounding DINO or OWLv2, which looks for any noun that it is given."""

from collections.abc import Sequence
from functools import cache

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING_NAMES as GROUNDING

from hime_core.common.errors import HimeError, first_line
from hime_core.common.progress import announce
from hime_core.data.images import ImageLike, load_image
from hime_core.judging.checker import load_detector
from hime_core.judging.detection import Box, Detection
from hime_core.judging.detector import Detector
from hime_core.models.checkpoint import find_checkpoint
from hime_core.models.hardware import best_device, lock_for

FOUND = 0.35  # the score from which Woodpecker counts a box


class GroundingDetector:
    def __init__(self, model: str) -> None:
        announce(f"Loading {model}")
        self._lock = lock_for(device := best_device())
        try:
            self._pipeline = transformers.pipeline(
                "zero-shot-object-detection", str(find_checkpoint(model).folder), device=device, trust_remote_code=False
            )
        except (ValueError, OSError, ImportError) as error:
            raise HimeError(f"{model} does not load as a grounding detector: {first_line(error)}") from error

    def find(self, image: ImageLike, objects: Sequence[str]) -> Detection:
        """Each object's best box, however unlikely."""
        picture, boxes = load_image(image), dict[str, Box]()
        (width, height), scores = picture.size, dict.fromkeys(objects, 0.0)
        for name in scores:
            with self._lock:
                found = self._pipeline(picture, candidate_labels=[f"{name}."], threshold=0.0, top_k=1)
            for best in found:
                left, top, right, bottom = (best["box"][edge] for edge in ("xmin", "ymin", "xmax", "ymax"))
                centre, scores[name] = ((left + right) / 2 / width, (top + bottom) / 2 / height), best["score"]
                boxes[name] = *centre, (right - left) / width, (bottom - top) / height
        return Detection(scores, boxes)


@cache
def load_any_detector(name: str) -> Detector | GroundingDetector:
    grounds = find_checkpoint(name).config.get("model_type") in GROUNDING
    return GroundingDetector(name) if grounds else load_detector(name)


def found_box(name: str, image: ImageLike, thing: str) -> Box | None:
    """Where the detector of this name sees an object, if it knows the object and sees it."""
    detector = load_any_detector(name)
    seen = detector.find(image, [thing]) if isinstance(detector, GroundingDetector) else detector.glance(image)
    return seen.boxes[thing] if seen.scores.get(thing, 0) >= FOUND else None

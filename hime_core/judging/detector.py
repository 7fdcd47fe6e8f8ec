"""Running an object detector on a photo."""

from functools import cached_property

import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from hime_core.common import defaults
from hime_core.common.errors import HimeError, first_line
from hime_core.common.files import PathLike
from hime_core.common.keys import work_key
from hime_core.common.progress import announce
from hime_core.data.images import ImageLike, load_image
from hime_core.judging.detection import ABSENT, PRESENT, Detection
from hime_core.models.checkpoint import find_checkpoint
from hime_core.models.digests import Weights, options
from hime_core.models.hardware import best_device, lock_for
from hime_core.models.storage import MappedPages
from hime_core.objects.vocabulary import coco_vocabulary

_WIDEST = 8  # a longer, thinner photo is squeezed to this ratio, or its short side would shrink to nothing


class Detector:
    """Any transformers object detector whose labels include some of COCO's."""

    def __init__(self, model: PathLike = defaults.DETECTOR) -> None:
        self.name, folder = str(model), find_checkpoint(model).folder
        announce(f"Loading {model}")
        device = best_device()
        self._lock = lock_for(device)
        try:
            self._model = AutoModelForObjectDetection.from_pretrained(
                folder, trust_remote_code=False, use_kernels=False
            )
            self._processor = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        except (ValueError, OSError, ImportError) as error:
            raise HimeError(f"{model} does not load as an object detector: {first_line(error)}") from error
        mapped = [parameter.data for parameter in self._model.parameters()]
        with self._lock:
            self._model.to(device, memory_format=torch.channels_last)
        MappedPages().release(mapped)  # the convolutions now have copies
        self._columns = _category_columns(self._model.config.id2label)
        if not self._columns:
            raise HimeError(f"None of the labels of {model} is one of COCO's categories.")

    @cached_property
    def digest(self) -> str:
        """Equal for detectors that give the same labels."""
        with self._lock:
            weights = Weights(self._model).digest
        return work_key(weights=weights, processor=options(self._processor), thresholds=[ABSENT, PRESENT])

    def detect(self, image: ImageLike) -> Detection:
        """Two looks, the second mirrored and at half the size. Each category takes the better one."""
        picture = _within_ratio(load_image(image))
        with self._lock:
            looks = [self._look(picture, second) for second in (False, True)]
        return Detection({name: max(look.scores[name] for look in looks) for name in self._columns})

    def glance(self, image: ImageLike) -> Detection:
        """Only the second look, which takes a fifth of the time."""
        with self._lock:
            return self._look(_within_ratio(load_image(image)), second=True)

    @torch.no_grad()
    def _look(self, picture: Image.Image, second: bool) -> Detection:
        size = {name: value for name, value in dict(self._processor.size).items() if value}
        if second:  # a detector with a fixed height and width keeps them
            size = {name: value // 2 if name.endswith("_edge") else value for name, value in size.items()}
        inputs = self._processor(images=ImageOps.mirror(picture) if second else picture, size=size, return_tensors="pt")
        output = self._model(**inputs.to(self._model.device, self._model.dtype))
        logits = output.logits[0].float().cpu()
        # DETR has a "no object" class under a softmax; its successors score each class alone.
        probs = logits.softmax(-1) if logits.shape[-1] > self._model.config.num_labels else logits.sigmoid()
        scores, best = probs[:, list(self._columns.values())].max(0)
        boxes = [(1 - x if second else x, y, w, h) for x, y, w, h in output.pred_boxes[0].cpu()[best].tolist()]
        names = self._columns
        return Detection(dict(zip(names, scores.tolist(), strict=True)), dict(zip(names, boxes, strict=True)))


def _within_ratio(picture: Image.Image) -> Image.Image:
    return picture.resize([min(side, _WIDEST * min(picture.size)) for side in picture.size])


def _category_columns(id2label: dict[int, str]) -> dict[str, int]:
    """A category's own name beats a synonym: DETR has a "desk" label that was never trained."""
    vocabulary = coco_vocabulary()
    joined = {name.replace(" ", ""): name for name in vocabulary.categories} | {"tvmonitor": "tv"}
    by_synonym = {vocabulary.category(label): column for column, label in id2label.items()}
    by_name = {joined.get(label.lower().replace(" ", "")): column for column, label in id2label.items()}
    return {name: column for name, column in (by_synonym | by_name).items() if name is not None}

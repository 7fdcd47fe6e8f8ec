"""A visitor's current photo, and all that is known about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from PIL import Image

from hime_core.editing.provenance import MarkCalibration
from hime_core.engine.arms import ORIGINAL, Arm
from hime_core.engine.values import Decoding, Generation
from hime_core.judging.labels import Labels, object_name
from hime_core.judging.memory import Remembering
from hime_core.judging.verdicts import mark
from hime_core.objects.vocabulary import coco_vocabulary
from hime_core.workflows.compare import Comparison, PhotoCache
from hime_ui.page.model_pool import ModelPool
from hime_ui.page.uploads import open_photo

_CAPTIONS_A_PHOTO = 256  # that are remembered


@dataclass(eq=False)
class Photo:
    path: str
    caches: dict[str, PhotoCache] = field(default_factory=dict)  # by model
    _calibrations: dict[str, MarkCalibration | None] = field(default_factory=dict)  # behind each cache's findings

    @property
    def picture(self) -> Image.Image:
        return open_photo(self.path)

    def judge_by(self, model: str, calibration: MarkCalibration | None) -> None:
        """Forget the findings that another profile's calibration gave."""
        if self._calibrations.setdefault(model, calibration) != calibration and model in self.caches:
            self.caches[model] = PhotoCache(self.caches[model].generations)
        self._calibrations[model] = calibration

    def written(self, model: str, arms: Sequence[Arm], decoding: Decoding) -> list[Generation | None]:
        """The original's caption and each arm's, as far as they are known."""
        known = self.caches.get(model, PhotoCache()).generations
        return [known.get((decoding, arm.digest)) for arm in (ORIGINAL, *arms)]

    def compare(self, pool: ModelPool, model: str, arms: list[Arm], decoding: Decoding) -> list[str]:
        """The original's caption and each arm's. On ZeroGPU this is at most one run."""
        if model not in self.caches or len(self.caches[model].generations) > _CAPTIONS_A_PHOTO:
            self.caches[model] = PhotoCache()
        while (texts := self.caches[model].texts(arms, decoding)) is None:
            self.caches[model] = pool.compare(self.caches[model], model, self.picture, decoding, arms)
        return texts

    def marked(
        self, model: str, texts: Sequence[str], present: Sequence[str] = (), absent: Sequence[str] = ()
    ) -> Comparison:
        """With what has been found so far. The visitor's word overrules the checker's, and may name any noun."""
        unknown = [words for words in (*present, *absent) if object_name(words) is None]
        vocabulary = coco_vocabulary().including(unknown) if unknown else coco_vocabulary()
        there, not_there = (
            frozenset(filter(None, (object_name(words) or vocabulary.category(words) for words in listed)))
            for listed in (present, absent)
        )
        found = Remembering(self.caches.get(model, PhotoCache()).findings)
        return Comparison(tuple(mark(self.path, texts, Labels(there, not_there, found, "your word"), vocabulary)))

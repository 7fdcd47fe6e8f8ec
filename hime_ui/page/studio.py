"""What all visitors share, and what each one has alone."""

import gc
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from PIL import Image

from hime_core.comparison import CaptionMemo
from hime_core.editing.inspection import PairScores
from hime_core.editing.profile import Profile, shipped_profiles
from hime_core.editing.settings import Setting
from hime_core.errors import HimeError
from hime_core.evaluation.results import Results
from hime_core.models.loading import load
from hime_core.models.vlm import VLM
from hime_core.objects.detector import Detection, Detector
from hime_core.objects.verdicts import Judge, by_labels
from hime_core.objects.vocabulary import Verdict, Vocabulary, coco_vocabulary
from hime_core.progress import announce


class Studio:
    """Holds one model at a time. With `local` false, visitors can name no model or path of their own."""

    def __init__(self, model: str, quantize: str | None, profile: Path | None, detector: str, local: bool) -> None:
        self.first_model, self.local = model, local
        self.profiles = {identity.name: Profile.load(path) for path, identity in shipped_profiles().items()}
        if profile:
            self.profiles[model] = Profile.load(profile)
        self.models = list(dict.fromkeys([model, *self.profiles]))
        self._quantize, self._detector_name = quantize, detector
        self._vlm: tuple[str, VLM] | None = None
        self._detector: Detector | None = None
        self._model_lock, self._detector_lock = threading.Lock(), threading.Lock()

    def vlm(self, name: str) -> VLM:
        if not self.local and name not in self.models:
            raise HimeError("Choose one of the listed models.")
        with _turn(self._model_lock, "Loading the model"):
            if self._vlm is None or self._vlm[0] != name:
                self._vlm = None  # whoever is still using the old model keeps it until done
                gc.collect()
                self._vlm = name, load(name, quantize=self._quantize)
            return self._vlm[1]

    def detector(self) -> Detector:
        with _turn(self._detector_lock, "Loading the detector"):
            self._detector = self._detector or Detector(self._detector_name)
            return self._detector


@contextmanager
def _turn(lock: threading.Lock, waiting_for: str) -> Iterator[None]:
    announce(waiting_for)
    with lock:
        yield


@dataclass(eq=False)
class Photo:
    """A visitor's current photo, and all that is known about it."""

    path: str
    picture: Image.Image
    detection: Detection | None = None
    corrections: tuple[list[str], list[str]] | None = None  # the visitor's lists of present and absent objects
    memos: dict[tuple[object, ...], CaptionMemo] = field(default_factory=dict)
    shown: list[str] | None = None  # the original and the edited caption on the page
    boxes_shown: bool = False

    def checker(self) -> tuple[Judge, Vocabulary]:
        """The visitor's word overrules the detector's, and taking a detected object off the list denies it."""
        detected = self.detection.verdict if self.detection else by_labels((), coco_vocabulary().categories)
        if self.corrections is None:
            return detected, coco_vocabulary()
        vocabulary = coco_vocabulary().including([*self.corrections[0], *self.corrections[1]])
        present, absent = ({vocabulary.category(word) for word in words} for words in self.corrections)

        def judge(name: str) -> Verdict:
            if name in absent:
                return "hallucinated"
            if name in present:
                return "present"
            return "unsure" if detected(name) == "unsure" else "hallucinated"

        return judge, vocabulary


@dataclass(frozen=True)
class Request:
    """Where the controls of the Compare tab stand."""

    model: str
    profile: Profile
    setting: Setting
    photo: Photo | None
    prompt: str
    max_new_tokens: int
    num_beams: int


@dataclass
class Visit:
    tab: str = "Compare"
    request: Request | None = None
    photo: Photo | None = None
    pair: PairScores | None = None
    profiles: dict[str, Profile] = field(default_factory=dict)  # calibrated or uploaded, by model
    runs: dict[str, tuple[Results, dict[str, Path]]] = field(default_factory=dict)  # with their photos
    cancelled: set[str] = field(default_factory=set)  # the tabs whose Cancel button was pressed

    def profile(self, studio: Studio, model: str) -> Profile:
        if found := self.profiles.get(model) or studio.profiles.get(model):
            return found
        raise HimeError(f"{model} has no profile yet; make or upload one in the Calibrate tab.")

    def current(self) -> Request:
        if self.request is None:
            raise HimeError("Choose a model with a profile and a valid setting in the Compare tab first.")
        return self.request

    @cached_property
    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """Deleted with the visit."""
        return tempfile.TemporaryDirectory(prefix="hime-")

"""The loaded models, and the pieces of work that need them.

On ZeroGPU each piece runs in a forked worker, so it takes and returns only what pickles, and changes nothing else.
What needs transformers is reached through the lazy names of `hime`, so that the page does not wait for it.
"""

import gc
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

import hime_core as hime
from hime_core.analysis.his import PairScores
from hime_core.common.progress import announce
from hime_core.data.datasets import Sample
from hime_core.data.images import ImageLike
from hime_core.editing.provenance import ModelIdentity
from hime_core.engine.arms import Arm
from hime_core.engine.values import Decoding
from hime_core.judging.detection import Detection
from hime_core.workflows.compare import PhotoCache, compare


@dataclass(frozen=True)
class Loading:
    quantize: str | None
    tiled: bool
    detector: str


class ModelPool:
    """Holds one vision-language model at a time, unless it was preloaded."""

    def __init__(self, loading: Loading) -> None:
        self._loading = loading
        self._vlms: dict[str, hime.VLM] = {}
        self._detector: hime.Detector | None = None
        self._model_lock, self._detector_lock = threading.Lock(), threading.Lock()

    def preload(self, names: Sequence[str]) -> None:
        """Load these and the detector now, for workers to inherit."""
        self._vlms = {name: self._load(name) for name in names}
        self.detector()

    def vlm(self, name: str) -> "hime.VLM":
        if found := self._vlms.get(name):
            return found
        with _turn(self._model_lock, "Loading the model"):
            if name not in self._vlms:
                self._vlms = {}  # whoever is still using the old model keeps it until done
                gc.collect()
                torch.cuda.empty_cache()
                self._vlms = {name: self._load(name)}
            return self._vlms[name]

    def detector(self) -> "hime.Detector":
        if self._detector is None:
            with _turn(self._detector_lock, "Loading the detector"):
                self._detector = self._detector or hime.Detector(self._loading.detector)
        return self._detector

    def detect(self, image: ImageLike) -> Detection:
        """Loads the detector only now, so that a visitor can read the captions meanwhile."""
        return self.detector().detect(image)

    def compare(
        self, cache: PhotoCache, model: str, picture: Image.Image, decoding: Decoding, arms: list[Arm]
    ) -> PhotoCache:
        """Returns `cache` with all that the comparison found, since a worker's copy would be lost."""
        compare(self.vlm(model), picture, arms, self, **decoding._asdict(), cache=cache)
        return cache

    def name_directions(
        self, model: str, fitted_for: ModelIdentity, directions: torch.Tensor
    ) -> list[tuple[list[str], list[str]]]:
        fitted_for.require_same(self.vlm(model).identity)
        return hime.direction_words(self.vlm(model), directions)

    def measure_pair(self, model: str, picture: Image.Image, pair: tuple[str, str], prompt: str) -> PairScores:
        return hime.pair_scores(self.vlm(model), picture, *pair, prompt)

    def calibrate(self, model: str, samples: list[Sample], method: str, work: Path, out: Path) -> None:
        hime.calibrate(self.vlm(model), samples, work, method, detector=self.detector).save(out)

    def _load(self, name: str) -> "hime.VLM":
        return hime.load(name, quantize=self._loading.quantize, tiled=self._loading.tiled)


@contextmanager
def _turn(lock: threading.Lock, waiting_for: str) -> Iterator[None]:
    announce(waiting_for)
    with lock:
        yield

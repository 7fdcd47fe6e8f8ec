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
from typing import Any

import torch
from PIL import Image

import hime_core as hime
from hime_core.analysis.his import PairScores
from hime_core.common import defaults
from hime_core.common.progress import announce
from hime_core.data.captions import CaptionLine
from hime_core.data.datasets import Sample
from hime_core.editing.edit import Edit
from hime_core.editing.provenance import MarkCalibration, ModelIdentity
from hime_core.engine.arms import Arm
from hime_core.engine.values import Decoding
from hime_core.judging.checker import Checker, load_detector
from hime_core.judging.memory import Remembering
from hime_core.workflows.check import CheckedLine, check_all, load_judge
from hime_core.workflows.compare import PhotoCache, compare
from hime_core.workflows.compare_all import ComparedPhoto


@dataclass(frozen=True)
class Loading:
    quantize: str | None
    tiled: bool
    detector: str | None
    checker: str | None = None  # a model that judges in place of the one that captions
    checker_profile: Path | None = None

    @property
    def is_usual(self) -> bool:
        return self == Loading(None, False, defaults.DETECTOR)


class ModelPool:
    """Holds one vision-language model at a time, unless it was preloaded."""

    def __init__(self, loading: Loading) -> None:
        self.loading = loading
        self._vlms: dict[str, hime.VLM] = {}
        self._judge: tuple[hime.VLM, MarkCalibration | None] | None = None
        self._model_lock = threading.Lock()

    def preload(self, names: Sequence[str]) -> None:
        """Load these, the checker and the detector now, for workers to inherit."""
        self._vlms = {name: self._load(name) for name in names}
        self.checker(names[0], None)
        if self.loading.detector:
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
        return load_detector(self.loading.detector or defaults.DETECTOR)

    def checker(self, model: str, marks: MarkCalibration | None, detector: bool = True) -> Checker:
        """What judges the captions of `model`, whose profile holds `marks`."""
        loading, second_voice = self.loading, self.loading.detector if detector else None
        if loading.checker is None:
            return Checker(self.vlm(model), marks, second_voice)
        with _turn(self._model_lock, "Loading the checker"):
            self._judge = self._judge or load_judge(loading.checker, loading.checker_profile, quantize=loading.quantize)
        return Checker(*self._judge, second_voice)

    def compare(
        self, cache: PhotoCache, model: str, picture: Image.Image, decoding: Decoding, arms: list[Arm]
    ) -> PhotoCache:
        """Returns `cache` with all that the comparison found, since a worker's copy would be lost."""
        marks = next((arm.edit.marks for arm in arms if arm.edit), None)
        compare(self.vlm(model), picture, arms, self.checker(model, marks), **decoding._asdict(), cache=cache)
        return cache

    def compare_all(
        self, model: str, photos: list[Path], edit: Edit, decoding: Decoding, work: Path
    ) -> list[ComparedPhoto]:
        done: list[ComparedPhoto] = []
        judge = self.checker(model, edit.marks)
        for photo in hime.compare_all(self.vlm(model), photos, edit, judge, **decoding._asdict(), work=work):
            done.append(photo)
            announce("", done.copy())
        return done

    def explain(
        self, model: str, picture: Image.Image, text: str, span: tuple[int, int], edit: Edit, prompt: str
    ) -> Any:
        """Without a verdict, which the page already has."""
        return hime.explain(self.vlm(model), picture, text, span, edit, Remembering({}), prompt)

    def check(
        self, model: str, marks: MarkCalibration | None, lines: list[CaptionLine], work: Path | None
    ) -> list[CheckedLine]:
        return list(check_all(self.checker(model, marks), lines, work, resume=work is not None))

    def name_directions(
        self, model: str, fitted_for: ModelIdentity, directions: torch.Tensor
    ) -> list[tuple[list[str], list[str]]]:
        fitted_for.require_same(self.vlm(model).identity)
        return hime.direction_words(self.vlm(model), directions)

    def measure_pair(self, model: str, picture: Image.Image, pair: tuple[str, str], prompt: str) -> PairScores:
        return hime.pair_scores(self.vlm(model), picture, *pair, prompt)

    def calibrate(self, model: str, samples: list[Sample], method: str, work: Path, out: Path) -> None:
        detector = self.detector if self.loading.detector else None
        hime.calibrate(self.vlm(model), samples, work, method, detector=detector).save(out)

    def _load(self, name: str) -> "hime.VLM":
        return hime.load(name, quantize=self.loading.quantize, tiled=self.loading.tiled)


@contextmanager
def _turn(lock: threading.Lock, waiting_for: str) -> Iterator[None]:
    announce(waiting_for)
    with lock:
        yield

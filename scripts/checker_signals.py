"""What a model and the detector make of labelled claims, kept on disk so that a refit takes seconds."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

import hime_core as hime
from benchmarks.labelled_captions import Labelled, is_coco
from hime_core.common import defaults
from hime_core.common.files import cache_folder
from hime_core.common.keys import work_key
from hime_core.common.progress import Bar
from hime_core.engine.asking import Interview
from hime_core.judging import signals
from hime_core.judging.checker import load_detector
from hime_core.objects.claims import Claim

type Tensors = dict[str, torch.Tensor]

_DEPTH = 0.625  # of the decoder. Deeper layers add nothing, and so need not run.


class Example(NamedTuple):
    caption: Labelled
    claim: Claim
    question: torch.Tensor  # the state that each probe reads
    sentence: torch.Tensor
    detected: float | None  # only for COCO's categories, in photos that DETR was not trained on


class Signals:
    def __init__(self, vlm: hime.VLM) -> None:
        self.vlm, deepest = vlm, round(_DEPTH * len(vlm.layers))
        self.question_layers, self.sentence_layers = [deepest], [deepest - 4, deepest - 2, deepest]

    def of(self, captions: Sequence[Labelled]) -> list[Example]:
        """An example for each labelled claim."""
        by_photo: dict[Path, list[tuple[Labelled, Claim]]] = defaultdict(list)
        for caption in captions:
            by_photo[caption.photo] += [(caption, claim) for claim in caption.claims()]
        return [each for photo in Bar(by_photo, desc="Asking") for each in self._examples(photo, by_photo[photo])]

    def _examples(self, photo: Path, pairs: list[tuple[Labelled, Claim]]) -> list[Example]:
        if not pairs:
            return []
        interview, claims = Interview(self.vlm, photo, persist=True), [claim for _, claim in pairs]
        questions = _kept(
            work_key(model=self._digest, photo=photo, layers=self.question_layers),
            {signals.prompt(claim): claim for claim in claims},
            lambda new: signals.question_states(interview, new, self.question_layers),
        )
        sentences = _kept(
            work_key(model=self._digest, photo=photo, layers=self.sentence_layers),
            {claim.context: claim for claim in claims},
            lambda new: signals.sentence_states(interview, new, self.sentence_layers),
        )
        fair = [claim for claim in claims if is_coco(claim) and pairs[0][0].coco_objects is not None]
        seen = _glance(photo) if fair else {}
        return [
            Example(caption, c, questions[signals.prompt(c)], sentences[c.context], seen.get(c.object))
            for caption, c in pairs
        ]

    @cached_property
    def _digest(self) -> str:
        return self.vlm.digest


def _glance(photo: Path) -> dict[str, float]:
    path = _path(work_key(detector=defaults.DETECTOR, photo=photo))
    if not path.exists():
        scores = load_detector(defaults.DETECTOR).glance(photo).scores
        save_file({name: torch.tensor(score) for name, score in scores.items()}, path)
    return {name: float(score) for name, score in load_file(path).items()}


def _kept(key: str, claims: dict[str, Claim], work: Callable[[list[Claim]], torch.Tensor]) -> Tensors:
    known: Tensors = {}
    with suppress(FileNotFoundError):
        known = load_file(_path(key))
    if new := [name for name in claims if name not in known]:
        known |= {name: row.clone() for name, row in zip(new, work([claims[name] for name in new]), strict=True)}
        save_file(known, _path(key))
    return known


def _path(key: str) -> Path:
    (folder := cache_folder() / "signals").mkdir(parents=True, exist_ok=True)
    return folder / f"{key}.safetensors"

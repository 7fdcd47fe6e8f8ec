"""What all visitors share, and what each one has alone."""

import tempfile
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from PIL import Image

from hime_core import defaults
from hime_core.comparison import CaptionMemo, Decoding
from hime_core.editing.edit import Edit
from hime_core.editing.his import PairScores
from hime_core.editing.profile import Profile, shipped_profiles
from hime_core.editing.settings import Setting
from hime_core.errors import HimeError
from hime_core.evaluation.results import Results
from hime_core.models.known import KNOWN_MODELS
from hime_core.objects.detection import Detection
from hime_core.objects.verdicts import Judge, by_labels
from hime_core.objects.vocabulary import Verdict, Vocabulary, coco_vocabulary
from hime_core.progress import announce
from hime_ui.page.shelf import Shelf

APP_TOKENS, APP_BEAMS = 512, 4


class Studio:
    """With `local` false, visitors can name no model or path of their own."""

    def __init__(self, shelf: Shelf, model: str | None, profile: Path | None, local: bool) -> None:
        self.shelf, self.local = shelf, local
        self.profiles = {identity.name: Profile.load(path) for path, identity in shipped_profiles().items()}
        self.first_model = model or (defaults.MODEL if defaults.MODEL in self.profiles else next(iter(self.profiles)))
        if profile:
            self.profiles[self.first_model] = Profile.load(profile)
        self.models = list(dict.fromkeys([self.first_model, *self.profiles, *(KNOWN_MODELS if local else ())]))

    def profile(self, model: str) -> Profile:
        if model not in self.profiles:
            raise HimeError(f"{model} has no profile yet; make or upload one in the Calibrate tab.")
        return self.profiles[model]

    def require_listed(self, model: str) -> None:
        if not self.local and model not in self.models:
            raise HimeError("Choose one of the listed models.")


@dataclass(eq=False)
class Photo:
    """A visitor's current photo, and all that is known about it."""

    path: str
    picture: Image.Image
    detection: Detection | None = None
    opinions: dict[str, dict[str, float]] = field(default_factory=dict)  # by model
    corrections: tuple[list[str], list[str]] | None = None  # the visitor's lists of present and absent objects
    memos: dict[tuple[object, ...], CaptionMemo] = field(default_factory=dict)
    boxes_shown: bool = False

    def known(self, request: "Request") -> list[str] | None:
        """Both captions, if showing them needs no model."""
        memo, edits = self.memos.get((request.model, request.decoding)), request.arms
        if memo is None or memo.missing(edits) or (found := self._evidence(request.model)) is None:
            return None
        return None if found.disputed(texts := memo.captions(edits)) else texts

    def describe(self, shelf: Shelf, request: "Request", edits: list[Edit | None]) -> list[str]:
        """A caption an edit. The detector follows them, so that the visitor can read meanwhile."""
        write = partial(shelf.captions, request.model, self.picture, request.decoding)
        texts = self.memos.setdefault((request.model, request.decoding), CaptionMemo(write)).captions(edits)
        announce("Looking for the objects", texts)
        self.detection = self.detection or shelf.detect(self.picture)
        opinions = self.opinions.setdefault(request.model, {})
        if disputed := self.detection.hearing(opinions).disputed(texts):
            opinions |= shelf.ask(request.model, self.picture, disputed)
        return texts

    def _evidence(self, model: str) -> Detection | None:
        return self.detection and self.detection.hearing(self.opinions.get(model, {}))

    def checker(self, model: str) -> tuple[Judge, Vocabulary]:
        """The visitor's word overrules the detector's, and taking a detected object off the list denies it."""
        detected = found.verdict if (found := self._evidence(model)) else by_labels((), coco_vocabulary().categories)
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
    decoding: Decoding

    @cached_property
    def arms(self) -> list[Edit | None]:
        """The original, and the edit."""
        return [None, self.edit()]

    def edit(self, **changes: Any) -> Edit:
        return self.profile.edit(**dict(self.setting) | changes)


@dataclass
class Visit:
    tab: str = "Compare"
    request: Request | None = None
    charted: object = None  # what the HIS chart was last drawn from; the browser moves it with the sliders
    photo: Photo | None = None
    pair: PairScores | None = None
    profiles: dict[str, Profile] = field(default_factory=dict)  # calibrated or uploaded, by model
    runs: dict[str, tuple[Results, dict[str, Path]]] = field(default_factory=dict)  # with their photos
    cancelled: set[str] = field(default_factory=set)  # the tabs whose Cancel button was pressed

    def profile(self, studio: Studio, model: str) -> Profile:
        return self.profiles.get(model) or studio.profile(model)

    def current(self) -> Request:
        if self.request is None:
            raise HimeError("Choose a model with a profile and a valid setting in the Compare tab first.")
        return self.request

    @cached_property
    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """Deleted with the visit."""
        return tempfile.TemporaryDirectory(prefix="hime-")

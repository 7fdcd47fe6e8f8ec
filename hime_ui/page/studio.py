"""What all visitors share, and what each one has alone."""

import tempfile
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from PIL import Image

from hime_core.analysis.his import PairScores
from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.editing.edit import Edit
from hime_core.editing.settings import Setting
from hime_core.engine.arms import Arm
from hime_core.engine.values import Decoding
from hime_core.judging.labels import Labels, object_name
from hime_core.judging.memory import Remembering
from hime_core.judging.verdicts import mark
from hime_core.models.known import KNOWN_MODELS
from hime_core.objects.vocabulary import coco_vocabulary
from hime_core.profile import Profile, shipped_profiles
from hime_core.workflows.compare import Comparison, PhotoCache
from hime_ui.page.model_pool import ModelPool
from hime_ui.page.uploads import open_photo, open_profile

APP_TOKENS, APP_BEAMS = 512, 4
_CAPTIONS_A_PHOTO = 256  # that are remembered

type ProfileSource = Profile | Path  # one that the app started with, or the file of a visitor's own


class Studio:
    """With `local` false, visitors can name no model or path of their own."""

    def __init__(self, pool: ModelPool, model: str | None, profile: Path | None, local: bool) -> None:
        self.pool, self.local = pool, local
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
    caches: dict[str, PhotoCache] = field(default_factory=dict)  # by model
    corrections: tuple[list[str], list[str]] = ([], [])  # the visitor's lists of present and absent objects

    @property
    def picture(self) -> Image.Image:
        """Decoding a large photo takes much memory, so only a job asks for this."""
        return open_photo(self.path)

    def known(self, request: "Request") -> list[str] | None:
        """Both captions, if showing them needs no model."""
        return self.caches.get(request.model, PhotoCache()).texts([request.arm], request.decoding)

    def compare(self, pool: ModelPool, request: "Request", arms: list[Arm]) -> list[str]:
        """The original's caption and each arm's. On ZeroGPU this is at most one run."""
        model, decoding = request.model, request.decoding
        if model not in self.caches or len(self.caches[model].generations) > _CAPTIONS_A_PHOTO:
            self.caches[model] = PhotoCache()
        while (texts := self.caches[model].texts(arms, decoding)) is None:
            self.caches[model] = pool.compare(self.caches[model], model, self.picture, decoding, arms)
        return texts

    def marked(self, model: str, texts: list[str]) -> Comparison:
        """With what has been found so far. The visitor's word overrules the checker's, and may name any noun."""
        unknown = [words for listed in self.corrections for words in listed if object_name(words) is None]
        vocabulary = coco_vocabulary().including(unknown)
        present, absent = (
            frozenset(filter(None, (object_name(words) or vocabulary.category(words) for words in listed)))
            for listed in self.corrections
        )
        found = Remembering(self.caches.get(model, PhotoCache()).findings)
        return Comparison(tuple(mark(self.path, texts, Labels(present, absent, found, "your word"), vocabulary)))


@dataclass(frozen=True)
class Request:
    """Where the controls of the Compare tab stand."""

    model: str
    source: ProfileSource
    setting: Setting
    photo: Photo | None
    decoding: Decoding

    @property
    def profile(self) -> Profile:
        return _opened(self.source)

    @property
    def arm(self) -> Arm:
        return Arm.of(_edit(self.source, self.setting))

    def edit(self, **changes: Any) -> Edit:
        return self.profile.edit(**dict(self.setting) | changes)


def _opened(source: ProfileSource) -> Profile:
    return open_profile(source) if isinstance(source, Path) else source


@lru_cache(maxsize=8)
def _edit(source: ProfileSource, setting: Setting) -> Edit:
    return _opened(source).edit(**dict(setting))


@dataclass
class Session:
    """One visitor's choices. It holds nothing large, since there may be many."""

    tab: str = "Compare"
    request: Request | None = None
    refusal: str = ""  # why there is no request
    charted: object = None  # what the HIS chart was last drawn from; the browser moves it with the sliders
    photo: Photo | None = None
    pair: PairScores | None = None
    checking: object = None  # the Check tab's latest piece of work
    profiles: dict[str, Path] = field(default_factory=dict)  # calibrated or uploaded, by model
    runs: dict[str, Path] = field(default_factory=dict)  # each a run folder or its scores.json
    cancelled: set[str] = field(default_factory=set)  # the tabs whose Cancel button was pressed

    def source(self, studio: Studio, model: str) -> ProfileSource:
        return self.profiles.get(model) or studio.profile(model)

    def profile(self, studio: Studio, model: str) -> Profile:
        return _opened(self.source(studio, model))

    def current(self) -> Request:
        if self.request is None:
            raise HimeError("Choose a model with a profile and a valid setting in the Compare tab first.")
        return self.request

    @cached_property
    def scratch(self) -> tempfile.TemporaryDirectory[str]:
        """Deleted with the session."""
        return tempfile.TemporaryDirectory(prefix="hime-")

"""What all visitors share."""

import os
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.editing.edit import Edit
from hime_core.editing.settings import Setting
from hime_core.engine.arms import Arm
from hime_core.models.checkpoint import find_checkpoint
from hime_core.models.known import KNOWN_MODELS
from hime_core.profile import Profile, shipped_profiles
from hime_ui.page.model_pool import ModelPool
from hime_ui.page.uploads import open_profile

APP_TOKENS, APP_BEAMS = 512, 4  # at most
PAGE_TOKENS = 160  # to begin with, since most inventions come late in a caption

type ProfileSource = Profile | Path  # one that the app started with, or the file of a visitor's own


class Studio:
    """With `local` false, visitors can name no model or path of their own."""

    def __init__(self, pool: ModelPool, model: str | None, profile: Path | None, local: bool) -> None:
        self.pool, self.local = pool, local
        self.profiles = {identity.name: Profile.load(path) for path, identity in shipped_profiles().items()}
        self.first_model = model or (defaults.MODEL if defaults.MODEL in self.profiles else next(iter(self.profiles)))
        self.started_with = Profile.load(profile) if profile else None
        if self.started_with:
            self.profiles[self.first_model] = self.started_with
        self.models = list(dict.fromkeys([self.first_model, *self.profiles, *(KNOWN_MODELS if local else ())]))

    def profile(self, model: str) -> Profile:
        """A folder with a copy of a model's weights has that model's profile."""
        if model in self.profiles:
            return self.profiles[model]
        self.require_listed(model)
        folder = typed_path(model)
        if model and os.path.isdir(folder):  # noqa: PTH112 (pathlib's raises for a name that is too long)
            if same := [p for p in self.profiles.values() if p.model.fingerprint == _fingerprint(folder)]:
                return same[0]
        elif model.count("/") != 1 or model.startswith(("/", ".", "~")):
            raise HimeError(f"{model!r} is neither a folder nor a Hub name, such as {defaults.MODEL}.")
        raise HimeError(f"{model} has no profile yet; make or upload one in the Calibrate tab.")

    def require_listed(self, model: str) -> None:
        if not self.local and model not in self.models:
            raise HimeError("Choose one of the listed models.")

    def require_few(self, count: int, limit: int, things: str) -> None:
        if not self.local and count > limit:
            raise HimeError(f"This shared app takes at most {limit} {things}; run it on your own machine for more.")


@dataclass(frozen=True)
class Editing:
    """A model, its profile and a setting."""

    model: str
    source: ProfileSource
    setting: Setting

    @property
    def profile(self) -> Profile:
        return opened(self.source)

    @property
    def edit(self) -> Edit:
        return _edit(self.source, self.setting)

    @property
    def arm(self) -> Arm:
        return Arm.of(self.edit)


def typed_path(typed: str) -> Path:
    return Path(os.path.expanduser(typed))  # noqa: PTH111 (pathlib's raises for an unknown user)


def opened(source: ProfileSource) -> Profile:
    return open_profile(source) if isinstance(source, Path) else source


@lru_cache(maxsize=16)
def _edit(source: ProfileSource, setting: Setting) -> Edit:
    return opened(source).edit(**dict(setting))


@lru_cache(maxsize=16)
def _fingerprint(folder: Path) -> str:
    return find_checkpoint(folder).fingerprint

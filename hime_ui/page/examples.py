"""The example photos, and the real model's captions of them, which the page shows before any model has loaded."""

from functools import cache, lru_cache
from pathlib import Path

from pydantic import BaseModel

from hime_core.common.files import ASSETS
from hime_core.common.keys import work_key
from hime_core.common.records import read_document
from hime_core.editing.settings import Setting
from hime_core.engine.arms import ORIGINAL
from hime_core.engine.values import Decoding, Generation
from hime_core.judging.checker import shipped_calibration
from hime_core.judging.verdicts import Finding
from hime_core.profile import Profile
from hime_core.workflows.compare import PhotoCache

FOLDER = ASSETS / "examples"
STORE = FOLDER / "captions.json"
# By file name, with what each button is called. The page opens on the first.
TITLES = {
    "mountains": "Mountains behind an autumn wood",
    "drum": "A drum on a bean bag",
    "nuthatch": "A nuthatch on a tree",
    "cables": "The cables of a bridge",
    "dogs": "Two dogs on a balcony",
    "reading": "A painting of a girl who reads",
}
PATHS = {name: str(FOLDER / f"{name}.jpg") for name in TITLES}


class Stored(BaseModel):
    """What a comparison of one photo gave."""

    decoding: Decoding
    settings: list[Setting]
    captions: list[Generation]  # the original's, and then each setting's
    findings: dict[str, Finding]


class Store(BaseModel):
    comparisons: dict[str, Stored]  # by `key`


@lru_cache(maxsize=64)
def key(photo: str, profile: Profile) -> str:
    return work_key(photo=Path(photo), model=profile.model, profile=profile, marks=shipped_calibration(profile.model))


def stored_cache(photo: str, profile: Profile) -> PhotoCache | None:
    """None unless this very photo was compared under this very model and profile."""
    if photo not in PATHS.values() or (stored := _store().comparisons.get(key(photo, profile))) is None:
        return None
    digests = [ORIGINAL.digest, *(profile.edit(**dict(setting)).digest for setting in stored.settings)]
    written = {(stored.decoding, digest): caption for digest, caption in zip(digests, stored.captions, strict=True)}
    return PhotoCache(written, dict(stored.findings))


@cache
def _store() -> Store:
    return read_document(STORE).parse(Store)

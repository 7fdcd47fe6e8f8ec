"""The contents of a run folder's `manifest.json`: everything that its answers depend on."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from hime_core.common.errors import HimeError
from hime_core.common.files import write_text
from hime_core.common.keys import file_digest
from hime_core.common.records import FileName, read_records
from hime_core.editing.provenance import ModelIdentity
from hime_core.editing.settings import Setting
from hime_core.engine.arms import ORIGINAL, Arm, original_with
from hime_core.evaluation.results import FORMAT_VERSION

MANIFEST = "manifest.json"
MODEL_FILES = "the model's weights, generation settings, chat template or processor"


class PhotoRecord(BaseModel):
    path: FileName  # absolute
    digest: str


class ArmRecord(BaseModel):
    setting: Setting | None  # of its edit
    digest: str
    beams: int | None = None  # its own

    @classmethod
    def of(cls, arm: Arm) -> "ArmRecord":
        return cls(setting=arm.edit.setting if arm.edit else None, digest=arm.digest, beams=arm.beams)


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    benchmark: str
    model: ModelIdentity
    model_digest: str | None = None  # `VLM.digest`; the first release recorded none
    ignored_generation_settings: dict[str, Any] = {}  # the checkpoint's own, such as a repetition penalty
    precision: str
    max_new_tokens: int
    num_beams: int
    prompts: list[str]
    questions: str  # a digest of which question goes with which photo
    arms: dict[str, ArmRecord]
    scoring: dict[str, str | int]
    photos: dict[str, PhotoRecord]  # by image id
    unreadable: list[str] = []  # why each photo that was left out could not be read

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        return read_records(folder / MANIFEST)[0].parse(cls)

    def save(self, folder: Path) -> None:
        write_text(folder / MANIFEST, json.dumps(self.model_dump(), indent=1))  # pydantic cannot write every file name

    def baseline(self, arm: str) -> str:
        """The name of the original under this arm's beams. The originals themselves are compared with the run's."""
        beams = self.arms[arm].beams if arm in self.arms else None
        if beams is None or beams == self.num_beams or arm == original_with(beams).name:
            return ORIGINAL.name
        return original_with(beams).name

    def continuing(self, earlier: "Manifest", folder: Path) -> "Manifest":
        """This manifest with the earlier one's arms, if the answers in `folder` still hold."""
        ours, theirs = self._conditions(), earlier._conditions()
        changed = [name for name in ours if ours[name] != theirs[name]]
        if not changed and earlier.model_digest not in (None, self.model_digest):
            changed.append(MODEL_FILES)
        if any(earlier.arms.get(name, arm).digest != arm.digest for name, arm in self.arms.items()):
            changed.append("profile")
        if changed:
            raise other_run(folder, changed)
        return self.model_copy(update={"arms": earlier.arms | self.arms})

    def _conditions(self) -> dict[str, object]:
        return {
            "format version": self.format_version,
            "benchmark": self.benchmark,
            "model": (self.model.fingerprint, self.model.image_settings),
            "precision": self.precision,
            "token limit": self.max_new_tokens,
            "beams": self.num_beams,
            "questions": self.questions,
            "photos": {image_id: photo.digest for image_id, photo in self.photos.items()},
        }


def other_run(folder: Path, differences: list[str]) -> HimeError:
    return HimeError(f"{folder} holds a run that differs in: {', '.join(differences)}. Name a new folder.")


def run_photos(folder: Path, image_ids: Iterable[str]) -> dict[str, Path]:
    """Those of these photos of a run that are still where they were, and as they were."""
    photos = Manifest.load(folder).photos if (folder / MANIFEST).is_file() else {}
    paths = {image_id: Path(photos[image_id].path) for image_id in image_ids if image_id in photos}
    return {key: path for key, path in paths.items() if path.is_file() and file_digest(path) == photos[key].digest}

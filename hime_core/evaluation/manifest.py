"""The contents of a run folder's `manifest.json`: everything that its answers depend on."""

from pathlib import Path

from pydantic import BaseModel

from hime_core.data.records import read_records
from hime_core.editing.provenance import ModelIdentity
from hime_core.editing.settings import Setting
from hime_core.errors import HimeError
from hime_core.evaluation.results import FORMAT_VERSION

MANIFEST = "manifest.json"


class PhotoRecord(BaseModel):
    path: Path
    digest: str


class ArmRecord(BaseModel):
    setting: Setting
    digest: str  # of the edit's matrices


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    benchmark: str
    model: ModelIdentity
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

    def continuing(self, earlier: "Manifest", folder: Path) -> "Manifest":
        """This manifest with the earlier one's arms, if the answers in `folder` still hold."""
        ours, theirs = self._conditions(), earlier._conditions()
        changed = [name for name in ours if ours[name] != theirs[name]]
        if any(earlier.arms.get(name, arm).digest != arm.digest for name, arm in self.arms.items()):
            changed.append("profile")
        if changed:
            raise HimeError(f"{folder} holds a run that differs in: {', '.join(changed)}. Name a new folder.")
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


def run_photos(folder: Path) -> dict[str, Path]:
    """The photos of a run that are still where they were."""
    photos = Manifest.load(folder).photos if (folder / MANIFEST).is_file() else {}
    return {image_id: photo.path for image_id, photo in photos.items() if photo.path.is_file()}

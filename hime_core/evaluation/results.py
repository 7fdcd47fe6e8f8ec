"""The contents of `scores.json`: everything that the report and the Evaluate tab show."""

from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from hime_core.common.errors import HimeError
from hime_core.common.files import ASSETS, PathLike
from hime_core.common.records import Items, Table, read_document
from hime_core.editing.settings import Setting
from hime_core.evaluation.intervals import Difference, Metric
from hime_core.judging.verdicts import Caption

FORMAT_VERSION = 1
ANSWERS = "answers.jsonl"


class ChangedPhoto(BaseModel):
    image_id: str
    outcome: Literal["fixed", "broken"]  # the caption stopped, or started, hallucinating
    original: Caption
    edited: Caption


class ArmScores(BaseModel):
    """How one arm did: the original model, an edit, a decoder, or a file of answers made elsewhere."""

    name: str
    setting: Setting | None = None
    scores: Table[str, float | None]
    baseline: str | None = None  # the arm that it is compared with, if that is not the first
    differences: Table[str, Difference] = {}  # from its baseline
    verdict: str | None = None
    warnings: Items[str] = []
    invented: Table[str, int] = {}  # category: photos in which it was named though absent
    found: Table[str, int] = {}  # category: photos in which it was rightly named
    lost: Table[str, int] = {}  # category: photos in which only its baseline found it
    splits: Table[str, Table[str, float | None]] = {}  # the scores of each split, where `scores` is their mean
    changed: Items[ChangedPhoto] = []


class Results(BaseModel):
    format_version: int = FORMAT_VERSION
    benchmark: str
    data: str
    photos: int
    model: str | None = None
    details: Table[str, str | int] = {}  # decoding, vocabulary and the like
    metrics: Table[str, Metric]
    arms: Items[ArmScores]

    def baseline(self, arm: ArmScores) -> ArmScores:
        return next((other for other in self.arms if other.name == arm.baseline), self.arms[0])

    @classmethod
    def load(cls, path: PathLike) -> "Results":
        """Read a `scores.json`, or the one in a run folder."""
        record = read_document(Path(path) / "scores.json" if Path(path).is_dir() else path)
        if isinstance(record.value, dict) and record.value.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise HimeError(f"{path} was written by a newer release; upgrade HIME Studio.")
        results = record.parse(cls)
        if not results.arms:
            raise HimeError(f"{path} holds no scores.")
        return results


@cache
def _shipped() -> dict[str, Results]:
    return {path.stem: Results.load(path) for path in sorted((ASSETS / "results").glob("*.json"))}


def shipped_results(model: str) -> dict[str, Results]:
    """The runs that come with the package for a model, by name."""
    return {name: results for name, results in _shipped().items() if results.model == model}

"""Captions from elsewhere, each matched to its photo's labels."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from hime_core.common.errors import HimeError
from hime_core.common.records import FileName, Id, Prose, Record, canonical_id, read_records, refuse_duplicates
from hime_core.data.datasets import Sample, is_coco, labels, parse_samples
from hime_core.evaluation.answers.arms import answered_by_all, read_arms, scored
from hime_core.evaluation.chair import Chair
from hime_core.evaluation.layouts import Choices, Row, read_layout
from hime_core.evaluation.results import Results
from hime_core.objects.vocabulary import Vocabulary


class _TruthLine(BaseModel):
    image_id: Id = Field(validation_alias=AliasChoices("image_id", "image"))
    image: FileName = ""
    objects: list[Prose]
    unsure: list[str] = []
    captions: list[Prose] | None = None


class _Photos:
    """The labelled photos, by any name that a file may have for one."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        refuse_duplicates(((sample.image_id, sample.where) for sample in samples), "image id")
        self.samples = {sample.image_id: sample for sample in samples}
        names = [(name, s.image_id) for s in samples for name in {s.image.as_posix(), s.image.name}]
        names += [(key, s.image_id) for s in samples if s.image.name and (key := _number(s.image.name)) == s.image_id]
        uses = Counter(name for name, _ in set(names))
        self._by_name = {name: image_id for name, image_id in names if uses[name] == 1}
        self._by_number = {_number(s.image.name): s.image_id for s in samples if not s.image_id.isdigit()}

    def find(self, value: str) -> str | None:
        """The id that `value` stands for, which may be one without labels; None if it cannot be told."""
        path, number = PurePosixPath(value), _number(value)
        for ending in ("/".join(path.parts[start:]) for start in range(len(path.parts))):
            if ending in self._by_name:
                return self._by_name[ending]
        for key in (canonical_id(value), number):
            if sample := self.samples.get(key):
                # "3.jpg" is not photo 3 where that photo is known to have another name.
                return None if path.suffix[1:].isalpha() and sample.image.name and key.isdigit() else key
        return self._by_number.get(number) or (number if number.isdigit() else None)


def score_chair(files: Sequence[Path], truth: Path | None, vocabulary: Vocabulary, choices: Choices) -> Results:
    """The labels are in `truth`, or else in the first file."""
    arms = read_arms(files, lambda path: read_layout(path, "captions", choices), choices)
    first, is_dataset = next(iter(arms.values())), False
    if truth:
        named = {_number(value) for rows in arms.values() for row in rows for value in _names(row).values()}
        samples, is_dataset = _read_truth(truth, named, vocabulary)
    else:
        samples = [_own_truth(row, number, vocabulary) for number, row in enumerate(first, start=1)]
    photos = _Photos(samples)
    keyed = {name: _by_photo(rows, photos, truth or files[0]) for name, rows in arms.items()}
    shared, warnings = answered_by_all(keyed, "photo")
    if is_dataset and len(shared) < len(samples):
        warnings.append(f"The captions are of {len(shared)} of {len(samples)} labelled photos.")
    chair = Chair(
        [photos.samples[key] for key in shared], (truth or files[0]).name, vocabulary=vocabulary, any_noun=False
    )
    return scored(chair, keyed, warnings, files)


def _number(value: str) -> str:
    """The number in a name such as val/COCO_val2014_000000000042.jpg, or else the name without its folders."""
    return canonical_id(PurePosixPath(value).name or ".")


def _names(row: Row) -> dict[str, str]:
    """LLaVA and AMBER give the photo's id as the question's. Beside a photo's own field, that is only a row number."""
    return row.photos or row.ids


def _by_photo(rows: list[Row], photos: _Photos, truth: Path) -> dict[str, Row]:
    keys = []
    for number, row in enumerate(rows, start=1):
        if not (names := _names(row)):
            if f"#{number}" not in photos.samples or len(rows) != len(photos.samples):
                raise HimeError(f"{row.where}: no field names the photo; say which does with --field photo=NAME.")
            keys.append(f"#{number}")
            continue
        found = {key: field for field, value in names.items() if (key := photos.find(value))}
        if len(found) > 1:
            one, other, *_ = found.values()
            raise HimeError(
                f"{row.where}: `{one}` and `{other}` name different photos; say which is right with --field photo=NAME."
            )
        if not found.keys() & photos.samples.keys():
            advice = "; if its id is the photo's, say so with --field photo=NAME" if row.photos and row.ids else ""
            raise HimeError(f"{row.where}: {truth} has no image {next(iter(found or names.values()))}{advice}.")
        keys.append(next(iter(found)))
    refuse_duplicates(zip(keys, (row.where for row in rows), strict=True), "image id")
    return dict(zip(keys, rows, strict=True))


def _own_truth(row: Row, number: int, vocabulary: Vocabulary) -> Sample:
    objects: Any = row.fields.get("objects", row.fields.get("mscoco_gt_words"))
    if objects is None:
        raise HimeError(f"{row.where}: the line has no `objects`; name the ground truth with --truth.")
    if isinstance(objects, str):  # a spreadsheet's cell
        objects = re.findall(r"\w[\w ]*", objects)
    names, captions = list(_names(row).values()), row.fields.get("captions")
    line = {
        "image_id": names[0] if names else f"#{number}",
        "objects": objects,
        "captions": captions if isinstance(captions, list) else None,
        **({"image": names[-1]} if len(names) > 1 else {}),
    }
    return _sample(Record(row.where, line), vocabulary)


def _sample(record: Record, vocabulary: Vocabulary) -> Sample:
    line = record.parse(_TruthLine)
    return Sample(
        image=Path(line.image.replace("\\", "/")),
        image_id=line.image_id,
        objects=labels(line.objects, vocabulary, record.where),
        unsure=labels(line.unsure, vocabulary, record.where),
        captions=tuple(line.captions or ()),
        where=record.where,
    )


def _read_truth(path: Path, wanted: Collection[str], vocabulary: Vocabulary) -> tuple[list[Sample], bool]:
    """The labels, and whether they are a dataset's. COCO's files, and a table from id to objects, are look-ups."""
    records = read_records(path)
    if is_coco(records):
        return [replace(s, where=str(path)) for s in parse_samples(path, records, vocabulary)], False
    if len(records) > 1 or "objects" in records[0].value:
        return [_sample(record, vocabulary) for record in records], True
    lines = [
        Record(f"{path}, image {key}", {"image_id": key, "objects": objects})
        for key, objects in records[0].value.items()
        if key.strip() and _number(key) in wanted
    ]
    return [_sample(line, vocabulary) for line in lines], False

"""Datasets: our JSON Lines, LURE's pair files, COCO's annotation files, or a folder of photos."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, Field, model_validator

from hime_core.common.errors import HimeError
from hime_core.common.files import PathLike
from hime_core.common.records import FileName, Id, Prose, Record, canonical_id, entries, read_records, refuse_duplicates
from hime_core.common.text import encodable
from hime_core.data.images import list_images
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary


@dataclass(frozen=True)
class Sample:
    """One photo and what is known about it. `objects` is None without labels, and empty if nothing is there."""

    image: Path
    image_id: str
    objects: frozenset[str] | None = None
    unsure: frozenset[str] = frozenset()
    captions: tuple[str, ...] = ()
    truthful: str | None = None
    hallucinated: str | None = None
    private: bool = False  # nothing derived from the photo may be cached on disk
    where: str = field(default="", compare=False)
    labelled_by: str | None = field(default=None, compare=False)  # the detector, if the labels are not people's


class _Line(BaseModel):
    image: FileName
    image_id: Id | None = None
    objects: list[Prose] | None = None
    unsure: list[str] = []
    labelled_by: str | None = None
    captions: list[Prose] | None = None
    truthful: Prose | None = Field(None, validation_alias=AliasChoices("truthful", "value"))
    hallucinated: Prose | None = Field(None, validation_alias=AliasChoices("hallucinated", "h_value", "h_caption"))

    @model_validator(mode="before")
    @classmethod
    def _lure_captions(cls, line: dict[str, Any]) -> dict[str, Any]:
        """In one of LURE's files the truthful side is `caption`, and the photo has only its id."""
        return {"truthful": line.get("caption"), "image": line.get("image_id"), **line} if "h_caption" in line else line

    @model_validator(mode="after")
    def _whole_pair(self) -> Self:
        if (self.truthful is None) != (self.hallucinated is None):
            raise ValueError("a pair needs both a truthful and a hallucinated caption")
        return self


class _CocoImage(BaseModel):
    id: Id
    file_name: FileName


class _CocoAnnotation(BaseModel):
    image_id: Id
    category_id: int | None = None
    caption: Prose | None = None


class _CocoCategory(BaseModel):
    id: int
    name: str


class _CocoFile(BaseModel):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]
    categories: list[_CocoCategory] = []


def read_dataset(
    path: PathLike,
    images: PathLike | None = None,
    *,
    vocabulary: Vocabulary | None = None,
    limit: int | None = None,
    by_name: bool = False,
) -> list[Sample]:
    """Read a dataset, and check that its photos exist. Raises HimeError, naming the line, for a bad one.

    Args:
        path: Our JSON Lines, one of COCO's or LURE's files, or a folder of photos.
        images: The photos' folder, if the file's paths do not lead there.
        vocabulary: What its labels, and the objects in COCO's captions, are read by. By default ours.
        limit: Take only the first so many photos.
        by_name: Ignore the folders in the file's paths.
    """
    samples = locate_samples(Path(path), images, vocabulary, by_name)[:limit]
    for sample in samples:
        require_photo(sample.image, sample.where)
    return samples


def locate_samples(
    path: Path, images: PathLike | None, vocabulary: Vocabulary | None = None, by_name: bool = False
) -> list[Sample]:
    """A dataset whose photos need not all exist."""
    if path.is_dir():
        photos = list_images(path)
        if not photos:
            raise HimeError(f"{path} holds no photos.")
        return [Sample(photo, encodable(photo.relative_to(path).as_posix()), where=str(photo)) for photo in photos]
    folders = photo_folders(path, images)
    return [
        replace(sample, image=locate_photo(Path(sample.image.name) if by_name else sample.image, folders))
        for sample in parse_samples(path, read_records(path), vocabulary or coco_vocabulary())
    ]


def is_coco(records: list[Record]) -> bool:
    return len(records) == 1 and "annotations" in records[0].value


def parse_samples(path: Path, records: list[Record], vocabulary: Vocabulary) -> list[Sample]:
    """The samples of a file, with their photos' paths as written."""
    notes = records[0].value["annotations"] if is_coco(records) else None
    if notes and "images" not in records[0].value:  # LURE's pairs
        samples = [_line_sample(entry, vocabulary) for entry in entries(Record(records[0].where, notes), path)]
    elif is_coco(records):
        samples = _coco_samples(path, records[0].parse(_CocoFile), vocabulary)
    else:
        samples = [_line_sample(record, vocabulary) for record in records]
    # A pair file may hold several pairs for one photo; nothing else may name a photo twice.
    refuse_duplicates(((s.image_id, s.where) for s in samples if s.truthful is None), "image id")
    return samples


def photo_folders(path: Path, images: PathLike | None) -> list[Path]:
    """Where to look for photos: beside the file, then where COCO's own layout keeps them."""
    if images is not None:
        return [Path(images)]
    home, split = path.absolute().parent, path.stem.rpartition("_")[2]
    return [home, home / "images", home / split, home.parent / split, home.parent / "images"]


def locate_photo(name: Path, folders: list[Path]) -> Path:
    """Where a photo is, or else the first place that was tried. A name without an ending is one of COCO's."""
    names = [name] if name.suffix else [name, Path(f"{name}.jpg")]
    if len(names) > 1 and name.name.isdigit():
        names += [Path(f"{prefix}{name.name:0>12}.jpg") for prefix in ("", "COCO_train2014_", "COCO_val2014_")]
    places = [folder / spelling for spelling in names for folder in folders]
    return next(filter(os.path.isfile, places), places[0])


def require_photo(photo: Path, where: str) -> None:
    if not os.path.isfile(photo):  # noqa: PTH113 (a name that is too long is simply no file)
        raise HimeError(f"{where}: the photo {photo.name} is not in {photo.parent}; name its folder with --images.")


def labels(names: Iterable[str], vocabulary: Vocabulary, where: str) -> frozenset[str]:
    """The categories that labels stand for, in any case or as a synonym."""
    categories = set()
    for name in names:
        if (category := vocabulary.category(name)) is None:
            raise HimeError(f"{where}: the label {name!r} is none of the vocabulary's categories or their synonyms.")
        categories.add(category)
    return frozenset(categories)


def require_labels(samples: Iterable[Sample], purpose: str) -> None:
    for sample in samples:
        if sample.objects is None:
            raise HimeError(f"{sample.where}: {purpose} needs each photo's `objects`; `hime label` can add them.")


def _line_sample(record: Record, vocabulary: Vocabulary) -> Sample:
    line = record.parse(_Line)
    image = Path(line.image.replace("\\", "/"))
    name = canonical_id(image.name)
    return Sample(
        image=image,
        image_id=line.image_id or (name if name.isdigit() and len(image.stem) >= 12 else encodable(image.as_posix())),
        objects=None if line.objects is None else labels(line.objects, vocabulary, record.where),
        unsure=labels(line.unsure, vocabulary, record.where),
        captions=tuple(line.captions or ()),
        truthful=line.truthful,
        hallucinated=line.hallucinated,
        where=record.where,
        labelled_by=line.labelled_by,
    )


def _coco_samples(path: Path, coco: _CocoFile, vocabulary: Vocabulary) -> list[Sample]:
    """CHAIR's ground truth joins the instances and the captions file, so either one brings in the other."""
    files = [coco]
    for this, other in (("instances", "captions"), ("captions", "instances")):
        if this in path.name and (sibling := path.with_name(path.name.replace(this, other))).is_file():
            files.append(read_records(sibling)[0].parse(_CocoFile))
    names = {category.id: category.name for file in files for category in file.categories}
    objects: dict[str, set[str]] = {image.id: set() for image in coco.images}
    captions: dict[str, list[str]] = {image.id: [] for image in coco.images}
    for file in files:
        for note in file.annotations:
            if note.image_id not in objects:
                if file is coco:
                    raise HimeError(f"{path}: an annotation names image {note.image_id}, which the file does not list.")
            elif note.caption is not None:
                captions[note.image_id].append(note.caption)
                objects[note.image_id].update(mention.object for mention in vocabulary.find(note.caption))
            elif note.category_id in names:
                objects[note.image_id] |= labels([names[note.category_id]], vocabulary, str(path))
            else:
                raise HimeError(f"{path}: image {note.image_id} has the unlisted category {note.category_id}.")
    labelled = any(note.caption is None for file in files for note in file.annotations)
    return [
        Sample(
            image=Path(image.file_name),
            image_id=image.id,
            objects=frozenset(objects[image.id]) if labelled else None,
            captions=tuple(captions[image.id]),
            where=f"{path}, image {image.id}",
        )
        for image in coco.images
    ]

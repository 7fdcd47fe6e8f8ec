"""Scoring answers that were made elsewhere. Later files are compared with the first."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import AliasChoices, BaseModel, Field

from hime_core.data.datasets import Sample, is_coco, labels, parse_samples
from hime_core.data.records import Id, Prose, Record, canonical_id, read_records, refuse_duplicates
from hime_core.errors import HimeError
from hime_core.evaluation.benchmark import Answers, Question
from hime_core.evaluation.chair import Chair
from hime_core.evaluation.mme import Mme
from hime_core.evaluation.pope import Pope, YesNo
from hime_core.evaluation.results import Results
from hime_core.objects.vocabulary import Vocabulary


class _CaptionLine(BaseModel):
    image_id: Id | None = Field(None, validation_alias=AliasChoices("image_id", "image", "question_id", "id"))
    caption: Prose = Field(validation_alias=AliasChoices("caption", "answer", "text"))
    objects: list[str] | None = None
    captions: list[Prose] | None = None


class _TruthLine(BaseModel):
    image_id: Id = Field(validation_alias=AliasChoices("image_id", "image"))
    objects: list[str]
    unsure: list[str] = []
    captions: list[Prose] | None = None


class _PopeLine(BaseModel):
    question_id: Id | None = None
    answer: Prose = Field(validation_alias=AliasChoices("answer", "text"))
    image: Id | None = None
    label: YesNo | None = None


def score_chair(files: Sequence[Path], truth: Path | None, vocabulary: Vocabulary) -> Results:
    """Captions by `image_id`. Their truth is in `truth`, or else in the first file's `objects`."""
    read = [[(record.parse(_CaptionLine), record.where) for record in read_records(file)] for file in files]
    keyed = [_keyed([(line.image_id, line.caption, where) for line, where in lines], "image id") for lines in read]
    known = _read_truth(truth, keyed[0], vocabulary) if truth else {}
    samples = []
    for image_id, (line, where) in zip(keyed[0], read[0], strict=True):
        if truth and line.image_id in known:
            samples.append(replace(known[image_id], where=where))
        elif truth:
            raise HimeError(
                f"{where}: {truth} has no image {line.image_id}." if line.image_id else f"{where}: no image_id."
            )
        elif line.objects is None:
            raise HimeError(f"{where}: the line has no `objects`; name the ground truth with --truth.")
        else:
            objects = labels(line.objects, vocabulary, where)
            samples.append(Sample(Path(), image_id, objects, captions=tuple(line.captions or ()), where=where))
    return Chair(samples, (truth or files[0]).name, vocabulary=vocabulary).score(_arms(files, keyed, keyed[0]))


def score_pope(files: Sequence[Path], truth: Path | None) -> Results:
    """Answers by `question_id`. Their labels are in the question file `truth`, or else in the first file."""
    read = [[(record.parse(_PopeLine), record.where) for record in read_records(file)] for file in files]
    keyed = [_keyed([(line.question_id, line.answer, where) for line, where in lines], "question id") for lines in read]
    if truth:
        pope = Pope.from_questions(truth)
        # A file without ids answers the questions in their order.
        keyed = [
            dict(zip((question.id for question in pope.questions), answers.values(), strict=True))
            if all(line.question_id is None for line, _ in lines) and len(lines) == len(pope.questions)
            else answers
            for lines, answers in zip(read, keyed, strict=True)
        ]
    else:
        if unlabelled := next((where for line, where in read[0] if line.label is None), None):
            raise HimeError(f"{unlabelled}: the line has no `label`; name the question file with --truth.")
        lines = zip(keyed[0], read[0], strict=True)
        pope = Pope(
            [Question(key, Path(), line.image or key, "", line.label == "yes") for key, (line, _) in lines],
            files[0].name,
        )
    return pope.score(_arms(files, keyed, [question.id for question in pope.questions]))


def score_mme(folders: Sequence[Path]) -> Results:
    read = [Mme.read_answers(folder) for folder in folders]
    mme, first = read[0]
    # Files may list a photo's two questions in either order.
    ids = {(question.image_id, question.prompt, question.label): question.id for question in mme.questions}
    keyed = [first] + [
        {ids.get((q.image_id, q.prompt, q.label), f"{q.image_id} {q.prompt!r}"): given[q.id] for q in other.questions}
        for other, given in read[1:]
    ]
    return mme.score(_arms(folders, keyed, first))


def _keyed(lines: list[tuple[str | None, str, str]], noun: str) -> Answers:
    """Lines of (id, text, where) by id; one without an id goes by its position."""
    keys = [key or f"#{number}" for number, (key, _, _) in enumerate(lines, start=1)]
    refuse_duplicates(((key, where) for key, (_, _, where) in zip(keys, lines, strict=True)), noun)
    return {key: text for key, (_, text, _) in zip(keys, lines, strict=True)}


def _arms(files: Sequence[Path], keyed: Sequence[Answers], expected: Collection[str]) -> dict[str, Answers]:
    for file, answers in zip(files, keyed, strict=True):
        if lacking := [key for key in expected if key not in answers]:
            raise HimeError(
                f"{file} lacks {len(lacking)} of the {len(expected)} answers, such as the one for {lacking[0]}."
            )
        if extra := sorted(answers.keys() - set(expected)):
            raise HimeError(
                f"{file} has {len(extra)} answers with nothing to compare to, such as the one for {extra[0]}."
            )
    distinct = len({file.name for file in files}) == len(files)
    return {file.name if distinct else str(file): answers for file, answers in zip(files, keyed, strict=True)}


def _read_truth(path: Path, wanted: Collection[str], vocabulary: Vocabulary) -> dict[str, Sample]:
    """From a dataset, a COCO annotation file, or one JSON object from image id to objects."""
    records = read_records(path)
    if is_coco(records):
        return {sample.image_id: sample for sample in parse_samples(path, records, vocabulary)}
    table = records[0].value
    if len(records) == 1 and isinstance(table, dict) and "objects" not in table:
        records = [
            Record(f"{path}, image {key}", {"image_id": key, "objects": objects})
            for key, objects in table.items()
            if key.strip() and canonical_id(key) in wanted
        ]
    lines = [(record.parse(_TruthLine), record.where) for record in records]
    refuse_duplicates(((line.image_id, where) for line, where in lines), "image id")
    return {
        line.image_id: Sample(
            image=Path(),
            image_id=line.image_id,
            objects=labels(line.objects, vocabulary, where),
            unsure=labels(line.unsure, vocabulary, where),
            captions=tuple(line.captions or ()),
        )
        for line, where in lines
    }

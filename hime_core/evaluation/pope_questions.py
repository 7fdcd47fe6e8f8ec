"""POPE's question files, with their splits, and finding the question that an answer belongs to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Literal, get_args

from hime_core.common.errors import HimeError
from hime_core.common.records import canonical_id, refuse_duplicates
from hime_core.common.tables import read_rows
from hime_core.evaluation.benchmark import Question
from hime_core.evaluation.layouts import ROLES, Row, read_layout
from hime_core.objects import english

Sampling = Literal["random", "popular", "adversarial"]

_OFFSET = 10**7  # LLaVA joins the splits into one file by adding a multiple of this to each one's ids
_OBJECT = re.compile(r"is there (?:an?|any) (.+?) in (?:the|this) ")


def is_question_file(path: Path) -> bool:
    """As against a dataset of photos."""
    fields = read_rows(path, [*ROLES["question"], *ROLES["id"], *ROLES["label"]])[0].value
    return "objects" not in fields and not fields.keys().isdisjoint(["question_id", "question", "label"])


def read_questions(paths: Sequence[Path]) -> list[Row]:
    """Question files, or folders of them. LLaVA's has no right answers, and takes them from the official files."""
    files = [file for path in paths for file in (sorted(path.glob("*pope*.json*")) if path.is_dir() else [path])]
    if not files:
        raise HimeError(f"{paths[0]} holds no question file with pope in its name.")
    named = {file: [name for name in get_args(Sampling) if name in file.name.lower()] for file in files}
    rows: list[Row] = []
    for file, splits in named.items():
        if len(files) > 1 and (not splits or list(named.values()).count(splits) > 1):
            splits = [file.stem]
        own = with_splits(read_layout(file, "questions"))
        rows += [replace(row, categories=row.categories or tuple(splits[:1])) for row in own]
    labelled, bare = ([row for row in rows if (row.label is not None) == wanted] for wanted in (True, False))
    if not bare:
        return labelled
    official = [file for home in (".", "coco") for file in sorted((files[0].parent / home).glob("coco_pope_*.json"))]
    if not labelled and official and files[0] not in official:
        labelled = read_questions(official)
    if not labelled or any(row.where.startswith(bare[0].where.rpartition(", ")[0] + ", ") for row in labelled):
        raise HimeError(f"{bare[0].where}: the question has no `label`; also name POPE's own files with --truth.")
    return list(match(bare, keyed(labelled))[0].values())


def with_splits(rows: list[Row]) -> list[Row]:
    """Rows whose categories are their splits: those that the file names, or else those that its ids show."""
    numbers = [int(row.id) for row in rows if row.id.isdigit()]
    offset = len(numbers) == len(rows) and len({n % _OFFSET for n in numbers}) < len(set(numbers))
    repeats = offset or len(set(numbers)) < len(numbers)
    found = []
    for row in rows:
        splits = tuple(name.lower() for name in row.categories if any(s in name.lower() for s in get_args(Sampling)))
        if repeats and not splits:  # then whatever tells the rows apart is their split
            splits = row.categories
        if offset and not splits:
            splits = (f"ids from {int(row.id) // _OFFSET * _OFFSET + 1}",)
        found.append(replace(row, categories=splits))
    return found


def keyed(rows: Sequence[Row]) -> dict[str, Row]:
    """By id, with the split before it where ids repeat. A row without an id goes by its place."""
    keys = [row.id or f"#{row.number or place}" for place, row in enumerate(rows)]
    if len(set(keys)) < len(keys):
        keys = ["/".join([*row.categories, key]) for key, row in zip(keys, rows, strict=True)]
    refuse_duplicates(zip(keys, (row.where for row in rows), strict=True), "question id")
    return dict(zip(keys, rows, strict=True))


def photo_of(row: Row) -> str:
    """The photo's name, or else its id, or nothing."""
    return next((value for field, value in row.photos.items() if field != "image_id"), row.photos.get("image_id", ""))


def as_question(key: str, row: Row) -> Question:
    photo = photo_of(row)
    image_id = canonical_id(photo) if photo else key
    return Question(key, Path(photo), image_id, row.question, row.label, splits=row.categories, where=row.where)


def match(rows: list[Row], questions: Mapping[str, Row]) -> tuple[dict[str, Row], list[str]]:
    """Each answer under its question's key, with that question's label, photo and splits; and what to warn of."""
    keyed(rows)
    remarks: list[str] = []
    try:
        found, expected = _paired(rows, questions), len(questions)
    except HimeError:
        found, expected, remarks = _paired_by_split(rows, questions)
        if not found:
            raise
    if len(found) < expected:
        remarks.append(f"Only {len(found)} of {expected} questions are answered, and scored.")
    return found, remarks


def _paired_by_split(rows: list[Row], questions: Mapping[str, Row]) -> tuple[dict[str, Row], int, list[str]]:
    """Each split of the answers, with the split of the questions that has its name or asks what it answers."""
    groups, splits = _by_split(rows), _by_split(list(questions.values()))
    found: dict[str, Row] = {}
    remarks: list[str] = []
    expected = 0
    for name, group in groups.items() if len(groups) > 1 or len(splits) > 1 else ():
        fitting = {}
        for title, split in splits.items():
            if title == name or (not {title, name} <= set(get_args(Sampling)) and _comparable(group, split)):
                try:
                    fitting[title] = _paired(_without_offset(group), keyed(_without_offset(split)))
                except HimeError:
                    continue
        whole = {title: pairs for title, pairs in fitting.items() if len(pairs) == len(splits[title])}
        fitting = fitting if name in fitting else whole or fitting
        if name not in fitting and len(fitting) != 1:
            remarks.append(f"{len(group)} answers ({name}) are left out: they fit no one split of the questions.")
            continue
        title = name if name in fitting else next(iter(fitting))
        expected += len(splits[title])
        label = title if title and not any(title in row.categories for row in found.values()) else name
        for (key, row), given in zip(fitting[title].items(), group, strict=True):
            found[f"{label}/{key}"] = replace(row, id=given.id, categories=(label,))
    return found, expected, remarks


def _by_split(rows: list[Row]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(",".join(row.categories), []).append(row)
    return groups


def _without_offset(rows: list[Row]) -> list[Row]:
    return [replace(row, id=str(int(row.id) % _OFFSET) if row.id.isdigit() else row.id) for row in rows]


def _comparable(rows: Sequence[Row], questions: Sequence[Row]) -> bool:
    return all(row.question for row in (*rows, *questions))


def _paired(rows: list[Row], questions: Mapping[str, Row]) -> dict[str, Row]:
    """By the first way of lining them up under which every answer agrees with its question."""
    problems = []
    for keys in _alignments(rows, questions):
        pairs = list(zip(keys, rows, strict=True))
        problem = next(filter(None, (_disagreement(row, questions.get(key)) for key, row in pairs)), None)
        if problem is None and len(set(keys)) == len(keys):
            return {key: _answering(row, questions[key]) for key, row in pairs}
        problems.append(problem or f"{rows[0].where}: several answers are to the same question.")
    lacking = (
        f"{rows[0].where}: without a `question_id`, there must be one answer to each of {len(questions)} questions."
    )
    raise HimeError([*problems, lacking][0])


def _alignments(rows: list[Row], questions: Mapping[str, Row]) -> Iterator[list[str]]:
    keys, checkable = list(questions), _comparable(rows, list(questions.values()))
    if has_ids := all(row.id for row in rows):
        yield [row.id if row.id in questions else "/".join([*row.categories, row.id]) for row in rows]
    if numbered := all(row.number.isdigit() for row in rows):
        if all(f"#{row.number}" in questions for row in rows):
            yield [f"#{row.number}" for row in rows]
        # A table's numbers start at 0 or at 1, or are the ids. Only the questions' texts or their count can tell.
        for start in (0, 1) if checkable or (not has_ids and len(rows) == len(keys)) else ():
            yield [keys[place] if 0 <= (place := int(row.number) - start) < len(keys) else "" for row in rows]
        if checkable:
            yield [row.number for row in rows]
    if len(rows) <= len(keys) and (checkable or (not has_ids and not numbered and len(rows) == len(keys))):
        yield keys[: len(rows)]


def _disagreement(row: Row, question: Row | None) -> str | None:
    if question is None:
        return f"{row.where}: there is no question {row.id or row.number}, or there are several."
    other = f"but the question ({question.where})"
    if row.question and question.question and not same_question(row.question, question.question):
        return f"{row.where}: this answers {row.question!r}, {other} is {question.question!r}."
    ours, theirs = ({_photo_key(name) for name in side.photos.values()} for side in (row, question))
    if ours and theirs and ours.isdisjoint(theirs):
        return f"{row.where}: this is about the photo {photo_of(row)}, {other} is about {photo_of(question)}."
    if row.label not in (None, question.label) and not row.label_is_assumed:
        return f"{row.where}: this has one right answer, {other} has the other."
    splits = [set(side.categories) & set(get_args(Sampling)) for side in (row, question)]
    if all(splits) and splits[0].isdisjoint(splits[1]):
        return f"{row.where}: this is of the split {row.categories[0]}, {other} is of {question.categories[0]}."
    return None


def same_question(one: str, other: str) -> bool:
    """Whatever instructions or chat template stand around either."""
    texts = [" ".join(english.words(text)) + " " for text in (one, other)]
    if all(objects := [_OBJECT.findall(text) for text in texts]):
        return objects[0][-1] == objects[1][-1]
    return texts[0] in texts[1] or texts[1] in texts[0]


def _photo_key(name: str) -> str:
    return canonical_id(PurePosixPath(name).stem or ".")


def _answering(row: Row, question: Row) -> Row:
    return replace(
        row,
        question=row.question or question.question,
        label=question.label,
        photos=question.photos or row.photos,
        categories=question.categories if len(question.categories) >= len(row.categories) else row.categories,
    )

"""Answers to POPE from elsewhere, each checked against its question."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hime_core.common.errors import HimeError
from hime_core.common.files import same_file
from hime_core.data.datasets import locate_samples
from hime_core.evaluation.answers.arms import answered_by_all, read_arms, scored
from hime_core.evaluation.layouts import Choices, Row, read_layout
from hime_core.evaluation.pope import Pope
from hime_core.evaluation.pope_questions import as_question, is_question_file, keyed, match, read_questions, with_splits
from hime_core.evaluation.results import Results


def score_pope(files: Sequence[Path], truth: Sequence[Path], choices: Choices) -> Results:
    """The right answers are in the question files `truth`, or else in the first file."""
    arms = read_arms(files, lambda path: read_layout(path, "yes-no answers", choices), choices)
    arms = {name: with_splits(rows) for name, rows in arms.items()}
    first, warnings = next(iter(arms.values())), []
    if not truth:
        if unlabelled := next((row for row in first if row.label is None), None):
            raise HimeError(f"{unlabelled.where}: the line has no `label`; name the question file with --truth.")
        if first[0].label_is_assumed:
            warnings.append("`answer` was taken for the right answer, since the file has no `label`.")
        questions = first
    elif len(truth) == 1 and truth[0].is_file() and not is_question_file(truth[0]):
        questions = _built_questions(first, truth[0])
    else:
        questions = read_questions(truth)
        if any(same_file(file, path) for file in files for path in truth) and "label" not in questions[0].fields:
            raise HimeError(f"{truth[0]} is given both as the answers and as their truth.")
    matched, by_key = {}, keyed(questions)
    for name, rows in arms.items():
        matched[name], remarks = match(rows, by_key)
        warnings += [f"{name}: {remark}" if len(arms) > 1 else remark for remark in remarks]
    shared, partial = answered_by_all(matched, "question")
    asked = next(iter(matched.values()))
    pope = Pope([as_question(key, asked[key]) for key in shared], (truth or files)[0].name)
    return scored(pope, matched, warnings + partial, files)


def _built_questions(rows: list[Row], dataset: Path) -> list[Row]:
    """The questions that `hime evaluate` built from a labelled dataset, whose ids are PHOTO/OBJECT."""
    samples = {sample.image_id: sample for sample in locate_samples(dataset, None)}
    questions = []
    for row in rows:
        image_id, _, name = row.id.rpartition("/")
        if (sample := samples.get(image_id)) is None or sample.objects is None:
            raise HimeError(f"{row.where}: {dataset} is no question file, and has no labels for the id {row.id!r}.")
        questions.append(replace(row, photos={"image_id": image_id}, label=name in sample.objects))
    return questions

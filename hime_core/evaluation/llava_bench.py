"""LLaVA-Bench as the paper runs it: a vision judge grades the original's and an edit's answers side by side."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from hime_core.common.files import PathLike
from hime_core.common.progress import Bar
from hime_core.common.records import Id, Text, read_records, refuse_duplicates
from hime_core.data.datasets import locate_photo, photo_folders
from hime_core.evaluation.benchmark import Answers, Benchmark, Question
from hime_core.evaluation.intervals import Array, Counts, Metric, ratio, tabulate
from hime_core.evaluation.judge import Grade, Judge
from hime_core.evaluation.results import ArmScores


class _Line(BaseModel):
    question_id: Id
    image: Text
    text: Text


class LlavaBench(Benchmark):
    name = "llava-bench"
    metrics = {"accuracy": Metric("Accuracy", 1), "detailedness": Metric("Detailedness", 1)}  # noqa: RUF012
    headline = ("accuracy", "detailedness")
    max_new_tokens = 1024

    def __init__(self, path: PathLike, judge: Judge, images: PathLike | None = None) -> None:
        path = Path(path) / "questions.jsonl" if Path(path).is_dir() else Path(path)
        lines = [(record.parse(_Line), record.where) for record in read_records(path)]
        refuse_duplicates(((line.question_id, where) for line, where in lines), "question id")
        folders = photo_folders(path, images)
        questions = [
            Question(line.question_id, locate_photo(Path(line.image), folders), line.image, line.text, where=where)
            for line, where in lines
        ]
        super().__init__(questions, path.name)
        self._judge = judge

    def count(self, arms: Mapping[str, Answers]) -> dict[str, tuple[Counts, Counts]]:
        """Each edit is judged beside the original, whose own score is its mean over those comparisons."""
        self.details["judge"] = self._judge.model
        (first, original), *edits = arms.items()
        counts = {name: self._compare(answers, original) for name, answers in edits}
        pooled = {key: np.sum([base[key] for _, base in counts.values()], axis=0) for key in ("graded", *self.metrics)}
        return {first: (pooled, pooled), **counts}

    def formula(self, sums: Counts) -> dict[str, Array]:
        return {name: ratio(sums[name], sums["graded"], 1) for name in self.metrics}

    def annotate(self, arm: ArmScores, answers: Answers, original: Answers) -> None:
        if answers is original:
            return
        failures = sum(not self._grades(question, answers, original) for question in self.questions)
        arm.scores["judge_failures"] = failures
        if failures:
            arm.warnings.append(
                f"{failures} of {len(self.questions)} questions got no well-formed verdict and are left out."
            )
        if failures == len(self.questions):
            arm.verdict = None

    def _compare(self, edited: Answers, original: Answers) -> tuple[Counts, Counts]:
        photos = [
            [pair for question in questions for pair in self._grades(question, edited, original)]
            for questions in Bar(self.by_photo(), desc="Judging")
        ]
        edit, baseline = (tabulate([self._row([pair[side] for pair in pairs]) for pairs in photos]) for side in (0, 1))
        return edit, baseline

    def _row(self, grades: list[Grade]) -> dict[str, float]:
        return {"graded": len(grades), **{name: sum(getattr(grade, name) for grade in grades) for name in self.metrics}}

    def _grades(self, question: Question, edited: Answers, original: Answers) -> list[tuple[Grade, Grade]]:
        """(edited, original) grades in both orders, which cancels the judge's liking for a position; or none."""
        ours, theirs = edited[question.id], original[question.id]
        forward = self._judge.grade(question.image, question.prompt, ours, theirs)
        backward = self._judge.grade(question.image, question.prompt, theirs, ours)
        if forward is None or backward is None:
            return []
        return [(forward.first, forward.second), (backward.second, backward.first)]

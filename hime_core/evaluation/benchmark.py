"""What every benchmark provides, and the scoring that they share."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from hime_core import defaults
from hime_core.evaluation import intervals
from hime_core.evaluation.intervals import Array, Counts, Metric
from hime_core.evaluation.results import Arm, Results

Answers = Mapping[str, str]  # by question id


@dataclass(frozen=True)
class Question:
    id: str
    image: Path
    image_id: str
    prompt: str
    label: bool | None = None  # the right answer, where it is yes or no
    private: bool = False


class Benchmark(ABC):
    name: ClassVar[str]
    metrics: Mapping[str, Metric]
    headline: ClassVar[tuple[str, ...]]  # the metrics that decide an arm's verdict
    max_new_tokens: ClassVar[int] = defaults.NEW_TOKENS

    def __init__(self, questions: Sequence[Question], data: str) -> None:
        self.questions, self.data = questions, data
        self.details: dict[str, str | int] = {}

    @abstractmethod
    def count(self, arms: Mapping[str, Answers]) -> dict[str, tuple[Counts, Counts]]:
        """Each arm's counts and the first arm's to compare them with: a row a photo, which the bootstrap resamples."""

    @abstractmethod
    def formula(self, sums: Counts) -> dict[str, Array]:
        """Every metric, from the sums of the counts."""

    def annotate(self, arm: Arm, answers: Answers, original: Answers) -> None:  # noqa: B027 (optional)
        """Add what is particular to this benchmark to a scored arm."""

    def score(self, arms: Mapping[str, Answers]) -> Results:
        """Score each arm, and compare the later ones with the first."""
        original = next(iter(arms.values()))
        scored: list[Arm] = []
        counts = self.count(arms)
        for name, answers in arms.items():
            own, baseline = counts[name]
            arm = Arm(name=name, scores=intervals.totals(own, self.formula))
            if scored:
                arm.differences = intervals.differences(baseline, own, self.formula, self.metrics)
                arm.verdict = intervals.overall([d.verdict for m, d in arm.differences.items() if m in self.headline])
            self.annotate(arm, answers, original)
            scored.append(arm)
        return Results(
            benchmark=self.name,
            data=self.data,
            photos=len({question.image_id for question in self.questions}),
            details=dict(self.details),
            metrics=dict(self.metrics),
            arms=scored,
        )

    def first(self, photos: int | None) -> "Benchmark":
        """This benchmark, cut to the questions about its first so many photos."""
        return self.only({questions[0].image for questions in self.by_photo()[:photos]})

    def only(self, photos: Container[Path]) -> "Benchmark":
        cut = copy.copy(self)
        cut.questions = [question for question in self.questions if question.image in photos]
        return cut

    def by_photo(self) -> list[list[Question]]:
        groups: dict[str, list[Question]] = {}
        for question in self.questions:
            groups.setdefault(question.image_id, []).append(question)
        return list(groups.values())


class KeyedBenchmark(Benchmark):
    """One with known right answers, so that each arm is counted by itself."""

    @abstractmethod
    def count_one(self, answers: Answers) -> Counts: ...

    def count(self, arms: Mapping[str, Answers]) -> dict[str, tuple[Counts, Counts]]:
        counts = {name: self.count_one(answers) for name, answers in arms.items()}
        return {name: (own, next(iter(counts.values()))) for name, own in counts.items()}

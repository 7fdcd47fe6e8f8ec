"""What every benchmark provides, and the scoring that they share."""

import copy
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Self

from hime_core.common import defaults
from hime_core.data.datasets import require_photo
from hime_core.engine.values import PhotoPrompt
from hime_core.evaluation import intervals
from hime_core.evaluation.intervals import Array, Counts, Metric
from hime_core.evaluation.results import ArmScores, Results
from hime_core.judging.checker import Checker

Answers = Mapping[str, str]  # by question id


@dataclass(frozen=True)
class Question:
    id: str
    image: Path
    image_id: str
    prompt: str
    label: bool | None = None  # the right answer, where it is yes or no
    private: bool = False
    splits: tuple[str, ...] = ()  # such as POPE's "popular", where a file has several
    where: str = field(default="", compare=False)

    @property
    def photo_prompt(self) -> PhotoPrompt:
        return PhotoPrompt(self.image, self.prompt, not self.private)


def is_thinking(answer: str) -> bool:
    return answer.lstrip().lower().startswith("<think") or "</think>" in answer


class Benchmark(ABC):
    name: ClassVar[str]
    metrics: Mapping[str, Metric]
    headline: tuple[str, ...]  # the metrics that decide an arm's verdict
    blank_counts_as: ClassVar[str] = "saying nothing"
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

    def verified(self, arms: Mapping[str, Answers], checker: Checker, folder: Path) -> "Benchmark":
        """This benchmark, with whatever it needs a verifier to say of the answers. That is kept in `folder`."""
        return self

    def annotate(self, arm: ArmScores, answers: Answers, original: Answers) -> None:  # noqa: B027 (optional)
        """Add what is particular to this benchmark to a scored arm."""

    def score(self, arms: Mapping[str, Answers]) -> Results:
        """Score each arm, and compare the later ones with the first."""
        original = next(iter(arms.values()))
        scored: list[ArmScores] = []
        counts, photos = self.count(arms), len(self.by_photo())
        for name, answers in arms.items():
            own, baseline = counts[name]
            arm = ArmScores(name=name, scores=intervals.totals(own, self.formula))
            if scored:
                arm.differences = intervals.differences(baseline, own, self.formula, self.metrics)
                arm.verdict = intervals.overall([d.verdict for m, d in arm.differences.items() if m in self.headline])
            self._warn_of_answers(arm, answers, original if scored else None)
            self.annotate(arm, answers, original)
            if scored and photos < intervals.MIN_PHOTOS:
                arm.verdict = None
                for difference in arm.differences.values():
                    difference.verdict = intervals.TOO_FEW
                arm.warnings.append(f"A verdict needs at least {intervals.MIN_PHOTOS} photos, and this has {photos}.")
            scored.append(arm)
        return Results(
            benchmark=self.name,
            data=self.data,
            photos=photos,
            details=dict(self.details),
            metrics=dict(self.metrics),
            arms=scored,
        )

    def score_against(self, arms: Mapping[str, Answers], baseline: Callable[[str], str]) -> Results:
        """As `score`, but each arm is compared with the one that `baseline` names for it."""
        groups: dict[str, dict[str, Answers]] = {}  # by the arm that they are compared with, which comes first
        for name, answers in arms.items():
            groups.setdefault(first := baseline(name), {first: arms[first]})[name] = answers
        results, *others = map(self.score, groups.values())
        for own in others:
            results.arms += [arm.model_copy(update={"baseline": own.arms[0].name}) for arm in own.arms[1:]]
        results.arms.sort(key=lambda arm: list(arms).index(arm.name))
        return results

    @property
    def asks_for_text(self) -> bool:
        """As against yes or no."""
        return all(question.label is None for question in self.questions)

    def given(self, answers: Answers) -> list[str]:
        return [answers[question.id] for question in self.questions]

    def warn(self, arm: ArmScores, answers: Sequence[str], finding: str) -> None:
        """Say how many of the arm's answers these are, if there are any, and show one."""
        if answers:
            example = f", such as {textwrap.shorten(answers[0], 50, placeholder='...')!r}" if answers[0].strip() else ""
            arm.warnings.append(f"{len(answers)} of {len(self.questions)} answers {finding}{example}.")

    def _warn_of_answers(self, arm: ArmScores, answers: Answers, original: Answers | None) -> None:
        given = self.given(answers)
        self.warn(arm, [text for text in given if not text.strip()], f"are blank, and count as {self.blank_counts_as}")
        self.warn(
            arm, list(filter(is_thinking, given)), "open with the model's reasoning, which is scored as its reply"
        )
        if original is not None and given == self.given(original):
            arm.warnings.append(f"All {len(given)} answers are the same as the baseline's.")

    def first(self, photos: int | None) -> "Benchmark":
        """This benchmark, cut to the questions about its first so many photos."""
        return self.only({questions[0].image for questions in self.by_photo()[:photos]})

    def with_photos(self) -> Self:
        """This benchmark, once it is known that its photos exist."""
        for question in self.questions:
            require_photo(question.image, question.where)
        return self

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

"""Counting the nouns of a run's captions that a verifier denies and confirms, where no labels could."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from hime_core.common import distributed
from hime_core.common.progress import batches
from hime_core.evaluation.benchmark import Answers, Question
from hime_core.evaluation.intervals import Array, Counts, Metric, ratio, tabulate
from hime_core.judging.checker import Checker
from hime_core.judging.memory import SavedFindings
from hime_core.judging.verdicts import Caption, deciding_claims, mark
from hime_core.objects.vocabulary import coco_vocabulary

# Each counts distinct objects in 100 captions.
ALL_NOUNS = {"denied": Metric("Nouns denied", -1), "confirmed": Metric("Nouns confirmed", 1)}
OTHER_NOUNS = {
    "other_denied": Metric("Nouns outside the 80 denied", -1),
    "other_confirmed": Metric("Nouns outside the 80 confirmed", 1),
}
JUDGED_BY = "nouns, counted in 100 captions, are judged by"  # among a run's details
_PHOTOS_A_SAVE = 8


class VerifiedNouns:
    """Checks every arm's captions when it is made, keeping the findings in the run's `folder`.

    With `labelled`, COCO's categories are left to the labels.
    """

    def __init__(
        self, checker: Checker, questions: Sequence[Question], arms: Mapping[str, Answers], folder: Path, labelled: bool
    ) -> None:
        self.metrics = OTHER_NOUNS if labelled else ALL_NOUNS | OTHER_NOUNS
        self._questions, self._original = questions, next(iter(arms.values()))
        saved, left_out = SavedFindings(checker, folder), set(coco_vocabulary().categories if labelled else ())
        for batch in batches(questions, _PHOTOS_A_SAVE * distributed.world_size(), "Checking nouns"):
            claims = [[c for arm in arms.values() for c in deciding_claims(self._pair(q, arm))] for q in batch]
            saved.complete(
                [(q.image, [c for c in own if c.object not in left_out]) for q, own in zip(batch, claims, strict=True)]
            )
        self._known = {question.id: saved.of(question.image) for question in questions}

    def caption(self, question: Question, answers: Answers) -> Caption:
        """An object that the original also names has the verdict that it has there."""
        return mark(question.image, self._pair(question, answers), self._known[question.id])[1]

    def count(self, answers: Answers) -> Counts:
        rows, listed = [], set(coco_vocabulary().categories)
        for question in self._questions:
            caption = self.caption(question, answers)
            named = {"denied": caption.named("hallucinated"), "confirmed": caption.named("present")}
            named |= {f"other_{name}": objects - listed for name, objects in named.items()}
            rows.append({name: float(len(named[name])) for name in self.metrics})
        return tabulate(rows)

    def formula(self, sums: Counts) -> dict[str, Array]:
        return {name: ratio(sums[name], sums["captions"]) for name in self.metrics if name in sums}

    def _pair(self, question: Question, answers: Answers) -> list[str]:
        return [self._original[question.id], answers[question.id]]

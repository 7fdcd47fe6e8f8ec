"""POPE: yes-or-no questions about whether an object is in the photo."""

import random
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from hime_core.common.errors import HimeError
from hime_core.common.files import PathLike
from hime_core.common.records import refuse_duplicates
from hime_core.data.datasets import Sample, locate_photo, locate_samples, photo_folders, require_labels
from hime_core.data.pairs import Cooccurrence
from hime_core.evaluation.benchmark import Answers, KeyedBenchmark, Question, is_thinking
from hime_core.evaluation.intervals import Array, Counts, Metric, ratio, tabulate, totals
from hime_core.evaluation.pope_questions import Sampling, as_question, is_question_file, keyed, read_questions
from hime_core.evaluation.results import ArmScores
from hime_core.objects.english import is_there
from hime_core.objects.vocabulary import coco_vocabulary

_OBJECTS_A_PHOTO = 3
_CELLS = {(True, True): "tp", (True, False): "fp", (False, False): "tn", (False, True): "fn"}  # by answer and label
_YES = re.compile(r"\byes\b", re.IGNORECASE)


def says_yes(answer: str) -> bool:
    """An answer is "no" if its first sentence has the whole word no or not."""
    return not re.search(r"\b(no|not)\b", answer.split(".")[0], re.IGNORECASE)


class Pope(KeyedBenchmark):
    name = "pope"
    metrics = {  # noqa: RUF012 (never changed)
        "accuracy": Metric("Accuracy", 1),
        "precision": Metric("Precision", 1),
        "recall": Metric("Recall", 1),
        "f1": Metric("F1", 1),
        "yes_ratio": Metric("Yes ratio", 0),
    }
    headline = ("accuracy", "f1")
    blank_counts_as = "yes"
    max_new_tokens = 16  # only the first sentence counts

    @classmethod
    def read(cls, path: PathLike, images: PathLike | None = None, sampling: Sampling = "adversarial") -> "Pope":
        """An official question file as it is, or questions built from a labelled dataset."""
        path = Path(path)
        if path.is_dir() or not is_question_file(path):
            return cls.from_samples(locate_samples(path, images), path.name, sampling)
        folders, questions = photo_folders(path, images), []
        for key, row in keyed(read_questions([path])).items():
            if not (row.photos and row.question):
                raise HimeError(f"{row.where}: a question needs its `image` and its `text`.")
            question = as_question(key, row)
            questions.append(replace(question, image=locate_photo(question.image, folders)))
        return cls(questions, path.name)

    @classmethod
    def from_samples(
        cls, samples: Sequence[Sample], data: str = "photos", sampling: Sampling = "adversarial", seed: int = 0
    ) -> "Pope":
        """Ask about up to three of each photo's objects, and as many absent ones."""
        require_labels(samples, "POPE")
        refuse_duplicates(((sample.image_id, sample.where) for sample in samples), "image id")
        cooccurrence, questions = Cooccurrence(samples, coco_vocabulary()), []
        for sample in samples:
            rng, objects = random.Random(f"{seed}/{sample.image_id}"), sorted(sample.objects or ())
            absent = cooccurrence.absent(sample)
            if sampling == "popular":
                absent = sorted(absent, key=lambda name: (-cooccurrence.frequency[name], name))
            elif sampling == "random":
                absent = rng.sample(sorted(absent), len(absent))
            for yes, no in zip(rng.sample(objects, min(_OBJECTS_A_PHOTO, len(objects))), absent, strict=False):
                for name, label in ((yes, True), (no, False)):
                    asked = Question(f"{sample.image_id}/{name}", sample.image, sample.image_id, is_there(name), label)
                    questions.append(replace(asked, private=sample.private, where=sample.where))
        if not questions:
            raise HimeError(f"No photo of {data} has an object to ask about.")
        pope = cls(questions, data)
        pope.details["sampling"] = sampling
        return pope

    @property
    def splits(self) -> list[str]:
        """Named only where there are several. Each is then scored by itself, and the whole is their mean."""
        names = list(dict.fromkeys(name for question in self.questions for name in question.splits or ["other"]))
        return names if len(names) > 1 else [""]

    def count_one(self, answers: Answers) -> Counts:
        rows, splits = [], self.splits
        for questions in self.by_photo():
            row = {f"{split}/{cell}": 0.0 for split in splits for cell in _CELLS.values()}
            for question in questions:
                for split in splits if len(splits) == 1 else question.splits or ["other"]:
                    row[f"{split}/{_CELLS[says_yes(answers[question.id]), bool(question.label)]}"] += 1
            rows.append(row)
        return tabulate(rows)

    def formula(self, sums: Counts) -> dict[str, Array]:
        by_split = [_scores(sums, split) for split in self.splits]
        return {name: np.mean([scores[name] for scores in by_split], axis=0) for name in self.metrics}

    def annotate(self, arm: ArmScores, answers: Answers, original: Answers) -> None:
        if len(self.splits) > 1:
            counts = self.count_one(answers)
            arm.splits = {split: totals(counts, partial(_scores, split=split)) for split in self.splits}
        echoes = [answers[q.id] for q in self.questions if q.prompt and q.prompt in answers[q.id]]
        self.warn(arm, echoes, "repeat their question, which is scored as part of the reply")
        given = [answer for answer in self.given(answers) if answer.strip() and not is_thinking(answer)]
        unclear = [answer for answer in given if says_yes(answer) and not _YES.search(answer.split(".")[0])]
        self.warn(arm, unclear, "have neither yes nor no in their first sentence, and count as yes")


def _scores(sums: Counts, split: str) -> dict[str, Array]:
    tp, fp, tn, fn = (sums[f"{split}/{cell}"] for cell in _CELLS.values())
    return {
        "accuracy": ratio(tp + tn, tp + fp + tn + fn),
        "precision": ratio(tp, tp + fp),
        "recall": ratio(tp, tp + fn),
        "f1": ratio(2 * tp, 2 * tp + fp + fn),
        "yes_ratio": ratio(tp + fp, tp + fp + tn + fn),
    }

"""POPE: yes-or-no questions about whether an object is in the photo."""

import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator

from hime_core.data.datasets import Sample, find_photo, photo_folders, read_dataset, require_labels
from hime_core.data.pairs import Cooccurrence
from hime_core.data.records import Id, Text, canonical_id, read_records, refuse_duplicates
from hime_core.errors import HimeError
from hime_core.evaluation.benchmark import Answers, KeyedBenchmark, Question
from hime_core.evaluation.intervals import Array, Counts, Metric, ratio, tabulate
from hime_core.files import PathLike
from hime_core.objects.english import is_there
from hime_core.objects.vocabulary import coco_vocabulary

Sampling = Literal["random", "popular", "adversarial"]
YesNo = Annotated[Literal["yes", "no"], BeforeValidator(lambda value: str(value).strip().lower())]

_OBJECTS_A_PHOTO = 3


class _Line(BaseModel):
    question_id: Id
    image: Text
    text: Text
    label: YesNo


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
    max_new_tokens = 16  # only the first sentence counts

    @classmethod
    def read(cls, path: PathLike, images: PathLike | None = None, sampling: Sampling = "adversarial") -> "Pope":
        """An official question file as it is, or questions built from a labelled dataset."""
        path = Path(path)
        first = None if path.is_dir() else read_records(path)[0].value
        if isinstance(first, dict) and "question_id" in first:
            return cls.from_questions(path, photo_folders(path, images))
        return cls.from_samples(read_dataset(path, images), path.name, sampling)

    @classmethod
    def from_questions(cls, path: PathLike, folders: list[Path] | None = None) -> "Pope":
        """Without `folders` the photos are not looked for, which is enough for scoring."""
        lines = [(record.parse(_Line), record.where) for record in read_records(path)]
        refuse_duplicates(((line.question_id, where) for line, where in lines), "question id")
        questions = [
            Question(
                id=line.question_id,
                image=find_photo(Path(line.image), folders, where) if folders else Path(line.image),
                image_id=canonical_id(line.image),
                prompt=line.text,
                label=line.label == "yes",
            )
            for line, where in lines
        ]
        return cls(questions, Path(path).name)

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
                    prompt = is_there(name)
                    questions.append(
                        Question(
                            f"{sample.image_id}/{name}", sample.image, sample.image_id, prompt, label, sample.private
                        )
                    )
        if not questions:
            raise HimeError(f"No photo of {data} has an object to ask about.")
        pope = cls(questions, data)
        pope.details["sampling"] = sampling
        return pope

    def count_one(self, answers: Answers) -> Counts:
        rows: list[dict[str, float]] = []
        for questions in self.by_photo():
            outcomes = [(says_yes(answers[question.id]), question.label) for question in questions]
            cells = {"tp": (True, True), "fp": (True, False), "tn": (False, False), "fn": (False, True)}
            rows.append({name: outcomes.count(cell) for name, cell in cells.items()})
        return tabulate(rows)

    def formula(self, sums: Counts) -> dict[str, Array]:
        tp, fp, tn, fn = (sums[name] for name in ("tp", "fp", "tn", "fn"))
        return {
            "accuracy": ratio(tp + tn, tp + fp + tn + fn),
            "precision": ratio(tp, tp + fp),
            "recall": ratio(tp, tp + fn),
            "f1": ratio(2 * tp, 2 * tp + fp + fn),
            "yes_ratio": ratio(tp + fp, tp + fp + tn + fn),
        }

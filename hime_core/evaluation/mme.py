"""MME: two yes-or-no questions a photo, over ten perception and four cognition tasks."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hime_core.data.datasets import find_photo
from hime_core.data.images import list_images
from hime_core.data.records import Record, read_lines
from hime_core.errors import HimeError
from hime_core.evaluation.benchmark import Answers, KeyedBenchmark, Question
from hime_core.evaluation.intervals import Array, Counts, Metric, ratio, tabulate
from hime_core.evaluation.results import Arm
from hime_core.files import PathLike

GROUPS = {
    "perception": "existence count position color posters celebrity scene landmark artwork OCR".split(),
    "cognition": "commonsense_reasoning numerical_calculation text_translation code_reasoning".split(),
}
TASKS = [task for tasks in GROUPS.values() for task in tasks]


def read_answer(answer: str) -> bool | None:
    """Look for yes, then no, in the first four characters."""
    opening = answer.strip().lower()[:4]
    return True if "yes" in opening else False if "no" in opening else None


class Mme(KeyedBenchmark):
    name = "mme"
    headline = tuple(GROUPS)

    def __init__(self, questions: Sequence[Question], data: str) -> None:
        super().__init__(questions, data)
        asked = {_task(question) for question in questions}
        self.tasks = [task for task in TASKS if task in asked]
        self.metrics = {name: Metric(name.replace("_", " "), 1) for name in (*GROUPS, *self.tasks)}

    def first(self, photos: int | None) -> "Mme":
        """Cut each task, and not the whole, to so many photos."""
        by_task = [[pair for pair in self.by_photo() if _task(pair[0]) == task] for task in self.tasks]
        return Mme([question for pairs in by_task for pair in pairs[:photos] for question in pair], self.data)

    @classmethod
    def read(cls, folder: PathLike) -> "Mme":
        """The official layout: a folder a task, with each photo's text file beside it or in questions_answers_YN."""
        questions = []
        for task, home in _entries(folder, "").items():
            for photo in list_images(home):
                sheet = home / "questions_answers_YN" / f"{photo.stem}.txt"
                lines = read_lines(sheet if sheet.parent.is_dir() else photo.with_suffix(".txt"))
                questions += _pair(task, photo, [(line.where, *_fields(line, 2)) for line in lines])
            sheets = [sheet for sheet in home.rglob("[!.]*.txt") if sheet.stem.lower() != "readme"]
            stems = {question.image.stem for question in questions if _task(question) == task}
            for sheet in sheets:
                if sheet.stem not in stems:
                    find_photo(Path(f"{sheet.stem}.jpg"), [home], str(sheet))
        if not questions:
            raise HimeError(f"The task folders of {folder} hold no photos.")
        return cls(questions, Path(folder).name)

    @classmethod
    def read_answers(cls, folder: PathLike) -> tuple["Mme", Answers]:
        """The evaluation tool's layout: a file a task, of photo, question, right answer and given answer."""
        questions: list[Question] = []
        answers: dict[str, str] = {}
        for task, path in _entries(folder, ".txt").items():
            photos: dict[str, list[tuple[str, ...]]] = {}
            for line in read_lines(path):
                photo, *rest = _fields(line, 4)
                photos.setdefault(photo, []).append((line.where, *rest))
            for photo, rows in photos.items():
                pair = _pair(task, Path(photo), rows)
                questions += pair
                answers |= {question.id: row[3] for question, row in zip(pair, rows, strict=True)}
        return cls(questions, Path(folder).name), answers

    def count_one(self, answers: Answers) -> Counts:
        rows = []
        for pair in self.by_photo():
            right, task = sum(read_answer(answers[q.id]) == q.label for q in pair), _task(pair[0])
            row = {f"{name}/{part}": 0.0 for name in self.tasks for part in ("points", "photos")}
            rows.append(row | {f"{task}/points": right / 2 + (right == 2), f"{task}/photos": 1.0})
        return tabulate(rows)

    def formula(self, sums: Counts) -> dict[str, Array]:
        """A task scores 100 x (accuracy + share of photos with both answers right)."""
        tasks = {task: ratio(sums[f"{task}/points"], sums[f"{task}/photos"]) for task in self.tasks}
        missing = np.full_like(next(iter(tasks.values())), np.nan)
        groups = {name: [tasks[task] for task in members if task in tasks] for name, members in GROUPS.items()}
        return {name: np.sum(scores, axis=0) if scores else missing for name, scores in groups.items()} | tasks

    def annotate(self, arm: Arm, answers: Answers, original: Answers) -> None:
        if absent := [task for task in TASKS if task not in self.tasks]:
            arm.warnings.append(f"The totals leave out {len(absent)} of the 14 tasks: {', '.join(absent)}.")


def _task(question: Question) -> str:
    return question.image_id.partition("/")[0]


def _entries(folder: PathLike, suffix: str) -> dict[str, Path]:
    names = {path.name.lower(): path for path in Path(folder).glob("*")}
    found = {task: names[name] for task in TASKS if (name := f"{task}{suffix}".lower()) in names}
    if not found:
        raise HimeError(f"{folder} is not a folder of MME's tasks, such as existence{suffix} or count{suffix}.")
    return found


def _fields(line: Record, count: int) -> list[str]:
    fields = [field.strip() for field in line.value.split("\t", count - 1)]
    if len(fields) != count:
        raise HimeError(f"{line.where}: expected {count} fields separated by tabs, not {len(fields)}.")
    return fields


def _pair(task: str, photo: Path, rows: Sequence[tuple[str, ...]]) -> list[Question]:
    """A photo's two questions, from rows of (where, question, right answer, ...)."""
    for where, _, label, *_ in rows:
        if label.lower() not in ("yes", "no"):
            raise HimeError(f"{where}: the right answer must be Yes or No, not {label!r}.")
    if len(rows) != 2:
        raise HimeError(f"{rows[-1][0]}: MME asks two questions a photo, but {photo.name} has {len(rows)}.")
    image_id = f"{task}/{photo.name}"
    return [Question(f"{image_id}/{n}", photo, image_id, row[1], row[2].lower() == "yes") for n, row in enumerate(rows)]

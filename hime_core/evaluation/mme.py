"""MME: two yes-or-no questions a photo, over ten perception and four cognition tasks."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from hime_core.common.errors import HimeError
from hime_core.common.files import PathLike
from hime_core.common.records import Record, read_lines
from hime_core.common.text import encodable
from hime_core.data.images import list_images
from hime_core.evaluation.benchmark import Answers, KeyedBenchmark, Question
from hime_core.evaluation.intervals import Array, Counts, Metric, ratio, tabulate
from hime_core.evaluation.results import ArmScores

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
    blank_counts_as = "wrong"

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
        questions: list[Question] = []
        for task, home in task_files(folder, "").items():
            apart = home / "questions_answers_YN"
            photos = {photo.stem: photo for photo in list_images(home)}
            sheets = {
                sheet.stem: sheet
                for sheet in (apart.glob("[!.]*.txt") if apart.is_dir() else home.rglob("[!.]*.txt"))
                if sheet.stem in photos or re.search(rb"\t(yes|no)", sheet.read_bytes(), re.IGNORECASE)  # not a readme
            }
            for stem in sorted(photos | sheets, key=lambda stem: photos.get(stem, home / f"{stem}.jpg")):
                photo = photos.get(stem, home / f"{stem}.jpg")
                questions += _pair(task, photo, read_lines(sheets.get(stem, photo.with_suffix(".txt"))))
        if not questions:
            raise HimeError(f"The task folders of {folder} hold no photos.")
        return cls(questions, Path(folder).name)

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

    def annotate(self, arm: ArmScores, answers: Answers, original: Answers) -> None:
        unread = [answer for answer in self.given(answers) if answer.strip() and read_answer(answer) is None]
        self.warn(arm, unread, "have neither yes nor no in their first four characters, and count as wrong")
        if absent := [task for task in TASKS if task not in self.tasks]:
            arm.warnings.append(f"The totals leave out {len(absent)} of the 14 tasks: {', '.join(absent)}.")


def _task(question: Question) -> str:
    return question.image_id.partition("/")[0]


def task_files(folder: PathLike, suffix: str) -> dict[str, Path]:
    names = {path.name.lower(): path for path in Path(folder).glob("*")}
    found = {task: names[name] for task in TASKS if (name := f"{task}{suffix}".lower()) in names}
    if not found:
        raise HimeError(f"{folder} is not a folder of MME's tasks, such as existence{suffix} or count{suffix}.")
    return found


def read_label(label: str, where: str) -> bool:
    if label.lower() not in ("yes", "no"):
        raise HimeError(f"{where}: the right answer must be Yes or No, not {label!r}.")
    return label.lower() == "yes"


def require_two(questions: int, photo: str, where: str) -> None:
    if questions != 2:
        raise HimeError(f"{where}: MME asks two questions a photo, but {photo} has {questions}.")


def _pair(task: str, photo: Path, lines: Sequence[Record]) -> list[Question]:
    """A photo's two questions, from lines of a question, a tab and the right answer."""
    require_two(len(lines), photo.name, lines[-1].where)
    image_id, questions = encodable(f"{task}/{photo.name}"), []
    for place, (where, line) in enumerate(lines):
        prompt, _, label = (part.strip() for part in line.partition("\t"))
        questions.append(
            Question(f"{image_id}/{place}", photo, image_id, prompt, read_label(label, where), where=where)
        )
    return questions

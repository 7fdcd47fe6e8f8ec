"""Answers to MME from elsewhere: the evaluation tool's folder, or one file with a row for each question."""

import csv
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from hime_core.common.errors import HimeError
from hime_core.common.records import Record, read_lines
from hime_core.evaluation.answers.arms import answered_by_all, read_arms, scored
from hime_core.evaluation.benchmark import Question
from hime_core.evaluation.layouts import Choices, Row, read_layout
from hime_core.evaluation.mme import TASKS, Mme, read_label, require_two, task_files
from hime_core.evaluation.pope_questions import same_question
from hime_core.evaluation.results import Results

type Pairs = dict[str, list[Row]]  # a photo's two rows, by TASK/STEM

_TASKS = {task.lower(): task for task in TASKS}
_INSTRUCTION = re.compile(r"please answer yes or no\.?", re.IGNORECASE)  # other tools put their own in its place


def score_mme(paths: Sequence[Path], truth: Path | None, choices: Choices) -> Results:
    """The right answers are in MME's own folder `truth`, or else in the first of `paths`."""

    def read(path: Path) -> list[Row]:
        return _read_folder(path, answered=True) if path.is_dir() else read_layout(path, "yes-no answers", choices)

    arms = {name: _pairs(rows) for name, rows in read_arms(paths, read, choices).items()}
    questions = _pairs(_read_truth(truth)) if truth else next(iter(arms.values()))
    keyed = {name: _keyed(pairs, questions, strict=bool(truth)) for name, pairs in arms.items()}
    shared, warnings = answered_by_all(keyed, "question")
    if truth and len(shared) < 2 * len(questions):
        warnings.append(f"Only {len(shared)} of {2 * len(questions)} questions are answered, and scored.")
    asked = []
    for key in shared:
        photo, _, place = key.rpartition("/")
        if (row := questions[photo][int(place)]).label is None:
            raise HimeError(f"{row.where}: the line has no right answer; name MME's folder with --truth.")
        asked.append(Question(key, Path(photo), photo, row.question, row.label))
    return scored(Mme(asked, (truth or paths[0]).name), keyed, warnings, paths)


def _read_truth(folder: Path) -> list[Row]:
    """MME's download, or the evaluation tool's folder of questions."""
    if any(file.stem.lower() in _TASKS for file in folder.glob("*.txt")):
        return _read_folder(folder, answered=False)
    return [Row(q.where, id=q.image_id, question=q.prompt, label=q.label) for q in Mme.read(folder).questions]


def _read_folder(folder: Path, answered: bool) -> list[Row]:
    """A file a task, of photo, question, right answer and answer. An editor may have cut a blank answer's tab."""
    rows = []
    for task, path in task_files(folder, ".txt").items():
        lines = [Record(where, _cells(line)) for where, line in read_lines(path) if line.strip('\t" ')]
        if answered and all(len(cells) == 3 for _, cells in lines):
            raise HimeError(f"{path} has questions and right answers, but no fourth column with the model's answers.")
        for where, cells in lines:
            if len(cells) < 3:
                raise HimeError(f"{where}: expected 4 fields separated by tabs, not {len(cells)}.")
            photo, question, right, *reply = (cell.strip() for cell in cells)
            label, text = read_label(right, where), " ".join(reply).strip()
            rows.append(Row(where, text, photos={"": photo}, question=question, label=label, categories=(task,)))
    return rows


def _cells(line: str) -> list[str]:
    """The tool writes no quotes, and a spreadsheet puts them around whole cells."""
    return [next(csv.reader([cell]))[0] if re.fullmatch(r'"([^"]|"")*"', cell) else cell for cell in line.split("\t")]


def _pairs(rows: list[Row]) -> Pairs:
    pairs: Pairs = {}
    for row in rows:
        name = next(iter(row.photos.values()), None) or next(iter(row.ids.values()), row.id)
        path = PurePosixPath(name.replace("\\", "/"))
        if path.name in ("0", "1") and path.parent.suffix:  # our own ids are TASK/PHOTO/PLACE
            path, row = path.parent, replace(row, number=path.name)
        task = next((_TASKS[part.lower()] for part in (*row.categories, *path.parts) if part.lower() in _TASKS), None)
        if task is None or not path.stem:
            raise HimeError(f"{row.where}: MME needs each answer's photo, and a `category` that is one of its tasks.")
        pairs.setdefault(f"{task}/{path.stem}", []).append(row)
    for photo, pair in pairs.items():
        require_two(len(pair), photo, pair[-1].where)
    return pairs


def _keyed(pairs: Pairs, questions: Pairs, strict: bool) -> dict[str, Row]:
    """By TASK/STEM/PLACE, where the place is the question's. Files may list a photo's two questions in either order."""
    keyed: dict[str, Row] = {}
    for photo, pair in pairs.items():
        if photo not in questions and strict:
            raise HimeError(f"{pair[0].where}: MME's folder has no photo {photo}.")
        pair = pair if pair[0].question else sorted(pair, key=lambda row: row.number)
        asked = questions.get(photo, pair)
        order = next((rows for rows in (pair, pair[::-1]) if all(map(_answers, rows, asked))), None)
        if order is None:
            raise HimeError(f"{pair[0].where}: the questions about {photo} are not those of {asked[0].where}.")
        keyed |= {f"{photo}/{place}": row for place, row in enumerate(order)}
    return keyed


def _answers(row: Row, question: Row) -> bool:
    texts = [_INSTRUCTION.sub("", side.question) for side in (row, question)]
    return row.label in (None, question.label) and (not all(texts) or same_question(*texts))

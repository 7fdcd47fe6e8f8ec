"""The Folder tab: many photos before and after the edit, as a table or as a blind test."""

import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import gradio as gr

from hime_core.common.errors import HimeError
from hime_core.data.images import SUFFIXES
from hime_core.engine.values import Decoding
from hime_core.evaluation.intervals import win_rate
from hime_core.judging.verdicts import Caption
from hime_core.workflows.compare_all import ComparedPhoto, list_photos, worst_first
from hime_ui import photo_report
from hime_ui.markup import page_parts, parts, thumbnail
from hime_ui.page.session import Session, Task
from hime_ui.page.studio import Editing, Studio, typed_path
from hime_ui.page.uploads import copy_by_name
from hime_ui.page.widgets import download, files_input, listed, or_status, panel
from hime_ui.page.wiring import Lazy, View, Wiring

SHARED_PHOTO_LIMIT = 40  # where visitors share the machine
_SHOWN = 30  # photos; the downloads have them all


@dataclass(eq=False)
class Compared:
    photos: list[ComparedPhoto]
    table: Path
    report: Path
    trials: list[tuple[ComparedPhoto, int]]  # each photo whose captions differ, and which side has the edit's
    votes: list[bool | None] = field(default_factory=list)  # whether the edit won; None is a tie


@dataclass(frozen=True)
class Comparing(Task):
    title, lasting = "Comparing photos", True

    editing: Editing
    decoding: Decoding
    files: tuple[str, ...]
    path: str

    @classmethod
    def of(cls, session: Session) -> Self:
        files, path = session.choices.folder_files, session.choices.folder_path.strip() * session.studio.local
        if bool(files) == bool(path):
            raise HimeError("Either upload photos or name a folder." if session.studio.local else "Upload some photos.")
        session.studio.require_few(len(files), SHARED_PHOTO_LIMIT, "photos")
        return cls(session.editing(), session.decoding, files, path)

    def run(self, session: Session) -> Compared:
        out, editing = session.folder("compared", empty=True), self.editing
        root = typed_path(self.path) if self.path else out / "photos"
        if self.files:
            root.mkdir()
            copy_by_name([Path(file) for file in self.files], root)
        elif not root.is_dir():
            raise HimeError(f"There is no folder {self.path}.")
        work = session.folder("comparing")
        photos = session.studio.pool.compare_all(editing.model, list_photos([root]), editing.edit, self.decoding, work)
        about = f'{Path(editing.model).name} under {editing.edit.label}, asked "{self.decoding.prompt}"'
        photo_report.write_table(out / "captions.csv", photos, root)
        photo_report.write_report(out / "captions.html", photos, about, root)
        differing = [p for p in photos if p.comparison and p.comparison.original.text != p.comparison.edited.text]
        trials = [(photo, random.randrange(2)) for photo in random.sample(differing, len(differing))]
        return Compared(photos, out / "captions.csv", out / "captions.html", trials)


class FolderTab:
    def __init__(self, studio: Studio, wiring: Wiring) -> None:
        limit = "" if studio.local else f" This shared app takes {SHARED_PHOTO_LIMIT} photos."
        panel(None, parts.note(f"Caption many photos before and after the edit that is named above.{limit}"))
        with gr.Row():
            self._files = files_input(
                wiring, "folder_files", file_types=list(SUFFIXES), label="Photos", height=230, elem_id="folder-files"
            )
            with gr.Column():
                self._path = gr.Textbox(label="Or a folder on this machine", max_lines=1, visible=studio.local)
                self._view = gr.Radio(
                    [("A table, worst first", "table"), ("A blind test", "blind")],
                    label="Show",
                    info="In a blind test you pick the better of two unnamed captions. Take it before the table.",
                )
                controls = (
                    self._files,
                    wiring.control(self._path, "folder_path"),
                    wiring.control(self._view, "folder_view"),
                )
                start = gr.Button("Compare these photos", variant="primary")
                wiring.on(start.click, lambda session: session.start(Comparing), *controls)
        with gr.Row():
            self._table = gr.File(label="For a spreadsheet", interactive=False, elem_id="folder-csv")
            self._report = gr.File(label="Report", interactive=False, elem_id="folder-report")
        self._result = panel("folder-result")
        wiring.commands["vote"] = vote

    def view(self, session: Session) -> View:
        choices, outcome = session.choices, session.outcome(Comparing)
        blind, done = choices.folder_view == "blind", outcome.result
        if done:
            shown = Lazy(_blind_test, done, len(done.votes)) if blind else Lazy(_worst, done.photos)
        else:
            shown = Lazy(_worst, outcome.so_far) if outcome.so_far and not blind else or_status(outcome)
        return {
            self._files: listed(choices.folder_files),
            self._path: choices.folder_path,
            self._view: choices.folder_view,
            self._result: shown,
            self._table: download(done.table if done and not blind else None),
            self._report: download(done.report if done and not blind else None),
        }


def vote(session: Session, choice: Any) -> None:
    """`choice` is the number of a trial and a side, such as "3 1". The number guards against a double click."""
    if (done := session.outcome(Comparing).result) and (trial := len(done.votes)) < len(done.trials):
        edited = done.trials[trial][1]
        votes = {f"{trial} {edited}": True, f"{trial} {1 - edited}": False, f"{trial} tie": None}
        done.votes += [votes[str(choice)]] if str(choice) in votes else []


def _worst(photos: list[ComparedPhoto]) -> str:
    read = [photo for photo in worst_first(photos) if photo.comparison]
    rows = [(photo.image.name, thumbnail(photo.image), photo.comparison) for photo in read[:_SHOWN]]
    return page_parts.folder(len(read), photo_report.totals(photos), [p.problem for p in photos if p.problem], rows)


def _blind_test(done: Compared, trial: int) -> str:
    wins, losses = (done.votes[:trial].count(vote) for vote in (True, False))
    picture, captions = "", list[Caption]()
    if trial < len(done.trials):
        photo, edited = done.trials[trial]
        assert photo.comparison
        picture, captions = thumbnail(photo.image, 640), list(photo.comparison.captions)
        captions = captions if edited else captions[::-1]
    return page_parts.blind(trial, len(done.trials), picture, captions, wins, losses, win_rate(wins, losses))

"""Taking a result away: as a link, as a picture for a slide, or as the edit itself."""

import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import gradio as gr

import hime_core as hime
from hime_core.common.errors import HimeError
from hime_ui.markup import page_parts
from hime_ui.page.background import LONG_JOBS
from hime_ui.page.captions import Captioning, Column, columns
from hime_ui.page.links import link
from hime_ui.page.photo import Photo
from hime_ui.page.session import Session, Task
from hime_ui.page.studio import Editing, Studio
from hime_ui.page.turns import FairQueue
from hime_ui.page.widgets import download, or_status, panel
from hime_ui.page.wiring import View, Wiring
from hime_ui.slide import draw_slide

_FORMATS = [("PEFT adapter", "adapter"), ("Merged checkpoint, as large as the model", "merged")]


@dataclass(frozen=True)
class Exporting(Task):
    title = "Exporting"

    editing: Editing
    format: str

    @classmethod
    def of(cls, session: Session) -> Self:
        # Visitors could fill a shared disk with checkpoints.
        return cls(session.editing(), session.choices.export_format if session.studio.local else "adapter")

    @property
    def queue(self) -> FairQueue:
        return LONG_JOBS if self.format == "merged" else super().queue

    def run(self, session: Session) -> Path:
        edit = self.editing.edit
        name = re.sub(r"[^\w.]+", "-", f"{Path(self.editing.model).name} {edit.label.replace('=', '')} {self.format}")
        archive = session.folder("export", empty=True) / f"{name}.zip"
        with TemporaryDirectory(dir=archive.parent) as folder, zipfile.ZipFile(archive, "w") as packed:
            vlm = session.studio.pool.vlm(self.editing.model)
            for path in hime.export(vlm, edit, Path(folder) / "export", self.format).iterdir():
                packed.write(path, path.name)
        return archive


@dataclass(frozen=True)
class Drawing(Task):
    title = "Drawing the picture"

    photo: Photo
    model: str
    columns: tuple[Column, ...]

    @classmethod
    def of(cls, session: Session) -> Self:
        if (outcome := session.outcome(Captioning)).result is None:
            raise HimeError(outcome.error or "Wait until the captions are finished.")
        return cls(outcome.task.photo, outcome.task.model, tuple(columns(session)))

    def __hash__(self) -> int:
        return hash(self.photo)

    def run(self, session: Session) -> Path:
        path = session.folder("slide", empty=True) / f"{Path(self.photo.path).stem}-captions.png"
        shown = [(column.title, column.setting, column.caption) for column in self.columns]
        draw_slide(self.photo.picture, Path(self.model).name, shown).save(path)
        return path


class Keeping:
    def __init__(self, studio: Studio, wiring: Wiring) -> None:
        with gr.Row(equal_height=True):
            self._link = panel("link", scale=2, min_width=260)
            wiring.on(gr.Button("Make a picture for a slide").click, lambda session: session.start(Drawing))
        self._slide = gr.File(label="Picture", interactive=False, elem_id="slide")
        with gr.Row(equal_height=True):
            formats = _FORMATS if studio.local else _FORMATS[:1]
            self._format = gr.Radio(formats, label="Format", show_label=False, container=False, scale=2)
            wiring.control(self._format, "export_format")
            wiring.on(gr.Button("Export this edit").click, lambda session: session.start(Exporting), self._format)
        self._status = panel("export-status")
        self._export = gr.File(label="Export", interactive=False, elem_id="export")

    def view(self, session: Session) -> View:
        exporting, drawing = session.outcome(Exporting), session.outcome(Drawing)
        return {
            self._link: page_parts.link(link(session)) if exporting.task else "",
            self._format: session.choices.export_format,
            self._status: or_status(exporting) or or_status(drawing),
            self._export: download(exporting.result),
            self._slide: download(drawing.result),
        }

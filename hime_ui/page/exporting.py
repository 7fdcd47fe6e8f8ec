"""Downloading the edit of the Compare tab."""

import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import gradio as gr

import hime_core as hime
from hime_core.common.errors import HimeError
from hime_ui.markup import parts
from hime_ui.page.background import LONG_JOBS, SHORT_JOBS, Job
from hime_ui.page.events import QUIET, Values
from hime_ui.page.studio import Session, Studio

_FORMATS = [("PEFT adapter", "adapter"), ("Merged checkpoint, as large as the model", "merged")]


class ExportPanel:
    def __init__(self, studio: Studio, session: gr.State) -> None:
        self._studio = studio
        with gr.Row(equal_height=True):
            formats = _FORMATS if studio.local else _FORMATS[:1]  # visitors could fill a shared disk with checkpoints
            format = gr.Radio(formats, value="adapter", label="Format", show_label=False, container=False, scale=2)
            button = gr.Button("Export this edit")
        self._status = gr.HTML()
        self._file = gr.File(label="Export", visible=False, interactive=False, elem_id="export")
        button.click(self._export, [session, format], [self._status, self._file], **QUIET)

    def _export(self, session: Session, format: str) -> Iterator[Values]:
        archive = Path(session.scratch.name) / f"hime-{format}.zip"

        def work() -> None:
            request = session.current()
            with tempfile.TemporaryDirectory(dir=archive.parent) as folder, zipfile.ZipFile(archive, "w") as packed:
                vlm = self._studio.pool.vlm(request.model)
                for path in hime.export(vlm, request.edit(), Path(folder) / "export", format).iterdir():
                    packed.write(path, path.name)

        job = Job(work, queue=LONG_JOBS if format == "merged" else SHORT_JOBS)
        for status in job:
            yield {self._status: parts.note(status)}
        try:
            job.result()
            yield {self._status: "", self._file: gr.update(value=str(archive), visible=True)}
        except HimeError as error:
            yield {self._status: parts.note(error, "error")}

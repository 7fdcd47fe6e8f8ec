"""The Check tab: marks for a caption that came from anywhere, or for a file of them."""

import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import gradio as gr

from hime_core.common.errors import HimeError
from hime_core.common.files import write_text
from hime_core.data.captions import CaptionLine, read_captions, require_text
from hime_core.data.images import SUFFIXES
from hime_core.workflows.check import CheckedLine
from hime_ui.markup import parts, thumbnail
from hime_ui.page.background import LONG_JOBS, SHORT_JOBS, Job
from hime_ui.page.events import QUIET, Values
from hime_ui.page.photo_input import PhotoInput
from hime_ui.page.studio import Session, Studio
from hime_ui.page.turns import FairQueue
from hime_ui.page.uploads import copy_by_name, require_small
from hime_ui.wording import NOTHING_CLAIMED

SHARED_CAPTION_LIMIT = 40  # where visitors share the machine
_SHOWN = 100  # of a file's captions; the download has them all
_TABLES = (".jsonl", ".json", ".csv", ".tsv")


class CheckTab:
    def __init__(self, studio: Studio, session: gr.State, model: gr.Dropdown) -> None:
        self._studio = studio
        with gr.Row():
            with gr.Column(scale=3, min_width=280):
                photo = PhotoInput(
                    type="filepath",
                    sources=["upload", "clipboard"],
                    show_label=False,
                    buttons=[],
                    height=260,
                    elem_id="check-photo",
                )
            with gr.Column(scale=7):
                text = gr.Textbox(
                    label="A caption or alt text",
                    info="In English, from any model or writer",
                    lines=4,
                    max_lines=6,
                    elem_id="check-text",
                )
                one = gr.Button("Check this caption", variant="primary")
        limit = "" if studio.local else f" This shared app takes {SHARED_CAPTION_LIMIT} captions."
        with gr.Accordion("Check a file of captions", open=False):
            gr.Markdown(f"Upload the photos, and a JSON Lines or CSV file with the fields `image` and `text`.{limit}")
            files = gr.File(
                file_count="multiple",
                file_types=[*SUFFIXES, *_TABLES],
                show_label=False,
                height=180,
                elem_id="check-files",
            )
            with gr.Row():
                many, cancel = gr.Button("Check the file", variant="primary"), gr.Button("Cancel")
        gr.HTML(parts.legend())
        self._result = gr.HTML(elem_id="checked")
        self._download = gr.File(label="All marks, as JSON", interactive=False, visible=False, elem_id="check-download")
        outputs = [self._result, self._download]
        one.click(self._one, [session, model, photo, text], outputs, **QUIET)
        many.click(self._many, [session, model, files], outputs, **QUIET)
        cancel.click(self._cancel, session, **QUIET)
        # Marks must never stand beside a photo that they are not about.
        gr.on([photo.change, files.change, model.input], self._clear, session, outputs, **QUIET)

    def _cancel(self, session: Session) -> None:
        session.checking = None

    def _clear(self, session: Session) -> Values:
        session.checking = None
        return {self._result: "", self._download: gr.update(value=None, visible=False)}

    def _one(self, session: Session, model: str, photo: str | None, text: str) -> Iterator[Values]:
        def work() -> Values:
            if not photo:
                raise HimeError("Upload or paste a photo first.")
            require_text(text)
            (line,) = self._check(
                session, model, [replace(CaptionLine.of(Path(photo), text), where="The upload")], None
            )
            if line.problem:
                raise HimeError(line.problem)
            return {
                self._result: parts.caption(line.caption)
                + (parts.reasons([line.caption]).strip() or parts.note(NOTHING_CLAIMED))
            }

        yield from self._follow(session, work, SHORT_JOBS)

    def _many(self, session: Session, model: str, files: list[str] | None) -> Iterator[Values]:
        def work() -> Values:
            scratch = Path(session.scratch.name)
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                lines = self._gather([Path(file) for file in files or ()], Path(folder))
                checked = self._check(session, model, lines, scratch / "findings")
                worst = sorted(zip(checked, lines, strict=True), key=lambda pair: _order(pair[0]))[:_SHOWN]
                cards = [parts.checked(done, not done.problem and thumbnail(line.photo)) for done, line in worst]
            write_text(out := scratch / "marks.json", json.dumps([line.document() for line in checked], indent=1))
            failed, red = (
                sum(bool(c.problem) for c in checked),
                sum(bool(c.caption.named("hallucinated")) for c in checked),
            )
            summary = f"Captions: {len(checked)}. With an invented object: {red}. Not checked: {failed}."
            order = "The worst come first." if len(checked) <= _SHOWN else f"The worst {_SHOWN} are shown."
            return {
                self._result: "".join([parts.note(f"{summary} {order}"), *cards]),
                self._download: gr.update(value=str(out), visible=True),
            }

        yield from self._follow(session, work, LONG_JOBS)

    def _gather(self, files: list[Path], folder: Path) -> list[CaptionLine]:
        tables = [file for file in files if file.suffix.lower() in _TABLES]
        if len(tables) != 1:
            raise HimeError("Upload the photos and exactly one file of captions.")
        if not self._studio.local:
            require_small(tables[0].stat().st_size, tables[0].name)
        copy_by_name(files, folder)
        lines = read_captions(tables[0], folder, by_name=True)
        if not self._studio.local and len(lines) > SHARED_CAPTION_LIMIT:
            raise HimeError(
                f"This shared app takes at most {SHARED_CAPTION_LIMIT} captions; run it on your own machine for more."
            )

        def as_uploaded(words: str) -> str:
            return words.replace(str(tables[0]), tables[0].name)

        return [replace(n, where=as_uploaded(n.where), problem=n.problem and as_uploaded(n.problem)) for n in lines]

    def _check(self, session: Session, model: str, lines: list[CaptionLine], work: Path | None) -> list[CheckedLine]:
        self._studio.require_listed(model)
        has_profile = model in session.profiles or model in self._studio.profiles
        marks = session.profile(self._studio, model).provenance.marks if has_profile else None
        return self._studio.pool.check(model, marks, lines, work)

    def _follow(self, session: Session, work: Callable[[], Values], queue: FairQueue) -> Iterator[Values]:
        """Only the latest check is wanted. One that was stopped says so, unless another has taken its place."""
        session.checking = work
        job = Job(work, lambda: session.checking is work, queue)
        for status in job:
            if session.checking is work:
                yield {self._result: parts.note(status), self._download: gr.update(visible=False)}
        try:
            update = job.result()
        except HimeError as error:
            update = {self._result: parts.note(error, "error"), self._download: gr.update(visible=False)}
        if session.checking is None:
            update = {self._result: parts.note("Stopped.")}
        yield update if session.checking in (work, None) else gr.skip()


def _order(line: CheckedLine) -> tuple[bool, int, int]:
    return not line.problem, -len(line.caption.named("hallucinated")), -len(line.caption.named("unsure"))

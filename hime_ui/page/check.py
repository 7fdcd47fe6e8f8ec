"""The Check tab: marks for a caption that came from anywhere, or for a file of them."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import gradio as gr

from hime_core.common.errors import HimeError
from hime_core.common.files import write_text
from hime_core.data.captions import CaptionLine, read_captions, require_text
from hime_core.data.images import SUFFIXES
from hime_core.workflows.check import CheckedLine
from hime_ui.markup import parts, thumbnail
from hime_ui.page.session import Session, Task
from hime_ui.page.studio import ProfileSource, Studio, opened
from hime_ui.page.uploads import copy_by_name, require_small
from hime_ui.page.widgets import download, files_input, listed, or_status, panel, photo_input, shown_photo
from hime_ui.page.wiring import View, Wiring
from hime_ui.wording import NOTHING_CLAIMED

SHARED_CAPTION_LIMIT = 40  # where visitors share the machine
_SHOWN = 100  # of a file's captions; the download has them all
_TABLES = (".jsonl", ".json", ".csv", ".tsv")


@dataclass(frozen=True)
class _Judge:
    model: str
    source: ProfileSource | None  # which may calibrate the marks

    @classmethod
    def of(cls, session: Session) -> Self:
        session.studio.require_listed(session.choices.model)
        with suppress(HimeError):
            return cls(session.choices.model, session.source)
        return cls(session.choices.model, None)

    def check(self, session: Session, lines: list[CaptionLine], work: Path | None) -> list[CheckedLine]:
        marks = opened(self.source).provenance.marks if self.source else None
        return session.studio.pool.check(self.model, marks, lines, work)


@dataclass(frozen=True)
class CheckingOne(Task):
    title, kept = "Checking a caption", 4

    judge: _Judge
    photo: str
    text: str

    @classmethod
    def of(cls, session: Session) -> Self:
        if not session.choices.check_photo:
            raise HimeError("Upload or paste a photo first.")
        require_text(session.choices.check_text)
        return cls(_Judge.of(session), session.choices.check_photo, session.choices.check_text)

    def run(self, session: Session) -> str:
        (line,) = self.judge.check(
            session, [replace(CaptionLine.of(Path(self.photo), self.text), where="The upload")], None
        )
        if line.problem:
            raise HimeError(line.problem)
        return parts.caption(line.caption) + (parts.reasons([line.caption]).strip() or parts.note(NOTHING_CLAIMED))


@dataclass(frozen=True)
class CheckingFile(Task):
    title, lasting = "Checking a file of captions", True

    judge: _Judge
    files: tuple[str, ...]

    @classmethod
    def of(cls, session: Session) -> Self:
        if sum(file.lower().endswith(_TABLES) for file in session.choices.check_files) != 1:
            raise HimeError("Upload the photos and exactly one file of captions.")
        return cls(_Judge.of(session), session.choices.check_files)

    def run(self, session: Session) -> tuple[str, Path]:
        with TemporaryDirectory(dir=session.folder("checking")) as folder:
            lines = self._gather(session, Path(folder))
            checked = self.judge.check(session, lines, session.folder("checking"))
            worst = sorted(zip(checked, lines, strict=True), key=lambda pair: _order(pair[0]))[:_SHOWN]
            cards = [parts.checked(done, not done.problem and thumbnail(line.photo)) for done, line in worst]
        out = session.folder("checked", empty=True) / "marks.json"
        write_text(out, json.dumps([line.document() for line in checked], indent=1))
        failed, red = sum(bool(c.problem) for c in checked), sum(bool(c.caption.named("hallucinated")) for c in checked)
        summary = f"Captions: {len(checked)}. With an invented object: {red}. Not checked: {failed}."
        order = "The worst come first." if len(checked) <= _SHOWN else f"The worst {_SHOWN} are shown."
        return "".join([parts.note(f"{summary} {order}"), *cards]), out

    def _gather(self, session: Session, folder: Path) -> list[CaptionLine]:
        table = next(Path(file) for file in self.files if file.lower().endswith(_TABLES))
        copy_by_name([Path(file) for file in self.files], folder)
        if not session.studio.local:
            require_small(table.stat().st_size, table.name)
        lines = read_captions(table, folder, by_name=True)
        session.studio.require_few(len(lines), SHARED_CAPTION_LIMIT, "captions")
        return [
            replace(n, where=session.worded(n.where), problem=n.problem and session.worded(n.problem)) for n in lines
        ]


class CheckTab:
    def __init__(self, studio: Studio, wiring: Wiring) -> None:
        with gr.Row():
            with gr.Column(scale=3, min_width=280):
                self._photo = photo_input(
                    wiring, lambda s, path: s.choose(check_photo=path), height=260, elem_id="check-photo"
                )
            with gr.Column(scale=7):
                info = "In English, from any model or writer"
                self._text = gr.Textbox(
                    label="A caption or alt text", info=info, lines=4, max_lines=6, elem_id="check-text"
                )
                one = gr.Button("Check this caption", variant="primary")
        wiring.on(one.click, lambda session: session.start(CheckingOne), wiring.control(self._text, "check_text"))
        panel(None, parts.legend())
        self._one = panel("checked")
        limit = "" if studio.local else f" This shared app takes {SHARED_CAPTION_LIMIT} captions."
        with gr.Accordion("Check a file of captions", open=False):
            panel(None, parts.note(f'Upload the photos, and a JSON Lines or CSV file with "image" and "text".{limit}'))
            types = [*SUFFIXES, *_TABLES]
            self._files = files_input(
                wiring, "check_files", file_types=types, show_label=False, height=180, elem_id="check-files"
            )
            wiring.on(
                gr.Button("Check the file", variant="primary").click, lambda s: s.start(CheckingFile), self._files
            )
        self._download = gr.File(label="All marks, as JSON", interactive=False, elem_id="check-download")
        self._many = panel("checked-file")

    def view(self, session: Session) -> View:
        choices, many = session.choices, session.outcome(CheckingFile)
        return {
            self._photo: shown_photo(choices.check_photo),
            self._text: choices.check_text,
            self._files: listed(choices.check_files),
            self._one: or_status(session.outcome(CheckingOne), str),
            self._many: or_status(many, lambda result: result[0]),
            self._download: download(many.result and many.result[1]),
        }


def _order(line: CheckedLine) -> tuple[bool, int, int]:
    return not line.problem, -len(line.caption.named("hallucinated")), -len(line.caption.named("unsure"))

"""One photo under every k, decoded as one batch. Afterwards the k slider has every caption at hand."""

from dataclasses import dataclass, replace
from typing import Self

import gradio as gr

from hime_core.engine.values import Decoding
from hime_ui.markup import parts
from hime_ui.page.captions import Captioning
from hime_ui.page.photo import Photo
from hime_ui.page.session import Session, Task
from hime_ui.page.studio import Editing
from hime_ui.page.widgets import or_status, panel
from hime_ui.page.wiring import Lazy, View, Wiring


@dataclass(frozen=True)
class EveryK(Task):
    title = "Captioning under every k"

    photo: Photo
    editing: Editing  # with k = 1, so that the k slider changes nothing here
    decoding: Decoding

    @classmethod
    def of(cls, session: Session) -> Self:
        session.require_brief("every k")
        return cls(Captioning.of(session).photo, _with_k(session.editing(), 1), session.decoding)

    def run(self, session: Session) -> list[str]:
        arms = [_with_k(self.editing, k + 1).arm for k in range(self.editing.profile.rank(self.editing.setting))]
        return self.photo.compare(session.studio.pool, self.editing.model, arms, self.decoding)


class Ladder:
    def __init__(self, wiring: Wiring) -> None:
        with gr.Accordion("This photo under every k", open=False):
            wiring.on(gr.Button("Caption it under every k").click, lambda session: session.start(EveryK))
            self._table = panel("ladder")

    def view(self, session: Session) -> View:
        outcome, corrections = session.outcome(EveryK), (session.choices.present, session.choices.absent)
        return {self._table: or_status(outcome, lambda texts: Lazy(_draw, outcome.task, texts, corrections))}


def _with_k(editing: Editing, k: int) -> Editing:
    return replace(editing, setting=editing.setting.but(k=k))


def _draw(task: EveryK, texts: list[str], corrections: tuple) -> str:
    marked = task.photo.marked(task.editing.model, texts, *corrections)
    rungs = [replace(marked, captions=(marked.original, caption)) for caption in marked.captions[1:]]
    return parts.ladder(task.editing.setting, list(enumerate(rungs, start=1)))

"""One photo under every k, decoded as one batch. Afterwards the k slider has every caption at hand."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from hime_core.common.errors import HimeError
from hime_core.engine.arms import Arm
from hime_ui.markup import parts
from hime_ui.page.background import Job
from hime_ui.page.events import QUIET
from hime_ui.page.studio import Session, Studio

SHARED_TOKENS = 128  # other visitors wait while all the captions are written


class Ladder:
    def __init__(self, studio: Studio, session: gr.State, photo: gr.Image) -> None:
        self._studio = studio
        with gr.Accordion("This photo under every k", open=False):
            button = gr.Button("Caption it under every k")
            table = gr.HTML(elem_id="ladder")
        button.click(self._climb, session, table, **QUIET)
        photo.change(lambda: "", None, table, **QUIET)

    def _climb(self, session: Session) -> Iterator[Any]:
        try:
            request = session.current()
            if (photo := request.photo) is None:
                raise HimeError("Choose a photo first.")
            ks = range(1, request.profile.rank(request.setting) + 1)
            if not self._studio.local and request.decoding.max_new_tokens * request.decoding.num_beams > SHARED_TOKENS:
                raise HimeError(
                    f"On this shared app, the token limit times the beams can be {SHARED_TOKENS} at most here."
                )

            def work() -> list[str]:
                return photo.compare(self._studio.pool, request, [Arm.of(request.edit(k=k)) for k in ks])

            # Moving a control stops this, so that the visitor's next caption does not wait for it.
            job = Job(work, lambda: session.request is request)
            yield from map(parts.note, job)
            original, *edited = job.result()
        except HimeError as error:
            yield parts.note(error, "error")
            return
        rungs = [(k, photo.marked(request.model, [original, text])) for k, text in zip(ks, edited, strict=True)]
        yield parts.ladder(request.setting, rungs)

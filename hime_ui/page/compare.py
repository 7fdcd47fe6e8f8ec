"""The Compare tab: one photo, captioned before and after the edit."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.common.files import ASSETS
from hime_core.engine.values import Decoding
from hime_core.methods import label
from hime_core.objects.vocabulary import coco_vocabulary
from hime_ui.layer_charts import his_chart
from hime_ui.markup import TEMPLATES, parts
from hime_ui.page.background import Job
from hime_ui.page.controls import Controls, describe
from hime_ui.page.events import LATEST, QUIET, Values, after
from hime_ui.page.exporting import ExportPanel
from hime_ui.page.ladder import Ladder
from hime_ui.page.photo_input import PhotoInput
from hime_ui.page.studio import APP_BEAMS, APP_TOKENS, Photo, Request, Session, Studio

EXAMPLES = ["coffee", "photographer", "astronaut", "cat", "rocket", "clock"]


class CompareTab:
    def __init__(self, studio: Studio, session: gr.State, model: gr.Dropdown) -> None:
        self._studio, self._session, self._model = studio, session, model
        with gr.Row():
            with gr.Column(scale=3, min_width=280):
                self.photo = PhotoInput(
                    type="filepath",
                    sources=["upload", "clipboard"],
                    show_label=False,
                    height=215,
                    buttons=[],
                    elem_id="photo",
                )
                photos = [[str(ASSETS / "examples" / f"{name}.jpg")] for name in EXAMPLES]
                gr.Examples(
                    photos, self.photo, label=None, cache_examples=False, api_visibility="private", elem_id="examples"
                )
            with gr.Column(scale=7, elem_id="captions"):
                with gr.Row(equal_height=True):
                    self._original, self._edited = (
                        gr.HTML(label=name, show_label=True, container=True, elem_id=name.lower())
                        for name in ("Original", "Edited")
                    )
                self._status = gr.HTML(elem_id="status")
                gr.HTML(parts.legend())
        with gr.Row():
            with gr.Column(elem_id="controls"):
                self.controls = Controls()
                with gr.Row():
                    self._paper = gr.Button("Use the paper's setting", size="sm")
                    self._tuned = gr.Button("Use the best measured setting", size="sm")
            self._chart = gr.Plot(show_label=False, elem_id="his-chart")
        with gr.Row():
            with gr.Column():
                self._prompt = gr.Textbox(
                    defaults.PROMPT, label="Prompt", info="Press Enter to caption again", max_lines=1
                )
                self._present = _object_list(
                    "Really in the photo", "Your word overrules the checker. Choose a noun, or type any."
                )
                self._absent = _object_list("Not in the photo", "Have an object marked as invented.")
            self._reasons = gr.HTML(max_height=310, elem_id="reasons")
        Ladder(studio, session, self.photo)
        with gr.Accordion("More settings", open=False):
            self.controls.add_rare()
            with gr.Row():
                self._tokens = gr.Slider(
                    1, APP_TOKENS, defaults.NEW_TOKENS, step=1, label="Token limit", info="The paper uses 64"
                )
                self._beams = gr.Slider(1, APP_BEAMS, 1, step=1, label="Beams", info="1 is greedy decoding")
        ExportPanel(studio, session)

    def connect(self, page: gr.Blocks, profile_changed: list[Any], tab_opened: Any) -> Any:
        """Wire the tab, and return the event that follows every change of the request."""
        controls, context = self.controls, [self._session, self._model]
        settings = {*context, self.photo, self._prompt, self._tokens, self._beams, *controls.all}
        marks = [self._original, self._edited, self._status, self._reasons]
        reset = gr.on(
            [page.load, self._model.input, self._tuned.click, *profile_changed],
            self._start,
            context,
            [*controls.all, self._status],
            **QUIET,
        )
        controls.method.input(self._start, [*context, controls.method], [*controls.all, self._status], **LATEST)
        self._paper.click(lambda v, m: self._start(v, m, paper=True), context, [*controls.all, self._status], **QUIET)

        watched: list[Any] = [self.photo, self._tokens, self._beams, *controls.all]
        triggers = [control.change for control in watched]
        triggers += [self._prompt.submit, self._prompt.blur, after(reset), after(tab_opened)]
        sliders = [controls.k, controls.strength, controls.first, controls.last]
        follow = (TEMPLATES / "his_chart.js").read_text()
        moved = [self._chart.change, *(slider.change for slider in sliders)]
        gr.on(moved, None, sliders, js=follow, trigger_mode="multiple", **QUIET)
        outputs = [self._chart, controls.effect, self._present, self._absent, *marks]
        # The quick step records the request; the slow one always works on the latest record.
        recorded = gr.on(triggers, self._record, settings, outputs, queue=False, **LATEST)
        recorded.then(self._caption, self._session, marks, **LATEST)
        lists = [self._present, self._absent]
        # A word that is typed and entered fires no `input`.
        gr.on([box.change for box in lists], self._correct, [self._session, *lists], marks, **LATEST)
        return recorded

    def _start(self, session: Session, model: str, method: str | None = None, paper: bool = False) -> Values:
        try:
            profile = session.profile(self._studio, model)
            return self.controls.show(profile, profile.setting(method, paper=paper))
        except HimeError as error:
            return {self._status: parts.note(error, "error")}

    def _record(self, values: Values) -> Values:
        session, model, path = values[self._session], values[self._model], values[self.photo]
        update: Values = {}
        try:
            if path != (session.photo and session.photo.path):
                update = {self._present: [], self._absent: [], self._original: "", self._edited: "", self._reasons: ""}
                session.photo = path and Photo(path)
            source, profile = session.source(self._studio, model), session.profile(self._studio, model)
            decoding = Decoding(values[self._prompt], values[self._tokens], values[self._beams])
            request = Request(model, source, setting := self.controls.read(profile, values), session.photo, decoding)
            texts = session.photo and session.photo.known(request)
        except HimeError as error:
            session.request, session.refusal = None, str(error)
            return update | self._refused(session)
        if session.request and request == session.request:
            request = session.request  # the very object, or the work on it would start over
        session.request = request
        if not session.photo:
            update[self._status] = parts.note("Upload or paste a photo, or pick an example.")
        elif texts:
            update |= self._marks(request, session.photo, texts)
        if session.charted != (charted := (source, setting.pairs, setting.weighting, session.tab)):
            session.charted, update[self._chart] = charted, his_chart(profile, setting, 330)
        return update | {self.controls.effect: parts.note(describe(profile, setting))}

    def _caption(self, session: Session) -> Iterator[Values]:
        """Serve the latest request, starting over whenever it changes."""
        served = None
        while (request := session.request) is not served and request and request.photo:
            served, photo = request, request.photo
            for update in self._serve(session, request, photo):
                if session.request is request:
                    yield update
        if session.request is None and session.refusal:
            # An update that was already on its way may have covered the message.
            yield self._refused(session)
        elif served is None:
            yield gr.skip()

    def _refused(self, session: Session) -> Values:
        return {self._status: parts.note(session.refusal, "error"), self._edited: "", self._reasons: ""}

    def _serve(self, session: Session, request: Request, photo: Photo) -> Iterator[Values]:
        def work() -> Values:
            return self._marks(request, photo, photo.compare(self._studio.pool, request, [request.arm]))

        if texts := photo.known(request):
            yield self._marks(request, photo, texts)  # without waiting for a turn
            return
        job = Job(work, lambda: session.request is request)
        for status in job:
            yield (self._marks(request, photo, job.partial) if job.partial else {}) | {self._status: parts.note(status)}
        try:
            update = job.result()
        except HimeError as error:
            yield self._marks(request, photo, job.partial or ["", ""]) | {self._status: parts.note(error, "error")}
            return
        yield update

    def _marks(self, request: Request, photo: Photo, texts: list[str]) -> Values:
        comparison = photo.marked(request.model, texts)
        return {
            self._original: parts.caption(comparison.original),
            self._edited: parts.caption(comparison.edited),
            self._status: parts.changes(comparison, label(request.setting)),
            self._reasons: parts.reasons(comparison.captions),
        }

    def _correct(self, session: Session, present: list[str], absent: list[str]) -> Any:
        if (request := session.request) is None or (photo := request.photo) is None:
            return gr.skip()
        photo.corrections = present or [], absent or []
        return self._marks(request, photo, texts) if (texts := photo.known(request)) else gr.skip()


def _object_list(title: str, info: str) -> gr.Dropdown:
    choices = sorted(coco_vocabulary().categories)
    return gr.Dropdown(choices, value=[], multiselect=True, allow_custom_value=True, label=title, info=info)

"""The Layers tab: what the profile holds, layer by layer."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from hime_core.common.errors import HimeError
from hime_core.editing.edit import HeadGains
from hime_ui import layer_charts as charts
from hime_ui.markup import parts
from hime_ui.page.background import Job
from hime_ui.page.events import LATEST, QUIET, Values, after
from hime_ui.page.studio import Session, Studio
from hime_ui.page.uploads import open_profile


class LayersTab:
    def __init__(self, studio: Studio, session: gr.State) -> None:
        self._studio, self._session = studio, session
        gr.Markdown(
            "HIS is how differently a layer attends under truthful and hallucinated captions. The paper edits most "
            "where it is lowest. These figures follow the setting in the Compare tab."
        )
        with gr.Row():
            self._his = gr.Plot(show_label=False, elem_id="layers-his")
            self._overlay = gr.Plot(show_label=False, elem_id="overlay")
        self._layer = gr.Slider(
            0,
            256,
            256,
            step=1,
            label="Layer",
            info="Shown below",
            buttons=[],
            elem_id="layer",
        )
        with gr.Row():
            self._spectrum = gr.Plot(show_label=False, elem_id="spectrum")
            self._words = gr.HTML(max_height=330, elem_id="words")
        gr.Markdown(
            "### Your own pair\nDescribe the photo of the Compare tab twice: once truly, once with an invented object."
        )
        with gr.Row():
            self._truthful = gr.Textbox(
                label="Truthful caption", placeholder="A cup of coffee and a spoon on a saucer."
            )
            self._hallucinated = gr.Textbox(
                label="Hallucinated caption", placeholder="A cup of coffee and a fork on a saucer."
            )
        self._measure = gr.Button("Measure this pair")
        self._status = gr.HTML()
        with gr.Row(visible=False) as self._pair_row:
            self._pair = gr.Plot(show_label=False, elem_id="pair-his")
            self._histograms = gr.Plot(show_label=False, elem_id="histograms")

    def connect(self, recorded: Any) -> None:
        """Plots in a hidden tab cannot size themselves, so they are drawn only while it is open."""
        figures = [self._his, self._overlay, self._spectrum, self._histograms, self._layer, self._words]
        triggers = [self._layer.input, after(recorded)]
        drawn = gr.on(triggers, self._draw, [self._session, self._layer], figures, **LATEST)
        drawn.then(self._name_directions, [self._session, self._layer], self._words, **LATEST)
        inputs = [self._session, self._truthful, self._hallucinated, self._layer]
        self._measure.click(
            self._measure_pair, inputs, [self._status, self._pair_row, self._pair, self._histograms], **QUIET
        )

    def _draw(self, session: Session, layer: int) -> Any:
        if session.tab != "Layers":
            return gr.skip()
        try:
            request = session.current()
        except HimeError as error:
            return {self._words: parts.note(error, "error"), self._his: None, self._spectrum: None}
        profile, top = request.profile, request.profile.model.depth - 1
        update = {
            self._his: charts.his_chart(profile, request.setting),
            self._overlay: charts.overlay_chart(
                list(dict.fromkeys([*self._studio.profiles.values(), *map(open_profile, session.profiles.values())]))
            ),
            self._spectrum: charts.spectrum_chart(profile, request.setting, min(layer, top)),
            self._layer: gr.update(maximum=max(top, 1)) | ({"value": top} if layer > top else {}),
        }
        if session.pair:
            update[self._histograms] = charts.histogram_chart(session.pair, min(layer, len(session.pair.his) - 1))
        return update

    def _name_directions(self, session: Session, layer: int) -> Iterator[Any]:
        if session.tab != "Layers" or (request := session.request) is None:
            yield gr.skip()
            return
        subspace, layer = request.profile.subspace(request.setting), min(layer, request.profile.model.depth - 1)
        if isinstance(subspace, HeadGains):
            k, strength = request.setting.k, float(request.profile.strengths(request.setting)[layer])
            gains = subspace.gains(layer, k, strength)
            yield parts.heads([(head, *gains[:, head].tolist()) for head in subspace.heads(layer, k)])
            return
        directions = subspace.written[layer, : request.setting.k].clone()
        job = Job(lambda: self._studio.pool.name_directions(request.model, request.profile.model, directions))
        yield from map(parts.note, job)
        try:
            yield parts.directions(job.result())
        except HimeError as error:
            yield parts.note(error, "error")

    def _measure_pair(self, session: Session, truthful: str, hallucinated: str, layer: int) -> Iterator[Values]:
        try:
            request = session.current()
            if (photo := request.photo) is None:
                raise HimeError("Choose a photo in the Compare tab first.")
            pool, prompt = self._studio.pool, request.decoding.prompt
            job = Job(lambda: pool.measure_pair(request.model, photo.picture, (truthful, hallucinated), prompt))
            for status in job:
                yield {self._status: parts.note(status)}
            session.pair = pair = job.result()
        except HimeError as error:
            yield {self._status: parts.note(error, "error")}
            return
        yield {
            self._status: "",
            self._pair_row: gr.update(visible=True),
            self._pair: charts.pair_chart(pair),
            self._histograms: charts.histogram_chart(pair, min(layer, len(pair.his) - 1)),
        }

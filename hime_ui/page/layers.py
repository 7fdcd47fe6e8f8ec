"""The Layers tab: what the profile holds, layer by layer."""

from dataclasses import dataclass
from typing import Any, Self

import gradio as gr

from hime_core.analysis.his import PairScores
from hime_core.common.errors import HimeError
from hime_core.editing.edit import HeadGains, Subspace
from hime_ui import layer_charts as charts
from hime_ui.layer_plot import his_plot
from hime_ui.markup import page_parts, parts
from hime_ui.page.photo import Photo
from hime_ui.page.session import Session, Task
from hime_ui.page.studio import Editing, opened
from hime_ui.page.widgets import drawn, or_status, panel, plot, slider
from hime_ui.page.wiring import Lazy, View, Wiring


@dataclass(frozen=True)
class Naming(Task):
    title, kept = "Finding the directions' words", 8

    editing: Editing
    layer: int

    @classmethod
    def of(cls, session: Session) -> Self:
        editing = session.editing()
        if session.choices.tab != "Layers" or isinstance(editing.profile.subspace(editing.setting), HeadGains):
            raise HimeError("No directions are shown.")
        return cls(editing, min(session.choices.layer, editing.profile.model.depth - 1))

    def run(self, session: Session) -> Any:
        profile, setting = self.editing.profile, self.editing.setting
        subspace = profile.subspace(setting)
        assert isinstance(subspace, Subspace)
        directions = subspace.written[self.layer, : setting.k].clone()
        return session.studio.pool.name_directions(self.editing.model, profile.model, directions)


@dataclass(frozen=True)
class MeasuringPair(Task):
    title, kept = "Measuring the pair", 2

    model: str
    photo: Photo
    pair: tuple[str, str]
    prompt: str

    @classmethod
    def of(cls, session: Session) -> Self:
        choices = session.choices
        session.studio.require_listed(choices.model)
        if session.photo is None:
            raise HimeError("Choose a photo in the Compare tab first.")
        return cls(choices.model, session.photo, (choices.truthful, choices.hallucinated), choices.prompt)

    def run(self, session: Session) -> PairScores:
        return session.studio.pool.measure_pair(self.model, self.photo.picture, self.pair, self.prompt)


class LayersTab:
    def __init__(self, wiring: Wiring) -> None:
        panel(None, page_parts.about_his())
        with gr.Row():
            self._his, self._overlay = panel("layers-his", min_width=320), plot("overlay")
        self._layer = slider(wiring, "layer", "Layer", "Shown below", 0, 1)
        with gr.Row():
            self._spectrum, self._words = plot("spectrum"), panel("words", max_height=330, min_width=320)
        invitation = "Describe the photo of the Compare tab twice: once truly, and once with an invented object."
        panel(None, f"<h3>Your own pair</h3>{parts.note(invitation)}")
        with gr.Row():
            self._truthful = gr.Textbox(label="Truthful caption", placeholder="A cup and a spoon on a saucer.")
            self._hallucinated = gr.Textbox(label="Hallucinated caption", placeholder="A cup and a fork on a saucer.")
        pair = wiring.control(self._truthful, "truthful"), wiring.control(self._hallucinated, "hallucinated")
        wiring.on(gr.Button("Measure this pair").click, lambda session: session.start(MeasuringPair), *pair)
        self._status = panel("pair-status")
        with gr.Row():
            self._pair, self._histograms = plot("pair-his"), plot("histograms")
        wiring.automatic.append(Naming)

    def view(self, session: Session) -> View:
        choices, pair = session.choices, session.outcome(MeasuringPair)
        view = {
            self._truthful: choices.truthful,
            self._hallucinated: choices.hallucinated,
            self._status: or_status(pair),
            self._pair: drawn(pair.result and Lazy(charts.pair_chart, pair.result)),
            self._histograms: drawn(pair.result and Lazy(charts.histogram_chart, pair.result, choices.layer)),
        }
        try:
            return view | self._of_profile(session, session.editing())
        except HimeError as error:
            empty = {self._overlay: drawn(None), self._spectrum: drawn(None), self._words: "", self._layer: {}}
            return view | empty | {self._his: parts.note(session.worded(error), "error")}

    def _of_profile(self, session: Session, editing: Editing) -> View:
        profile, setting = editing.profile, editing.setting
        layer = min(session.choices.layer, top := profile.model.depth - 1)
        if isinstance(fitted := profile.subspace(setting), HeadGains):
            gains = fitted.gains(layer, setting.k, float(profile.strengths(setting)[layer]))
            heads = fitted.heads(layer, setting.k) if (gains != 1).any() else []
            words = parts.heads([(head, [(own.min(), own.max()) for own in gains[:, head].numpy()]) for head in heads])
        else:
            words = or_status(session.outcome(Naming), parts.directions)
        profiles = [*session.studio.profiles.values(), *(opened(own.path) for own in session.choices.profiles.values())]
        return {
            self._his: page_parts.his(his_plot(profile, setting, height=250)),
            self._overlay: drawn(Lazy(charts.overlay_chart, profiles, setting.pairs)),
            self._layer: {"value": layer, "maximum": max(top, 1)},
            self._spectrum: drawn(Lazy(charts.spectrum_chart, profile, setting, layer)),
            self._words: words,
        }

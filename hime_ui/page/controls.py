"""The controls that choose an edit. Other tabs set them too."""

from typing import Any

import gradio as gr

from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.editing.settings import MAX_STRENGTH, METHOD_NOTES, METHODS, Setting
from hime_core.profile import Profile
from hime_ui.wording import effect

_LABELS = {"grounded": "grounded (ours)", "hime": "hime (the paper)", "nullu": "nullu", "random": "random"}
_DEEPEST = 256  # the browser is sent each model's real limits; the server checks a setting against its profile


class Controls:
    def __init__(self) -> None:
        methods = [(_LABELS[method], method) for method in METHODS]
        self.method = gr.Radio(methods, label="Method", show_label=False, container=False, elem_id="method")
        self.effect = gr.HTML(elem_id="effect")
        with gr.Row():
            self.k = _slider("k", "Directions edited in each layer", 1, defaults.RANK)
            self.strength = _slider("Strength", "0 is the original model", 0, MAX_STRENGTH, 0.05)
        with gr.Row():
            self.first = _slider("First layer", "Counted from 0", 0, _DEEPEST)
            self.last = _slider("Last layer", "Edited too", 0, _DEEPEST)

    def add_rare(self) -> None:
        with gr.Row():
            self.weighting = gr.Radio(
                ["his", "uniform"], label="Weighting", info="his spares the layers that score high"
            )
            self.pairs = gr.Radio([], label="Pairs", info="The caption pairs behind HIS and the directions")
            self.target = gr.Radio(["both", "down"], label="Matrices", info="up_proj and down_proj, or down_proj alone")
            self.sink = gr.Radio(
                ["keep", "drop"], label="First token", info="Whether hime pools over the attention sink"
            )

    @property
    def all(self) -> list[Any]:
        return [
            self.method,
            self.k,
            self.strength,
            self.first,
            self.last,
            self.weighting,
            self.pairs,
            self.target,
            self.sink,
        ]

    def read(self, profile: Profile, values: dict[Any, Any]) -> Setting:
        method, first, last = values[self.method], values[self.first], values[self.last]
        if last < first:
            raise HimeError(f"The first layer, {first}, is after the last, {last}; move one of them.")
        return profile.setting(
            method,
            k=values[self.k],
            layers=(first, last + 1),
            strength=values[self.strength],
            weighting=values[self.weighting],
            pairs=values[self.pairs],
            target="down" if method == "grounded" else values[self.target],
            sink=values[self.sink] if method == "hime" else "keep",
        )

    def show(self, profile: Profile, setting: Setting) -> dict[Any, Any]:
        top = max(profile.model.depth - 1, 1)
        return {
            self.method: gr.update(value=setting.method, choices=[(_LABELS[m], m) for m in profile.methods]),
            self.k: gr.update(value=setting.k, maximum=max(profile.subspace(setting).read.shape[1], 2)),
            self.strength: setting.strength,
            self.first: gr.update(value=setting.layers[0], maximum=top),
            self.last: gr.update(value=setting.layers[1] - 1, maximum=top),
            self.weighting: setting.weighting,
            self.pairs: gr.update(value=setting.pairs, choices=profile.pair_styles),
            self.target: gr.update(value=setting.target, interactive=setting.method != "grounded"),
            self.sink: gr.update(value=setting.sink, interactive=setting.method == "hime"),
        }


def describe(profile: Profile, setting: Setting) -> str:
    """What the method is and what it was measured to do, so that nobody judges it by one photo."""
    opening = f"{setting.method} is {METHOD_NOTES[setting.method]}."
    if setting.method == "hime" and (setting.sink == "drop" or setting.target == "down"):
        opening = "hime is the paper's method, here changed as “More settings” shows."
    if (tuned := profile.provenance.tuned.get(setting.method)) is None:
        return f"{opening} This profile has no measurement of it."
    if tuned.setting.label == setting.label:
        return f"{opening} {effect(tuned.measured)}"
    return f"{opening} This is not its tuned setting, whose effect was: {effect(tuned.measured)}"


def _slider(label: str, info: str, low: float, high: float, step: float = 1) -> gr.Slider:
    name = label.lower().replace(" ", "-")
    return gr.Slider(low, high, step=step, label=label, info=info, buttons=[], min_width=200, elem_id=name)

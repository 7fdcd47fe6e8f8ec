"""The controls that choose an edit. Other tabs set them too."""

from typing import Any

import gradio as gr

from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.editing.settings import MAX_STRENGTH, Setting
from hime_core.methods import METHODS, label
from hime_core.profile import Profile
from hime_ui.wording import cost, effect

_DEEPEST = 256  # the browser is sent each model's real limits; the server checks a setting against its profile


class Controls:
    def __init__(self) -> None:
        methods = [(method.title, name) for name, method in METHODS.items()]
        self.method = gr.Radio(methods, label="Method", show_label=False, container=False, elem_id="method")
        self.effect = gr.HTML(elem_id="effect")
        with gr.Row():
            self.k = _slider("k", "Heads (grounded) or directions edited in each layer", 1, defaults.MAX_HEADS)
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
        own = METHODS[method or profile.default_method]  # a choice that it does not offer is greyed out, and ignored
        return profile.setting(
            method,
            k=values[self.k],
            layers=(first, last + 1),
            strength=values[self.strength],
            weighting=values[self.weighting],
            pairs=values[self.pairs],
            target=values[self.target] if len(own.targets) > 1 else None,
            sink=values[self.sink] if len(own.sinks) > 1 else None,
        )

    def show(self, profile: Profile, setting: Setting) -> dict[Any, Any]:
        top, own = max(profile.model.depth - 1, 1), METHODS[setting.method]
        return {
            self.method: gr.update(value=setting.method, choices=[(METHODS[m].title, m) for m in profile.methods]),
            self.k: gr.update(value=setting.k, maximum=max(profile.rank(setting), 2)),
            self.strength: setting.strength,
            self.first: gr.update(value=setting.layers[0], maximum=top),
            self.last: gr.update(value=setting.layers[1] - 1, maximum=top),
            self.weighting: setting.weighting,
            self.pairs: gr.update(value=setting.pairs, choices=profile.pair_styles),
            self.target: gr.update(value=setting.target, interactive=len(own.targets) > 1),
            self.sink: gr.update(value=setting.sink, interactive=len(own.sinks) > 1),
        }


def describe(profile: Profile, setting: Setting) -> str:
    """What the method is and what it was measured to do, so that nobody judges it by one photo."""
    opening = METHODS[setting.method].describe(setting)
    if (tuned := profile.provenance.tuned.get(setting.method)) is None:
        return f"{opening} This profile has no measurement of it."
    if label(tuned.setting) == label(setting):
        return f"{opening} {effect(tuned.measured)}{cost(tuned)}"
    return f"{opening} This is not its tuned setting, whose effect was: {effect(tuned.measured)}"


def _slider(title: str, info: str, low: float, high: float, step: float = 1) -> gr.Slider:
    name = title.lower().replace(" ", "-")
    return gr.Slider(low, high, step=step, label=title, info=info, buttons=[], min_width=200, elem_id=name)

"""The controls that choose an edit, beside the plot of HIS on which its layers can be dragged."""

from contextlib import suppress
from functools import partial
from typing import Any

import gradio as gr

from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.editing.edit import HeadGains
from hime_core.editing.settings import MAX_STRENGTH, Setting
from hime_core.methods import METHODS, label
from hime_core.profile import Profile
from hime_ui.layer_plot import his_plot
from hime_ui.markup import page_parts
from hime_ui.page.captions import slot_title
from hime_ui.page.choices import within
from hime_ui.page.session import Session
from hime_ui.page.widgets import panel, slider
from hime_ui.page.wiring import View, Wiring
from hime_ui.wording import change, cost


class Controls:
    def __init__(self, wiring: Wiring) -> None:
        with gr.Row(elem_id="editor"):
            with gr.Column(elem_id="controls"):
                self._slot = wiring.control(
                    gr.Radio([], label="The sliders act on", elem_id="method"), Session.choose_slot
                )
                with gr.Row():
                    self._k = slider(wiring, partial(move, name="k"), "k", "", 1, defaults.MAX_HEADS)
                    self._strength = slider(
                        wiring,
                        partial(move, name="strength"),
                        "Strength",
                        "0 is the original model",
                        0,
                        MAX_STRENGTH,
                        0.05,
                    )
                self._effect = panel("effect")
            with gr.Column(elem_id="layer-choice"):
                self._plot = panel("his-chart")
                panel("layer-range", page_parts.layer_range())
        wiring.commands |= {"layers": partial(move, name="layers"), "reset": _reset}

    def add_rare(self, wiring: Wiring) -> None:
        titles = {
            "weighting": ("Weighting", "his spares the layers that score high"),
            "pairs": ("Pairs", "The caption pairs behind HIS and the directions"),
            "target": ("Matrices", "up_proj and down_proj, or down_proj alone"),
            "sink": ("First token", "Whether hime pools over the attention sink"),
        }
        with gr.Row():
            self._rare = {
                name: wiring.control(gr.Radio([], label=title, info=info, elem_id=name), partial(move, name=name))
                for name, (title, info) in titles.items()
            }

    def view(self, session: Session) -> View:
        try:
            profile, setting = session.profile, session.editing().setting
        except HimeError:
            off = {each: {"interactive": False} for each in [self._slot, self._k, self._strength, *self._rare.values()]}
            return off | {self._effect: "", self._plot: ""}
        method, on = METHODS[setting.method], {"interactive": True}
        options: dict[str, Any] = {
            "weighting": ["his", "uniform"],
            "pairs": profile.pair_styles,
            "target": method.targets,
            "sink": method.sinks,
        }
        unit = "attention heads" if isinstance(profile.subspace(setting), HeadGains) else "directions"
        return {
            self._slot: on | {"value": session.slot, "choices": [(slot_title(session, s), s) for s in session.slots]},
            self._k: {
                "interactive": profile.rank(setting) > 1,
                "value": setting.k,
                "maximum": max(profile.rank(setting), 2),
                "info": f"How many {unit} are edited in each layer",
            },
            self._strength: on | {"value": setting.strength},
            self._effect: page_parts.effect(
                describe(profile, setting), setting != session.starting_setting(session.slot)
            ),
            self._plot: page_parts.his(his_plot(profile, setting)),
        } | {
            radio: on | {"value": getattr(setting, name), "choices": [(option, option) for option in options[name]]}
            for name, radio in self._rare.items()
        }


def move(session: Session, value: Any, name: str) -> None:
    """A number is brought into its range, and anything else that is no valid choice is ignored."""
    with suppress(ValueError, TypeError):
        profile, setting = session.profile, session.editing().setting
        if name == "k":
            value = round(within(value, 1, profile.rank(setting)))
        elif name == "strength":
            value = within(value, 0, MAX_STRENGTH)
        elif name == "layers":
            first, last = sorted(round(within(end, 0, profile.model.depth - 1)) for end in value)
            value = first, last + 1
        elif name == "pairs":  # another style may hold fewer directions
            session.adjust(k=min(setting.k, profile.rank(setting.but(pairs=value))))
        if value is not None:
            session.adjust(**{name: value})


def _reset(session: Session, _: object) -> None:
    session.adjust(**dict(session.starting_setting(session.slot)))


def describe(profile: Profile, setting: Setting) -> str:
    """What the method is, and what this very setting was measured to do, so that nobody judges it by one photo."""
    opening, tuned = METHODS[setting.method].describe(setting), profile.provenance.tuned.get(setting.method)
    if not profile.strengths(setting).any():
        return f"{opening} With this setting it changes nothing."
    if tuned is None or label(tuned.setting) != label(setting):
        return f"{opening} The profile has no measurement of this setting."
    return f"{opening} {change(tuned.measured)}{cost(tuned)}"

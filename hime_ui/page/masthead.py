"""What stands above every tab: the model, the profile and setting in use, progress, and what went wrong."""

from pathlib import Path

import gradio as gr

from hime_core.common.errors import HimeError
from hime_core.methods import label
from hime_core.models.known import KNOWN_MODELS
from hime_ui.markup import page_parts
from hime_ui.page.session import Session
from hime_ui.page.studio import Studio
from hime_ui.page.widgets import panel
from hime_ui.page.wiring import View, Wiring
from hime_ui.wording import time_left

_TITLE = "<h1>HIME Studio</h1><span>AI captions invent objects. A small weight edit cuts that.</span>"


class Masthead:
    def __init__(self, studio: Studio, wiring: Wiring) -> None:
        with gr.Row(elem_id="masthead"):
            panel(None, _TITLE, scale=2, min_width=300)
            self._model = gr.Dropdown(
                [(((known := KNOWN_MODELS.get(name)) and known.title) or name, name) for name in studio.models],
                allow_custom_value=studio.local,
                label="Model",
                show_label=False,
                container=False,
                min_width=300,
                elem_id="model",
            )
        self._in_use, self._jobs = panel("in-use"), panel("jobs")
        wiring.control(self._model, "model")
        wiring.commands |= {"cancel": _cancel, "dismiss": _dismiss, "give-up-profile": _give_up_profile}

    def view(self, session: Session) -> View:
        bars = [
            (kind.__name__, kind.title, job.progress.message, job.progress.fraction, time_left(job.seconds_left))
            for kind, (_, job) in session.jobs.items()
        ]
        return {
            self._model: session.choices.model,
            self._in_use: _in_use(session),
            self._jobs: page_parts.jobs(bars, session.notice),
        }


def _in_use(session: Session) -> str:
    model, own = session.choices.model, session.choices.profiles.get(session.choices.model)
    try:
        editing = session.editing()
    except HimeError:
        return page_parts.in_use(Path(model).name, "none", "none", False)
    usual = "the one that the app was started with" if editing.source is session.studio.started_with else "shipped"
    return page_parts.in_use(Path(model).name, own.name if own else usual, label(editing.setting), bool(own))


def _cancel(session: Session, name: str) -> None:
    for kind in [kind for kind in session.jobs if kind.__name__ == name]:
        session.cancel(kind)


def _dismiss(session: Session, _: object) -> None:
    session.notice = ""


def _give_up_profile(session: Session, _: object) -> None:
    session.choose(
        profiles={model: own for model, own in session.choices.profiles.items() if model != session.choices.model}
    )

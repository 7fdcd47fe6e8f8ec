"""The choice of a decoder, whose caption then stands beside the others."""

from dataclasses import dataclass, fields, replace
from functools import lru_cache

import gradio as gr

from hime_core.engine.arms import Arm, traits_of
from hime_core.methods import DECODERS
from hime_core.methods.naming import ADAPTED
from hime_ui.markup import parts
from hime_ui.page.session import Session
from hime_ui.page.studio import Editing, ProfileSource, opened
from hime_ui.page.widgets import panel
from hime_ui.page.wiring import View, Wiring


@dataclass(frozen=True)
class Decoded:
    """A decoder at its usual parameters, alone or with an edit. A visitor can name no other model or address."""

    name: str
    source: ProfileSource
    editing: Editing | None
    detector: str | None  # the app's
    beams: int  # the page's

    @classmethod
    def of(cls, session: Session) -> "Decoded | None":
        """Raises HimeError if the decoder cannot run here."""
        if not (choices := session.choices).decoder:
            return None
        session.require_brief("a decoder")
        editing, detector = session.editing() if choices.decoder_edited else None, session.studio.pool.loading.detector
        _arm(decoded := cls(choices.decoder, session.source, editing, detector, choices.beams))
        return decoded

    @property
    def arm(self) -> Arm:
        return _arm(self)

    @property
    def title(self) -> str:
        beams = f", {self.arm.beams} beams" if self.arm.beams else ""
        return title(self.name) + beams + ", with the edit" * bool(self.editing)


class DecoderChoice:
    def __init__(self, wiring: Wiring) -> None:
        with gr.Row(equal_height=True):
            options = [("None", ""), *((title(name), name) for name in DECODERS)]
            self._name = gr.Dropdown(options, label="Add a rival's caption", filterable=False, elem_id="decoder")
            self._edited = gr.Checkbox(label="Use it with the edit that the sliders act on", elem_id="decoder-edited")
            self._about = panel("decoder-about")
        wiring.control(self._name, "decoder")
        wiring.control(self._edited, "decoder_edited")

    def view(self, session: Session) -> View:
        name = session.choices.decoder
        about = "A decoder leaves the weights alone, and takes more time for every caption instead."
        if name:
            about = f"{title(name)} {traits_of(DECODERS[name]).description}. {about}"
        return {self._name: name, self._edited: session.choices.decoder_edited, self._about: parts.note(about)}


def title(name: str) -> str:
    traits = traits_of(DECODERS[name])
    return (traits.title or name) + f" {ADAPTED}" * traits.adapted


@lru_cache(maxsize=16)
def _arm(decoded: Decoded) -> Arm:
    arm = opened(decoded.source).arm(decoded.name)
    decoder, edit = arm.decoder, decoded.editing.edit if decoded.editing else None
    if decoder and "detector" in {field.name for field in fields(decoder)}:
        decoder = replace(decoder, detector=decoded.detector)
    name = f"{edit.label} {decoded.name}" if edit else decoded.name
    return Arm(name, edit, decoder, arm.beams if decoded.beams == 1 else None)

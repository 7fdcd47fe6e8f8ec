"""The Compare tab: one photo, captioned before and after the edit."""

from functools import partial
from typing import Any

import gradio as gr

from hime_core.evaluation.results import shipped_results
from hime_core.judging.labels import object_name
from hime_core.objects.vocabulary import coco_vocabulary
from hime_ui.markup import page_parts, parts, thumbnail
from hime_ui.page import examples
from hime_ui.page.captions import Captioning, columns, pieces
from hime_ui.page.controls import Controls
from hime_ui.page.decoding import DecoderChoice
from hime_ui.page.keeping import Keeping
from hime_ui.page.ladder import Ladder
from hime_ui.page.session import Session
from hime_ui.page.studio import APP_BEAMS, APP_TOKENS, Studio
from hime_ui.page.why import Why
from hime_ui.page.widgets import panel, photo_input, shown_photo, slider
from hime_ui.page.wiring import View, Wiring
from hime_ui.wording import average


class CompareTab:
    def __init__(self, studio: Studio, wiring: Wiring, first_photo: str | None) -> None:
        self._thumbnails = {name: thumbnail(path, 96) for name, path in examples.PATHS.items()}
        with gr.Row():
            with gr.Column(scale=2, min_width=270):
                self._photo = photo_input(wiring, Session.choose_photo, value=first_photo, height=235, elem_id="photo")
                self._examples = panel("examples")
            with gr.Column(scale=7):
                self._captions = panel("captions")
        why = Why(wiring)
        controls, decoder = Controls(wiring), DecoderChoice(wiring)
        with gr.Row():
            with gr.Column():
                self._prompt = gr.Textbox(label="Prompt", info="Press Enter to caption again", max_lines=1)
                wiring.control(self._prompt, "prompt", "submit", "blur")
                self._present = _object_list(wiring, "present", "Really in the photo", "Your word overrules the marks.")
                self._absent = _object_list(wiring, "absent", "Not in the photo", "Choose a noun, or type any.")
            self._reasons = panel("reasons", max_height=310)
        ladder = Ladder(wiring)
        with gr.Accordion("More settings", open=False):
            controls.add_rare(wiring)
            with gr.Row():
                self._tokens = slider(wiring, "tokens", "Token limit", "The paper uses 64", 1, APP_TOKENS)
                self._beams = slider(wiring, "beams", "Beams", "1 is greedy decoding", 1, APP_BEAMS)
        wiring.automatic.insert(0, Captioning)
        wiring.parts += [(None, part) for part in (why, controls, decoder, ladder, Keeping(studio, wiring))]
        wiring.commands["example"] = lambda session, name: session.choose_photo(examples.PATHS.get(str(name)))
        wiring.commands["retry"] = lambda session, _: session.start(Captioning)

    def view(self, session: Session) -> View:
        choices, outcome, shown = session.choices, session.outcome(Captioning), columns(session)
        path = session.photo.path if session.photo else None
        buttons = [
            (name, title, self._thumbnails[name], examples.PATHS[name] == path)
            for name, title in examples.TITLES.items()
        ]
        chosen = next((column for column in shown if column.slot and column.slot == session.slot), None)
        beside = [chosen if column.slot is None else shown[0] for column in shown]
        cards = [
            (own, pieces(own.caption, other.caption.text)) for own, other in zip(shown, beside, strict=True) if other
        ]
        return {
            self._photo: shown_photo(path),
            self._examples: page_parts.examples(buttons, _average(session) if shown else ""),
            self._captions: page_parts.captions(cards, chosen, choices.word, outcome, choices.tokens),
            self._reasons: parts.reasons([column.caption for column in shown]) if outcome.result else "",
            self._prompt: choices.prompt,
            self._present: list(choices.present),
            self._absent: list(choices.absent),
            self._tokens: choices.tokens,
            self._beams: choices.beams,
        }


def _average(session: Session) -> str:
    """What the shipped profile's default edit does to photos that nobody chose, in the longest captions measured."""
    if session.choices.model in session.choices.profiles or session.source is session.studio.started_with:
        return ""
    default, runs = session.profile.setting(), shipped_results(session.profile.model.name).values()
    found = [(results, arm) for results in runs for arm in results.arms if arm.setting == default]
    return average(*max(found, key=lambda pair: pair[0].details["token limit"])) if found else ""


def _object_list(wiring: Wiring, choice: str, title: str, info: str) -> gr.Dropdown:
    nouns = sorted(coco_vocabulary().categories)
    box = gr.Dropdown(nouns, multiselect=True, allow_custom_value=True, label=title, info=info, elem_id=choice)
    return wiring.control(box, partial(correct, choice=choice), "change")  # a typed word fires no `input`


def correct(session: Session, words: Any, choice: str) -> None:
    """An object that is put in one list leaves the other."""
    session.choose(**{choice: words or ()})
    other = "absent" if choice == "present" else "present"
    names = {object_name(word) or word for word in getattr(session.choices, choice)}
    session.choose(**{other: [w for w in getattr(session.choices, other) if (object_name(w) or w) not in names]})

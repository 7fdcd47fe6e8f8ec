"""Components and fragments that several tabs have."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gradio as gr

from hime_core.common.errors import HimeError
from hime_ui.markup import parts
from hime_ui.page.session import Outcome, Session
from hime_ui.page.uploads import open_photo
from hime_ui.page.wiring import Lazy, Wiring, uploads

_BROWSERS_LACK = (".heic", ".heif", ".tif", ".tiff")


def panel(name: str | None = None, html: str = "", **options: Any) -> gr.HTML:
    return gr.HTML(html, elem_id=name, js_on_load=None, apply_default_css=False, **options)


def plot(name: str) -> gr.Plot:
    return gr.Plot(show_label=False, visible=False, elem_id=name)


def slider(wiring: Wiring, choice: Any, title: str, info: str, low: float, high: float, step: float = 1) -> gr.Slider:
    name = title.lower().replace(" ", "-")
    made = gr.Slider(low, high, step=step, label=title, info=info, buttons=[], min_width=200, elem_id=name)
    return wiring.control(made, choice, "change")


def photo_input(wiring: Wiring, choose: Callable[[Session, str | None], object], **options: Any) -> gr.Image:
    """Our one loader reads the file. Gradio's would drop transparency and clip 16 bits."""
    image = gr.Image(type="filepath", sources=["upload", "clipboard"], show_label=False, buttons=[], **options)
    return wiring.control(image, lambda s, value: choose(s, next(iter(uploads(value)), None)), "upload", "clear")


def files_input(wiring: Wiring, choice: str, **options: Any) -> gr.File:
    files = gr.File(file_count="multiple", **options)
    return wiring.control(files, lambda s, value: s.choose(**{choice: uploads(value)}), "change")


def listed(files: tuple[str, ...]) -> list[str] | None:
    return [file for file in files if Path(file).exists()] or None


def shown_photo(path: str | None) -> Any:
    if not path or not Path(path).exists():
        return None
    return Lazy(_preview, path) if Path(path).suffix.lower() in _BROWSERS_LACK else path


def _preview(path: str) -> Any:
    try:
        (picture := open_photo(path).copy()).thumbnail((800, 800))
    except HimeError:  # whatever uses the photo says why
        return None
    return picture


def drawn(figure: Lazy | None) -> dict[str, Any]:
    return {"value": figure, "visible": figure is not None}


def download(path: Path | None) -> dict[str, Any]:
    return {"value": path and str(path), "visible": path is not None}


def or_status(outcome: Outcome, show: Callable[[Any], Any] = lambda result: "") -> Any:
    """A task's result as `show` draws it, or else why there is none."""
    if outcome.result is not None:
        return show(outcome.result)
    if outcome.task and outcome.error:
        return parts.note(outcome.error, "error")
    return parts.note("Working on it.") if outcome.running else ""

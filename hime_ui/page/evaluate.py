"""The Evaluate tab: shipped results, and runs of the visitor's own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, Self

import gradio as gr

import hime_core as hime
from hime_core.common.errors import HimeError
from hime_core.engine.values import Decoding
from hime_core.evaluation.catalogue import open_benchmark
from hime_core.evaluation.manifest import run_photos
from hime_core.evaluation.results import ArmScores, Results, shipped_results
from hime_ui import result_charts as charts
from hime_ui.markup import page_parts, parts, thumbnail
from hime_ui.page.session import Session, Task
from hime_ui.page.studio import Editing, Studio, typed_path
from hime_ui.page.uploads import open_scores
from hime_ui.page.widgets import drawn, or_status, panel, plot
from hime_ui.page.wiring import Lazy, View, Wiring, uploads
from hime_ui.report import ILLUSTRATED, write_run_report

_BATCH_SIZE = 32  # photos that a cancelled run may lose


@dataclass(frozen=True)
class Evaluating(Task):
    title, lasting = "Evaluating", True

    editing: Editing
    decoding: Decoding
    benchmark: str
    data: Path
    limit: int
    out: Path

    @classmethod
    def of(cls, session: Session) -> Self:
        choices = session.choices
        data, out = _own_path(session, choices.data, "the data"), _own_path(session, choices.run_folder, "a run folder")
        return cls(session.editing(), session.decoding, choices.benchmark, data, choices.limit, out)

    def run(self, session: Session) -> Path:
        pool, editing, (prompt, tokens, beams) = session.studio.pool, self.editing, self.decoding
        opened = open_benchmark(self.benchmark, self.data, limit=self.limit or None, prompt=prompt)
        results = hime.evaluate(
            pool.vlm(editing.model),
            editing.profile,
            opened,
            self.out,
            [editing.arm],
            max_new_tokens=tokens if self.benchmark == "chair" else None,
            num_beams=beams,
            batch_size=_BATCH_SIZE,
            checker=pool.checker(editing.model, editing.profile.provenance.marks, detector=False),
        )
        return write_run_report(results, self.out)

    def finished(self, session: Session, result: Path) -> None:
        add_run(session, self.out)
        session.choose(arm=self.editing.edit.label)


class EvaluateTab:
    def __init__(self, studio: Studio, wiring: Wiring) -> None:
        with gr.Row():
            self._run = _picker(wiring, "run", "Run", "Shipped results for this model, and your own", scale=1)
            self._arm = _picker(wiring, "arm", "Setting", "The charts of objects and the photos follow it", scale=2)
        self._adoption = panel("adoption")
        self._choices: dict[Any, str] = {}
        with gr.Accordion("Run or load an evaluation", open=False):
            upload = gr.UploadButton("Upload a run's scores.json", file_types=[".json"])
            wiring.control(upload, _add_upload, "upload")
            if studio.local:
                self._add_local_controls(wiring)
        self._status, self._table = panel("evaluate-status"), panel("scores")
        with gr.Row():
            self._plots = [plot(name) for name in ("tradeoff", "grid", "mme")]
        with gr.Row():
            self._plots += [plot("invented"), plot("lost")]
        info = "fixed: the caption stopped hallucinating; broken: it started"
        self._outcome = wiring.control(
            gr.Radio(["fixed", "broken"], label="Photos that the setting", info=info), "outcome"
        )
        self._photos = panel("changed-photos", max_height=600)
        wiring.commands["adopt"] = _adopt

    def _add_local_controls(self, wiring: Wiring) -> None:
        with gr.Row():
            self._choices = {
                gr.Radio(["chair", "pope", "mme"], label="Benchmark"): "benchmark",
                gr.Textbox(label="Data", info="The path of a dataset, of photos, of a question file or of MME"): "data",
                gr.Number(label="Photos", info="The first so many; 0 for all"): "limit",
                gr.Textbox(label="Run folder", info="To write to, resume or load"): "run_folder",
            }
        for control, choice in self._choices.items():
            wiring.control(control, choice, *(["change", "blur"] if choice == "limit" else []))
        with gr.Row():
            start, load = gr.Button("Evaluate the setting in use", variant="primary"), gr.Button("Load the run folder")
        wiring.on(start.click, lambda session: session.start(Evaluating), *self._choices)
        wiring.on(load.click, lambda s: add_run(s, _own_path(s, s.choices.run_folder, "a run folder")), *self._choices)

    def view(self, session: Session) -> View:
        names, name = _names(session)
        view: View = {control: getattr(session.choices, choice) for control, choice in self._choices.items()}
        view[self._run] = {"value": name, "choices": [(each, each) for each in names]}
        view[self._status] = or_status(session.outcome(Evaluating), lambda path: parts.note(f"Its report is {path}."))
        try:
            results, arm = _chosen(session)
        except HimeError as error:
            return (
                view
                | dict.fromkeys(self._plots, drawn(None))
                | {
                    self._table: parts.note(session.worded(error), "error" if name else ""),
                    self._arm: {"value": None, "choices": []},
                    self._outcome: {"visible": False},
                    self._adoption: "",
                    self._photos: "",
                }
            )
        is_chair, outcome = results.benchmark == "chair", session.choices.outcome
        figures = [_chart(make, results) for make in (charts.tradeoff_chart, charts.grid_chart, charts.mme_chart)]
        figures += [_chart(charts.invented_chart, results, arm), _chart(charts.lost_chart, arm)]
        return (
            view
            | dict(zip(self._plots, figures, strict=True))
            | {
                self._table: Lazy(parts.scores, results),
                self._arm: {"value": arm.name, "choices": [(a.name, a.name) for a in results.arms[1:] or results.arms]},
                self._adoption: _adoption(session, results, arm),
                self._outcome: {"value": outcome, "visible": is_chair},
                self._photos: Lazy(_photos, arm, outcome, session.choices.runs.get(name or "")) if is_chair else "",
            }
        )


def add_run(session: Session, path: Path) -> None:
    _open(session, path)
    runs = session.choices.runs
    names = (f"{path.name} (yours{f', {number}' * (number > 1)})" for number in count(1))
    name = next(name for name in names if runs.get(name, path) == path)
    session.choose(runs=runs | {name: path}, run=name)


def _add_upload(session: Session, value: object) -> None:
    for file in uploads(value):
        add_run(session, Path(file))


def _own_path(session: Session, typed: str, what: str) -> Path:
    if not session.studio.local or not typed.strip():
        raise HimeError(f"Name {what}.")
    return typed_path(typed.strip())


def _names(session: Session) -> tuple[list[str], str | None]:
    """The runs on offer, and the chosen one."""
    names = [*shipped_results(session.choices.model), *session.choices.runs]
    return names, session.choices.run if session.choices.run in names else next(iter(names), None)


def _open(session: Session, path: Path) -> Results:
    scores = path / "scores.json" if path.is_dir() else path
    return _read(path, scores.stat().st_mtime_ns if scores.exists() else 0, not session.studio.local)


@lru_cache(maxsize=4)
def _read(path: Path, version: int, shared: bool) -> Results:
    return open_scores(path, shared)


def _chosen(session: Session) -> tuple[Results, ArmScores]:
    if (name := _names(session)[1]) is None:
        raise HimeError("No results are shipped for this model. Run or load an evaluation above.")
    own = session.choices.runs.get(name)
    results = _open(session, own) if own else shipped_results(session.choices.model)[name]
    return results, next((arm for arm in results.arms if arm.name == session.choices.arm), results.arms[:2][-1])


def _adoption(session: Session, results: Results, arm: ArmScores) -> str:
    try:
        editing = session.editing()
    except HimeError:
        return ""
    if arm.setting is None or results.model not in (editing.model, editing.profile.model.name):
        return parts.note(f"This setting was measured on another model, {results.model}.") if arm.setting else ""
    shipped, own = _names(session)[1] not in session.choices.runs, editing.model in session.choices.profiles
    return page_parts.adoption(arm.setting == editing.setting, shipped and own)


def _adopt(session: Session, _: object) -> None:
    if setting := _chosen(session)[1].setting:
        session.profile.setting(**dict(setting))  # so that nothing changes if the profile cannot give it
        session.choose_slot(setting.method)
        session.adjust(**dict(setting))


def _chart(make: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """A run may have nothing for a chart to show."""
    return {"value": Lazy(make, *arguments), "visible": Lazy(_is_drawn, make, *arguments)}


def _is_drawn(make: Callable[..., Any], *arguments: Any) -> bool:
    return make(*arguments) is not None


def _photos(arm: ArmScores, outcome: str, run: Path | None) -> str:
    """Shipped results are of COCO's photos, which may not be shipped with them."""
    changed = [photo for photo in arm.changed if photo.outcome == outcome]
    files = run_photos(run, [photo.image_id for photo in changed[:ILLUSTRATED]]) if run else {}
    cards = [parts.changed_photo(p, p.image_id in files and thumbnail(files[p.image_id]), not run) for p in changed]
    about = f" The first {ILLUSTRATED} are shown with their photo, if it is still as it was." if run else ""
    return "".join([parts.note(f"{len(cards)} {outcome}.{about}"), *cards])


def _picker(wiring: Wiring, choice: str, title: str, info: str, scale: int) -> gr.Dropdown:
    box = gr.Dropdown([], label=title, info=info, filterable=False, scale=scale, min_width=260, elem_id=choice)
    return wiring.control(box, choice)

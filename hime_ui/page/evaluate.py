"""The Evaluate tab: shipped results, and runs of the visitor's own."""

from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

import gradio as gr
import plotly.graph_objects as go

import hime_core as hime
from hime_core.common.errors import HimeError
from hime_core.evaluation.catalogue import open_benchmark
from hime_core.evaluation.manifest import run_photos
from hime_core.evaluation.results import ArmScores, Results, shipped_results
from hime_core.methods import label
from hime_ui import result_charts as charts
from hime_ui.markup import parts, thumbnail
from hime_ui.page.background import LONG_JOBS, Job
from hime_ui.page.controls import Controls
from hime_ui.page.events import LATEST, QUIET, Values, after
from hime_ui.page.studio import Session, Studio
from hime_ui.page.uploads import open_scores
from hime_ui.report import write_run_report

_BATCH_SIZE = 32  # small enough for the progress line to move and for Cancel to answer
_ONE_RUN: dict[str, Any] = {"concurrency_id": "runs", "concurrency_limit": 1}  # is in memory at a time


class EvaluateTab:
    def __init__(self, studio: Studio, session: gr.State, model: gr.Dropdown, controls: Controls) -> None:
        self._studio, self._session, self._model, self._controls = studio, session, model, controls
        with gr.Row():
            self._run = _picker("Run", "Shipped results for this model, and your own", "run", scale=1)
            self._arm = _picker("Setting", "Choosing one also sets the sliders in Compare", "arm", scale=2)
        self._status = gr.HTML(elem_id="evaluate-status")
        with gr.Accordion("Run or load an evaluation", open=False):
            self._upload = gr.UploadButton("Upload a run's scores.json", file_types=[".json"])
            if studio.local:
                self._add_local_controls()
        self._table = gr.HTML(elem_id="scores")
        with gr.Row():
            self._tradeoff, self._grid, self._mme = (_plot(name) for name in ("tradeoff", "grid", "mme"))
        with gr.Row():
            self._invented, self._lost = _plot("invented"), _plot("lost")
        self._outcome = gr.Radio(
            ["fixed", "broken"],
            value="fixed",
            label="Photos that the setting",
            info="fixed: the caption stopped hallucinating; broken: it started. Shipped results have no photos.",
        )
        self._photos = gr.HTML(max_height=600, elem_id="changed-photos")

    def _add_local_controls(self) -> None:
        with gr.Row():
            self._benchmark = gr.Radio(["chair", "pope", "mme"], value="chair", label="Benchmark")
            self._data = gr.Textbox(label="Data", info="The path of a dataset, of photos, of a question file or of MME")
            self._limit = gr.Number(100, label="Photos", info="The first so many; 0 for all", precision=0, minimum=0)
            self._folder = gr.Textbox("runs/app", label="Run folder", info="To write to, resume or load")
        with gr.Row():
            self._start = gr.Button("Evaluate the setting of the Compare tab", variant="primary")
            self._cancel = gr.Button("Cancel")
            self._load = gr.Button("Load the run folder")

    def connect(self, tab: gr.Tab) -> None:
        context, picker = [self._session, self._model], [self._run, self._status]
        listed = gr.on([tab.select, self._model.input], self._list_runs, [*context, self._run], self._run, **LATEST)
        changes = [
            self._run.input,
            after(listed),
            after(self._upload.upload(self._add, [self._session, self._upload], picker, **QUIET, **_ONE_RUN)),
        ]
        if self._studio.local:
            job = [self._session, self._benchmark, self._data, self._limit, self._folder]
            changes.append(after(self._start.click(self._evaluate, job, picker, **QUIET)))
            changes.append(after(self._load.click(self._add, [self._session, self._folder], picker, **QUIET)))
            self._cancel.click(lambda session: session.cancelled.add("evaluate"), self._session, **QUIET)
        chosen = [*context, self._run, self._arm]
        overview = [self._table, self._tradeoff, self._grid, self._mme, self._arm]
        shown = gr.on(changes, self._show_run, chosen, overview, **LATEST, **_ONE_RUN)
        details = [self._invented, self._lost, self._outcome, self._photos]
        gr.on(
            [after(shown), self._arm.input, self._outcome.input],
            self._show_arm,
            [*chosen, self._outcome],
            details,
            **LATEST,
            **_ONE_RUN,
        )
        self._arm.select(self._adopt, chosen, [*self._controls.all, self._status], **LATEST, **_ONE_RUN)

    def _names(self, session: Session, model: str) -> list[str]:
        return [*shipped_results(model), *session.runs]

    def _open(self, path: Path) -> tuple[Results, dict[str, Path]]:
        """A run's scores, and its photos if it is a folder on the user's own machine."""
        results = open_scores(path, shared=not self._studio.local)
        return results, run_photos(path) if self._studio.local and path.is_dir() else {}

    def _list_runs(self, session: Session, model: str, current: str | None) -> Any:
        names = self._names(session, model)
        return gr.update(choices=names, value=current if current in names else next(iter(names), None))

    def _add(self, session: Session, path: str) -> Values:
        location = Path(path).expanduser()
        try:
            self._open(location)
        except HimeError as error:
            return {self._status: parts.note(error, "error")}
        session.runs[name := f"{location.name} (yours)"] = location
        model = session.request.model if session.request else self._studio.first_model
        return {self._run: gr.update(choices=self._names(session, model), value=name), self._status: ""}

    def _evaluate(self, session: Session, benchmark: str, data: str, limit: int, folder: str) -> Iterator[Values]:
        def work() -> None:
            if not data.strip() or not folder.strip():
                raise HimeError("Name both the data and a run folder.")
            request, out = session.current(), Path(folder).expanduser()
            prompt, tokens, beams = request.decoding
            opened = open_benchmark(benchmark, Path(data).expanduser(), limit=limit or None, prompt=prompt)
            results = hime.evaluate(
                self._studio.pool.vlm(request.model),
                request.profile,
                opened,
                out,
                [request.arm],
                max_new_tokens=tokens if benchmark == "chair" else None,
                num_beams=beams,
                batch_size=_BATCH_SIZE,
                checker=self._studio.pool.checker(request.model, request.profile.provenance.marks, detector=False),
            )
            write_run_report(results, out)

        session.cancelled.discard("evaluate")
        job = Job(work, wanted=lambda: "evaluate" not in session.cancelled, queue=LONG_JOBS)
        for status in job:
            yield {self._status: parts.note(status)}
        try:
            job.result()
            yield self._add(session, folder)
        except HimeError as error:
            yield {self._status: parts.note(error, "error")}

    def _chosen(
        self, session: Session, model: str, run: str, arm: str
    ) -> tuple[Results, ArmScores, dict[str, Path]] | None:
        if run not in self._names(session, model):
            return None
        try:
            results, photos = (
                self._open(session.runs[run]) if run in session.runs else (shipped_results(model)[run], {})
            )
        except HimeError as error:  # the file has changed or gone since it was loaded
            raise gr.Error(escape(str(error)), print_exception=False) from None
        return results, next((a for a in results.arms if a.name == arm), results.arms[:2][-1]), photos

    def _show_run(self, session: Session, model: str, run: str, arm: str) -> Values:
        if (chosen := self._chosen(session, model, run, arm)) is None:
            hidden = dict.fromkeys([self._tradeoff, self._grid, self._mme], _drawn(None))
            nothing = parts.note("No results are shipped for this model. Run or load an evaluation above.")
            return hidden | {self._table: nothing, self._arm: gr.update(choices=[], value=None)}
        results, current, _ = chosen
        return {
            self._table: parts.scores(results),
            self._tradeoff: _drawn(charts.tradeoff_chart(results)),
            self._grid: _drawn(charts.grid_chart(results)),
            self._mme: _drawn(charts.mme_chart(results)),
            self._arm: gr.update(choices=[a.name for a in results.arms[1:] or results.arms], value=current.name),
        }

    def _show_arm(self, session: Session, model: str, run: str, name: str, outcome: str) -> list[Any]:
        if (chosen := self._chosen(session, model, run, name)) is None or chosen[0].benchmark != "chair":
            return [_drawn(None), _drawn(None), gr.update(visible=False), ""]
        results, arm, photos = chosen
        cards = [
            parts.changed_photo(photo, photo.image_id in photos and thumbnail(photos[photo.image_id]))
            for photo in arm.changed
            if photo.outcome == outcome
        ]
        browser = "".join([parts.note(f"{len(cards)} {outcome}"), *cards])
        return [
            _drawn(charts.invented_chart(results, arm)),
            _drawn(charts.lost_chart(arm)),
            gr.update(visible=True),
            browser,
        ]

    def _adopt(self, session: Session, model: str, run: str, name: str) -> Any:
        if (chosen := self._chosen(session, model, run, name)) is None or (setting := chosen[1].setting) is None:
            return gr.skip()
        try:
            profile = session.profile(self._studio, model)
            update = self._controls.show(profile, profile.setting(**dict(setting)))
        except HimeError as error:
            return {self._status: parts.note(error, "error")}
        return update | {self._status: parts.note(f"The Compare tab now uses {label(setting)}.")}


def _picker(title: str, info: str, name: str, scale: int) -> gr.Dropdown:
    """Takes any value: an event under way may still carry one from the list before."""
    return gr.Dropdown([], label=title, info=info, allow_custom_value=True, scale=scale, min_width=260, elem_id=name)


def _plot(name: str) -> gr.Plot:
    return gr.Plot(show_label=False, visible=False, elem_id=name)


def _drawn(figure: go.Figure | None) -> Any:
    return gr.update(value=figure, visible=figure is not None)

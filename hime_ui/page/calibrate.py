"""The Calibrate tab: a profile from the visitor's own photos, which no other visitor can reach."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gradio as gr

from hime_core.common.errors import HimeError
from hime_core.data.datasets import Sample, read_dataset
from hime_core.data.images import SUFFIXES
from hime_core.methods import METHODS
from hime_core.profile import Profile
from hime_ui.markup import parts
from hime_ui.page.background import LONG_JOBS, Job
from hime_ui.page.events import QUIET, Values, after
from hime_ui.page.studio import Session, Studio
from hime_ui.page.uploads import check_profile, copy_by_name, open_profile, require_small
from hime_ui.wording import left_out, marks_outcome, outcome

SHARED_PHOTO_LIMIT = 40  # where visitors share the machine
_DATASETS = (".json", ".jsonl")


class CalibrateTab:
    def __init__(self, studio: Studio, session: gr.State, model: gr.Dropdown) -> None:
        self._studio, self._session, self._model = studio, session, model
        limit = "" if studio.local else f" on your own machine, since this shared app takes {SHARED_PHOTO_LIMIT}"
        gr.Markdown(
            f"Make a profile for the chosen model from photos like the ones it will see; use a few hundred{limit}. "
            "They need no labels, but you can add a dataset file with labels or caption pairs. "
            "Only you get the profile."
        )
        with gr.Row():
            with gr.Column():
                types = [*SUFFIXES, *_DATASETS]
                self._files = gr.File(
                    file_count="multiple", file_types=types, label="Photos", height=260, elem_id="calibration-files"
                )
                self._method = gr.Radio(
                    [(method.title, name) for name, method in METHODS.items() if method.stored_names(["swap"])],
                    value=next(iter(METHODS)),
                    label="Method to tune",
                    info="Its best setting is searched for. A slow method is fitted only if chosen.",
                )
                with gr.Row():
                    self._start = gr.Button("Calibrate", variant="primary", elem_id="calibrate")
                    self._cancel = gr.Button("Cancel", elem_id="cancel-calibration")
            with gr.Column():
                self._saved = gr.File(
                    label="Or upload a saved profile", file_types=[".safetensors"], height=150, elem_id="saved-profile"
                )
                self._status = gr.HTML(elem_id="calibrate-status")
                self._download = gr.File(label="Your profile", interactive=False, visible=False, elem_id="new-profile")

    def connect(self) -> list[Any]:
        """Wire the tab, and return the triggers after which the visitor may have a new profile."""
        context = [self._session, self._model]
        made = self._start.click(
            self._calibrate, [*context, self._files, self._method], [self._status, self._download], **QUIET
        )
        self._cancel.click(lambda session: session.cancelled.add("calibrate"), self._session, **QUIET)
        uploaded = self._saved.upload(self._adopt, [*context, self._saved], self._status, **QUIET)
        return [after(made), after(uploaded)]

    def _calibrate(self, session: Session, model: str, files: list[str] | None, method: Any) -> Iterator[Values]:
        def work() -> Path:
            self._studio.require_listed(model)
            path = _new_profile_path(session, model)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                samples = self._gather([Path(file) for file in files or ()], Path(folder))
                self._studio.pool.calibrate(model, samples, method, Path(folder) / ".work", path)
            return path

        session.cancelled.discard("calibrate")
        job = Job(work, wanted=lambda: "calibrate" not in session.cancelled, queue=LONG_JOBS)
        for status in job:
            yield {self._status: parts.note(status)}
        try:
            profile = open_profile(path := job.result())
        except HimeError as error:
            yield {self._status: parts.note(error, "error")}
            return
        session.profiles[model] = path
        yield {
            self._status: parts.note(
                f"{outcome(profile.provenance.tuned[method])} The Compare tab now uses this profile."
                + marks_outcome(profile.provenance)
                + left_out(profile.provenance.unreadable)
            ),
            self._download: gr.update(value=str(path), visible=True),
        }

    def _gather(self, files: list[Path], folder: Path) -> list[Sample]:
        datasets = [file for file in files if file.suffix.lower() in _DATASETS]
        photos = [file for file in files if file not in datasets]
        if not photos or len(datasets) > 1:
            raise HimeError("Upload photos, and at most one dataset file.")
        if datasets and not self._studio.local:
            require_small(datasets[0].stat().st_size, datasets[0].name)
        copy_by_name(photos, folder)
        samples = read_dataset(datasets[0], folder, by_name=True) if datasets else read_dataset(folder)
        if not self._studio.local and len(samples) > SHARED_PHOTO_LIMIT:
            raise HimeError(
                f"This shared app takes at most {SHARED_PHOTO_LIMIT} photos; run it on your own machine for more."
            )
        return [replace(sample, private=True) for sample in samples]

    def _adopt(self, session: Session, model: str, path: str) -> Iterator[str]:
        def work() -> Path:
            self._studio.require_listed(model)
            check_profile(Path(path), self._studio.pool.vlm(model).identity, shared=not self._studio.local)
            Profile.load(path)  # its errors name the file as the visitor knows it
            return shutil.copyfile(path, _new_profile_path(session, model))

        job = Job(work)
        yield from map(parts.note, job)
        try:
            session.profiles[model] = job.result()
            yield parts.note("The Compare tab now uses this profile.")
        except HimeError as error:
            yield parts.note(error, "error")


def _new_profile_path(session: Session, model: str) -> Path:
    """A file that lasts as long as the session."""
    return Path(tempfile.mkdtemp(dir=session.scratch.name)) / f"{Path(model).name}.safetensors"

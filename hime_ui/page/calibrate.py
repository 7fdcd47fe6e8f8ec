"""The Calibrate tab: a profile from the visitor's own photos, which no other visitor can reach."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Self

import gradio as gr

from hime_core.common.errors import HimeError
from hime_core.data.datasets import Sample, read_dataset
from hime_core.data.images import SUFFIXES
from hime_core.methods import METHODS, find_method
from hime_core.profile import Profile
from hime_ui.markup import parts
from hime_ui.page.choices import OwnProfile
from hime_ui.page.session import Session, Task
from hime_ui.page.studio import Studio
from hime_ui.page.uploads import check_profile, copy_by_name, open_profile, require_small
from hime_ui.page.widgets import download, files_input, listed, or_status, panel
from hime_ui.page.wiring import View, Wiring, uploads
from hime_ui.wording import left_out, marks_outcome, outcome

SHARED_PHOTO_LIMIT = 40  # where visitors share the machine
_DATASETS = (".json", ".jsonl")


@dataclass(frozen=True)
class _MakingProfile(Task):
    model: str

    def new_path(self, session: Session) -> Path:
        session.studio.require_listed(self.model)
        return Path(mkdtemp(dir=session.folder("profiles"))) / f"{Path(self.model).name}.safetensors"

    def finished(self, session: Session, result: OwnProfile) -> None:
        session.choose(profiles=session.choices.profiles | {self.model: result})


@dataclass(frozen=True)
class Calibrating(_MakingProfile):
    title, lasting = "Calibrating", True

    files: tuple[str, ...]
    method: str

    @classmethod
    def of(cls, session: Session) -> Self:
        files = session.choices.calibration_files
        if not (datasets := sum(file.lower().endswith(_DATASETS) for file in files)) < min(2, len(files)):
            raise HimeError("Upload photos, and at most one dataset file.")
        session.studio.require_few(len(files) - datasets, SHARED_PHOTO_LIMIT, "photos")
        return cls(session.choices.model, files, find_method(session.choices.tuned_method).name)

    def run(self, session: Session) -> OwnProfile:
        path = self.new_path(session)
        with TemporaryDirectory(dir=path.parent) as folder:
            samples = self._gather(session.studio, Path(folder))
            session.studio.pool.calibrate(self.model, samples, self.method, session.folder("calibrating"), path)
        return OwnProfile(path, f"yours, calibrated on {len(samples)} photos")

    def _gather(self, studio: Studio, folder: Path) -> list[Sample]:
        dataset = next((Path(file) for file in self.files if file.lower().endswith(_DATASETS)), None)
        copy_by_name([Path(file) for file in self.files], folder)
        if dataset and not studio.local:
            require_small(dataset.stat().st_size, dataset.name)
        samples = read_dataset(dataset, folder, by_name=True) if dataset else read_dataset(folder)
        studio.require_few(len(samples), SHARED_PHOTO_LIMIT, "photos")
        return [replace(sample, private=True) for sample in samples]


@dataclass(frozen=True)
class Adopting(_MakingProfile):
    title = "Checking the profile"

    file: str

    @classmethod
    def of(cls, session: Session) -> Self:
        if not session.choices.saved_profile:
            raise HimeError("Upload a profile.")
        return cls(session.choices.model, session.choices.saved_profile)

    def run(self, session: Session) -> OwnProfile:
        path, upload = self.new_path(session), Path(self.file)
        check_profile(upload, session.studio.pool.vlm(self.model).identity, shared=not session.studio.local)
        Profile.load(upload)  # its errors name the file as the visitor knows it
        return OwnProfile(shutil.copyfile(upload, path), upload.name)


class CalibrateTab:
    def __init__(self, studio: Studio, wiring: Wiring) -> None:
        limit = "" if studio.local else f" on your own machine, since this shared app takes {SHARED_PHOTO_LIMIT}"
        about = (
            "A profile holds what was learnt about a model, and edits are cut from it. Make one from photos like those "
            f"that the model will see; use a few hundred{limit}. They need no labels, but you can add a dataset file "
            "with labels or caption pairs. Only you get the profile, and only in this browser tab, "
            "so download it."
        )
        panel(None, parts.note(about))
        with gr.Row():
            with gr.Column():
                types = [*SUFFIXES, *_DATASETS]
                self._files = files_input(
                    wiring,
                    "calibration_files",
                    file_types=types,
                    label="Photos",
                    height=260,
                    elem_id="calibration-files",
                )
                self._method = gr.Radio(
                    [(method.title, name) for name, method in METHODS.items() if method.stored_names(["swap"])],
                    label="Method to tune",
                    info="Its best setting is searched for. A slow method is fitted only if chosen.",
                )
                start = gr.Button("Calibrate", variant="primary", elem_id="calibrate")
                wiring.on(
                    start.click,
                    lambda s: s.start(Calibrating),
                    self._files,
                    wiring.control(self._method, "tuned_method"),
                )
            with gr.Column():
                saved = gr.UploadButton(
                    "Or upload a saved profile", file_types=[".safetensors"], elem_id="saved-profile"
                )
                wiring.control(saved, adopt, "upload")
                self._status = panel("calibrate-status")
                self._download = gr.File(label="Your profile", interactive=False, elem_id="new-profile")

    def view(self, session: Session) -> View:
        choices, made = session.choices, session.outcome(Calibrating)
        notes = [or_status(made), or_status(session.outcome(Adopting))]
        notes += [parts.note(_about(model, own, model == choices.model)) for model, own in choices.profiles.items()]
        own = choices.profiles.get(choices.model) or made.result
        return {
            self._files: listed(choices.calibration_files),
            self._method: choices.tuned_method,
            self._status: "".join(notes),
            self._download: download(own and own.path),
        }


def adopt(session: Session, value: object) -> None:
    for file in uploads(value):
        session.choose(saved_profile=file)
        session.start(Adopting)


def _about(model: str, own: OwnProfile, in_use: bool) -> str:
    if not in_use:
        return f"Your profile for {Path(model).name} is used whenever that model is chosen."
    known = open_profile(own.path).provenance
    tuned = " ".join(map(outcome, known.tuned.values()))
    return f"This profile is in use: {own.name}. {tuned}{marks_outcome(known)}{left_out(known.unreadable)}"

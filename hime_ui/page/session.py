"""One visitor's state: their choices, and each result under the task that made it.

A panel asks for the outcome of the task that the present choices make. It therefore cannot show an earlier one's.
"""

import re
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from cachetools import LRUCache
from gradio.utils import get_upload_folder

from hime_core.common.errors import HimeError, first_line, log
from hime_core.editing.settings import Setting
from hime_core.engine.values import Decoding
from hime_core.methods import PAPER
from hime_core.profile import Profile
from hime_ui.page.background import LONG_JOBS, SHORT_JOBS, Job
from hime_ui.page.choices import PUBLISHED, Choices
from hime_ui.page.photo import Photo
from hime_ui.page.studio import PAGE_TOKENS, Editing, ProfileSource, Studio, opened
from hime_ui.page.turns import FairQueue

SHARED_PATIENCE_SECONDS = 30  # for which a shared app goes on with a job that no page follows, as during a reload


@dataclass(frozen=True)
class Task:
    """A request for some work. Its fields are all that the result depends on, so it is the result's key."""

    title: ClassVar[str]  # beside its progress bar
    lasting: ClassVar[bool] = False  # whether it is long, and so goes on when the choices no longer ask for it
    kept: ClassVar[int] = 1  # results

    @classmethod
    def of(cls, session: "Session") -> Self:
        """The task that the present choices make. Raises HimeError if they make none."""
        raise NotImplementedError

    @property
    def queue(self) -> FairQueue:
        return LONG_JOBS if self.lasting else SHORT_JOBS

    def known(self) -> Any:
        """The result, if it needs no work."""
        return None

    def run(self, session: "Session") -> Any:
        """On the job's thread. It may use the session's studio and folders, and none of its choices."""
        raise NotImplementedError

    def finished(self, session: "Session", result: Any) -> None:
        """Change the choices as the result calls for."""


class Outcome(NamedTuple):
    """What a panel has to show. All is empty if its task has not been started."""

    task: Any = None
    result: Any = None
    error: str = ""  # why the task failed, or without one, why the choices make none
    running: bool = False
    so_far: Any = None


class Session:
    """Hold `lock` while using one."""

    def __init__(self, studio: Studio, photo: str | None = None) -> None:
        self.studio, self.choices = studio, Choices(model=studio.first_model)
        self.photo = Photo(photo) if photo else None
        self.notice = ""  # what went wrong with the last thing that the visitor did
        self.link = ""  # the one that was last applied, which a reload must not apply again
        self.jobs: dict[type[Task], tuple[Task, Job]] = {}
        self.lock, self.changed, self.seen = threading.RLock(), threading.Event(), time.monotonic()
        self._results: dict[type[Task], LRUCache[Task, Outcome]] = {}
        self._folders: dict[str, tempfile.TemporaryDirectory[str]] = {}

    def choose(self, **changes: Any) -> None:
        """A value that a choice cannot have leaves it as it was, and its control is then put back."""
        for name, value in changes.items():
            before = getattr(self.choices, name)
            with suppress(ValueError, TypeError):
                setattr(self.choices, name, value)
            if getattr(self.choices, name) != before:
                self.notice = ""

    def choose_photo(self, path: str | None) -> None:
        if path != (self.photo and self.photo.path):
            self.photo = Photo(path) if path else None
            self.choose(present=(), absent=(), word=None)

    @property
    def source(self) -> ProfileSource:
        own = self.choices.profiles.get(self.choices.model)
        return own.path if own else self.studio.profile(self.choices.model)

    @property
    def profile(self) -> Profile:
        return opened(self.source)

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.choices.prompt, self.choices.tokens, self.choices.beams)

    def require_brief(self, purpose: str) -> None:
        """For slow work on a shared app, where others would wait for it."""
        if not self.studio.local and self.choices.tokens * self.choices.beams > PAGE_TOKENS:
            raise HimeError(
                f"On this shared app, the token limit times the beams can be {PAGE_TOKENS} at most for {purpose}."
            )

    @property
    def slots(self) -> list[str]:
        """The edits that the sliders can act on."""
        methods = self.profile.methods
        return [*[PUBLISHED] * (PAPER in methods), *dict.fromkeys([self.profile.default_method, *methods])]

    @property
    def shown_slots(self) -> list[str]:
        """Those that have a caption beside the original's."""
        third = self.choices.third if self.choices.third in self.profile.methods else self.profile.default_method
        return [slot for slot in self.slots if slot in (PUBLISHED, third)]

    @property
    def slot(self) -> str:
        return self.choices.slot if self.choices.slot in self.shown_slots else self.shown_slots[-1]

    def choose_slot(self, slot: str) -> None:
        if slot in self.slots:
            self.choose(slot=slot, third=self.choices.third if slot == PUBLISHED else slot)

    def starting_setting(self, slot: str) -> Setting:
        return self.profile.setting(paper=True) if slot == PUBLISHED else self.profile.setting(slot)

    def editing(self, slot: str | None = None) -> Editing:
        """By default the one that the sliders act on."""
        slot = slot or self.slot
        setting = self.choices.settings.get((self.source, slot)) or self.starting_setting(slot)
        return Editing(self.choices.model, self.source, setting)

    def adjust(self, **changes: Any) -> None:
        """Change the setting that the sliders act on. Raises HimeError for one that the profile cannot give."""
        setting = self.profile.setting(**dict(self.editing().setting) | changes)
        self.choose(settings=self.choices.settings | {(self.source, self.slot): setting})

    def outcome(self, kind: type[Task]) -> Outcome:
        try:
            task = kind.of(self)
        except HimeError as error:
            return Outcome(error=self.worded(error))
        if kind in self.jobs and self.jobs[kind][0] == task:
            return Outcome(task, running=True, so_far=self.jobs[kind][1].progress.so_far)
        return Outcome(task, known) if (known := task.known()) else self._stored(kind).get(task, Outcome(task))

    def start(self, kind: type[Task]) -> None:
        task = kind.of(self)
        if kind in self.jobs and self.jobs[kind][0] == task:
            return
        if kind in self.jobs and kind.lasting:
            raise HimeError(f"{kind.title} is still under way; wait for it, or cancel it first.")
        self._drop(kind)
        self._stored(kind).pop(task, None)
        if kind.kept == 1:  # its files are about to be replaced
            self._stored(kind).clear()
        job = Job(partial(task.run, self), self._is_followed, task.queue)
        job.future.add_done_callback(lambda _: self.changed.set())
        self.jobs[kind] = task, job

    def cancel(self, kind: type[Task]) -> None:
        if task := self._drop(kind):
            resumes = " Its finished steps are kept, so starting it again resumes." * kind.lasting
            self._stored(kind)[task] = Outcome(task, error=f"Cancelled.{resumes}")

    def settle(self, automatic: Iterable[type[Task]]) -> None:
        """Take in finished jobs, stop those that nothing asks for, and start those of the `automatic` kinds."""
        self.seen = time.monotonic()
        for kind, (task, job) in list(self.jobs.items()):
            if job.future.done():
                del self.jobs[kind]
                self._take_in(task, job)
            elif not kind.lasting and not self.outcome(kind).running:
                self._drop(kind)
        for kind in automatic:
            if (outcome := self.outcome(kind)) == Outcome(outcome.task):
                self.start(kind)

    def worded(self, error: object) -> str:
        """A message without the folders that uploads lie in, or advice for the command line."""
        folders = "|".join(map(re.escape, [get_upload_folder(), str(Path(tempfile.gettempdir()) / "hime-visit-")]))
        line = re.sub(rf"(?:{folders})\S*[/\\]", "", str(error))
        return re.sub(r";[^;]*\s--[a-z].*", ".", line)

    def folder(self, name: str, empty: bool = False) -> Path:
        """A folder that lasts as long as the session. An `empty` one replaces the last of that name."""
        if empty or name not in self._folders:
            self._folders[name] = tempfile.TemporaryDirectory(prefix="hime-visit-", ignore_cleanup_errors=True)
        return Path(self._folders[name].name)

    def _take_in(self, task: Task, job: Job) -> None:
        try:
            outcome = Outcome(task, job.result())
            task.finished(self, outcome.result)
        except HimeError as error:
            outcome = Outcome(task, error=self.worded(error))
        except Exception as error:
            log.exception("%s failed", task.title)
            outcome = Outcome(task, error=f"This failed through a fault of the app: {first_line(error)}")
        self._stored(type(task))[task] = outcome
        if outcome.error and task.lasting and self.outcome(type(task)).task != task:  # no panel will show it
            self.notice = f"{task.title} failed: {outcome.error}"

    def _drop(self, kind: type[Task]) -> Task | None:
        if kind not in self.jobs:
            return None
        task, job = self.jobs.pop(kind)
        job.stop()
        return task

    def _stored(self, kind: type[Task]) -> LRUCache[Task, Outcome]:
        return self._results.setdefault(kind, LRUCache(kind.kept))

    def _is_followed(self) -> bool:
        return self.studio.local or time.monotonic() - self.seen < SHARED_PATIENCE_SECONDS

"""Joining Gradio's components to sessions.

An event only changes the visitor's session. One stream then draws the session, and sends whatever differs from what
that page was last sent. Nothing else writes to a component.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol

import gradio as gr
from cachetools import LRUCache

from hime_core.common.errors import HimeError
from hime_ui.markup import parts
from hime_ui.page.session import Session, Task

SESSIONS = 1000  # beyond this, the one that has been idle longest is forgotten
_PAUSES = {False: 0.4, True: 1.0}  # seconds between updates while a job runs, by whether all jobs are long

# The page shows its own progress, which Gradio's overlay would hide.
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}

type View = dict[Any, Any]  # for each component its value, or a dict of its properties
type Action = Callable[..., object]  # takes the session first


class Part(Protocol):
    """A tab, or a part of one."""

    def view(self, session: Session) -> View: ...


@dataclass(frozen=True, init=False)
class Lazy:
    """A value that is slow to make. It is made only when its arguments have changed."""

    make: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        vars(self).update(make=make, arguments=arguments)


@dataclass
class Page:
    """One loading of the page in one browser tab."""

    session: Session
    shown: dict[Any, dict[str, Any]] = field(default_factory=dict)  # the properties of each component there


class Wiring:
    def __init__(self, new_session: Callable[[], Session]) -> None:
        self.automatic: list[type[Task]] = []  # the kinds of task that start by themselves
        self.commands: dict[str, Action] = {}  # for elements of panels that have `data-do`
        self.parts: list[tuple[str | None, Part]] = []  # each with the tab that must be open for it to be drawn
        self._new_session, self._pulse = new_session, gr.Number(0, visible="hidden")
        self._pages: LRUCache[str, Page] = LRUCache(SESSIONS)  # by Gradio's name for them
        self._sessions: LRUCache[str, Session] = LRUCache(SESSIONS)  # by the secret that a browser tab keeps
        self._lock, self._beats = threading.Lock(), count(1)
        self._actions: dict[Any, Action] = {}
        self._seen: LRUCache[str, bool] = LRUCache(100 * SESSIONS)  # a page that was forgotten is drawn anew
        self._first: dict[Any, dict[str, Any]] = {}
        self._blank: dict[Part, View] = {}

    def control[C](self, component: C, choice: str | Action, *events: str) -> C:
        """Make a component's value a choice of that name, or hand it to an action."""
        self._actions[component] = choice if callable(choice) else lambda s, value: s.choose(**{choice: value})
        for event in events or ["change" if isinstance(component, gr.Textbox) else "input"]:
            # A number is not put right while it is being typed. The browser mends a slider's once it is left,
            # since a value from here could arrive after the next move, and undo it.
            typing = event == "change" and isinstance(component, gr.Slider | gr.Number)
            js = "() => [null]" if event == "clear" else None  # that event still carries the old value
            self.on(getattr(component, event), None, component, typing=typing, js=js)
        return component

    def on(
        self, event: Any, action: Action | None, *controls: Any, typing: bool = False, js: str | None = None
    ) -> None:
        """At `event`, take in the values of `controls`, whose own events may be late, and then act."""

        def handle(request: gr.Request, *values: Any) -> int:
            page = self._page(request)
            for control, value in zip(controls, map(_plain, values), strict=True):
                if value is None and isinstance(control, gr.Slider):
                    continue  # an emptied box, which Gradio fills again once it is left
                if value == page.shown.get(control, {}).get("value", ...):
                    continue  # the browser only repeats what it was sent
                self.act(page.session, self._actions[control], value)
                with page.session.lock:
                    if control in (view := self.draw(page.session)):
                        shown = view[control].get("value") if typing else value
                        page.shown[control] = page.shown.get(control, {}) | {"value": shown}
            return self.act(page.session, action)

        event(
            handle,
            list(controls),
            self._pulse,
            js=js,
            preprocess=False,
            queue=False,
            trigger_mode="always_last",
            **QUIET,
        )

    def act(self, session: Session, action: Action | None, *values: Any) -> int:
        with session.lock:
            try:
                if action:
                    action(session, *values)
            except (HimeError, OSError) as error:
                session.notice = session.worded(error)
        session.changed.set()
        return next(self._beats)

    def draw(self, session: Session) -> dict[Any, dict[str, Any]]:
        """The panels of a closed tab are empty, so that opening it cannot show an earlier state."""
        view: View = {}
        for tab, part in self.parts:
            view |= part.view(session) if tab in (None, session.choices.tab) else self._blank[part]
        return {component: _properties(own) for component, own in view.items()}

    def finish(self, blocks: gr.Blocks, messenger: Any, tabs: gr.Tabs, follow_link: Action) -> None:
        """Call this once all parts are added. The page starts out as a new session's, so it needs no round trip."""
        fresh = self._new_session()
        views = {part: part.view(fresh) for _, part in self.parts}
        self._blank = {p: dict(filter(None, map(_emptied, view))) for p, view in views.items()}
        controls = {component: _properties(own) for view in views.values() for component, own in view.items()}
        self._first = controls | self.draw(fresh)
        for component, own in self._first.items():
            if not isinstance(component, gr.Image):  # Gradio must be given that when it is made
                vars(component).update(_made(own))

        def load(request: gr.Request, secret: Any, link: Any) -> tuple[int, Any]:
            page = self._page(request)
            with self._lock:
                page.session = self._sessions.setdefault(str(secret), page.session) if secret else page.session
            return self.act(page.session, follow_link, str(link)), gr.Tabs(selected=page.session.choices.tab)

        def command(request: gr.Request, event: gr.EventData) -> int:
            return self.act(self._page(request).session, self.commands.get(event.name), event.value)

        texts = [gr.Textbox(visible=False) for _ in range(2)]
        identify = "() => [window.hime.secret(), location.search]"
        blocks.load(load, texts, [self._pulse, tabs], js=identify, preprocess=False, queue=False, **QUIET)
        messenger.submit(command, None, self._pulse, queue=False, trigger_mode="multiple", **QUIET)
        # The browser runs one of these at a time, and asks again if the pulse changed meanwhile.
        # Gradio would run a hidden timer for each output, which takes a core from the model.
        options: dict[str, Any] = {"trigger_mode": "always_last", "show_progress_on": [self._pulse], **QUIET}
        self._pulse.change(self._stream, None, list(self._first), **options)

    def changes(self, page: Page) -> dict[Any, dict[str, Any]]:
        """The properties that a page has yet to be sent, which from now on count as sent."""
        with page.session.lock:
            page.session.settle(self.automatic)
            view = self.draw(page.session)
            new = {component: _new(own, page.shown.get(component, {})) for component, own in view.items()}
            page.shown |= {component: page.shown.get(component, {}) | own for component, own in view.items()}
        return {component: own for component, own in new.items() if own}

    def _stream(self, request: gr.Request) -> Iterator[Any]:
        page = self._page(request)
        while True:
            session = page.session
            session.changed.clear()
            changes, jobs = self.changes(page), list(session.jobs)
            yield {component: _update(session, component, own) for component, own in changes.items()} or gr.skip()
            if not jobs:
                return
            session.changed.wait(_PAUSES[all(kind.lasting for kind in jobs)])

    def _page(self, request: gr.Request) -> Page:
        with self._lock:
            if (name := request.session_hash or "") not in self._pages:
                self._pages[name] = Page(self._new_session(), {} if name in self._seen else dict(self._first))
                self._seen[name] = True
            return self._pages[name]


def _properties(own: Any) -> dict[str, Any]:
    return own if isinstance(own, dict) else {"value": own}


def _emptied(component: Any) -> tuple[Any, dict[str, Any]] | None:
    """None for a control, which keeps its value."""
    if isinstance(component, gr.Plot) or (isinstance(component, gr.File) and component.interactive is False):
        return component, {"value": None, "visible": False}
    return (component, {"value": ""}) if isinstance(component, gr.HTML) else None


def _new(own: dict[str, Any], shown: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in own.items() if name not in shown or shown[name] != value}


def _update(session: Session, component: Any, own: dict[str, Any]) -> Any:
    try:
        return gr.update(**_made(own))
    except HimeError as error:  # such as a photo that has been deleted since
        return parts.note(session.worded(error), "error") if isinstance(component, gr.HTML) else None


def _made(own: dict[str, Any]) -> dict[str, Any]:
    return {name: value.make(*value.arguments) if isinstance(value, Lazy) else value for name, value in own.items()}


def _plain(value: Any) -> Any:
    """What the browser sent, with each file as an `Upload`. The gate has checked those."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return Upload(value["path"]) if isinstance(value, dict) and value.get("path") else value


class Upload(str):
    """The path of an uploaded file, which a text that merely looks like a path must never pass for."""


def uploads(value: Any) -> Sequence[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value]) if isinstance(item, Upload)]

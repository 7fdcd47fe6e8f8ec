"""Putting the tabs together, and serving them."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.middleware import Middleware

from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.objects.claims import find_claims
from hime_ui.markup import TEMPLATES
from hime_ui.page import examples, links
from hime_ui.page.calibrate import CalibrateTab
from hime_ui.page.captions import Captioning
from hime_ui.page.check import CheckTab
from hime_ui.page.compare import CompareTab
from hime_ui.page.endpoint import add_endpoint
from hime_ui.page.evaluate import EvaluateTab
from hime_ui.page.folder import FolderTab
from hime_ui.page.gate import Gate
from hime_ui.page.layers import LayersTab
from hime_ui.page.masthead import Masthead
from hime_ui.page.model_pool import Loading, ModelPool
from hime_ui.page.session import Session
from hime_ui.page.studio import Studio
from hime_ui.page.wiring import QUIET, SESSIONS, Part, Wiring

_SWEEP_SECONDS = 600
_FIRST_PAGE_SECONDS = 10
_THREADS = 4 * defaults.MAX_QUEUE  # each page that waits for a job holds one, and both queues may be full
# Elements of panels reach the server through this component's event.
_MESSENGER = "window.hime.send = (name, value) => trigger('submit', {name, value})"


def build(studio: Studio) -> tuple[gr.Blocks, Wiring]:
    lifetime = (_SWEEP_SECONDS, defaults.UPLOAD_LIFETIME_SECONDS)
    with gr.Blocks(title="HIME Studio", analytics_enabled=False, delete_cache=lifetime, fill_width=True) as page:
        photo = _first_photo(studio)
        wiring = Wiring(partial(Session, studio, photo))
        wiring.parts.append((None, Masthead(studio, wiring)))
        makers: dict[str, Callable[[], Part]] = {
            "Compare": lambda: CompareTab(studio, wiring, photo),
            "Folder": lambda: FolderTab(studio, wiring),
            "Check": lambda: CheckTab(studio, wiring),
            "Layers": lambda: LayersTab(wiring),
            "Evaluate": lambda: EvaluateTab(studio, wiring),
            "Calibrate": lambda: CalibrateTab(studio, wiring),
        }
        with gr.Tabs() as tabs:
            for name, make in makers.items():
                with gr.Tab(name, id=name) as tab:
                    wiring.parts.append((None if name == "Compare" else name, make()))
                wiring.on(tab.select, partial(Session.choose, tab=name))
        add_endpoint(studio)
        wiring.finish(page, gr.HTML(js_on_load=_MESSENGER, elem_id="messenger"), tabs, links.follow)
    # Jobs take turns in queues of their own; a limit for each handler would only stall plots behind captions.
    return page.queue(default_concurrency_limit=None, max_size=_THREADS, api_open=False), wiring


def _first_photo(studio: Studio) -> str | None:
    """The first example, if its comparison is stored. Merely opening the page must not start a job."""
    session = Session(studio, next(iter(examples.PATHS.values())))
    return session.photo.path if session.photo and session.outcome(Captioning).result else None


def serve(model: str | None, profile: Path | None, loading: Loading, port: int | None, share: bool) -> None:
    """Listen on loopback, unless the platform names another address; visitors from elsewhere are not trusted."""
    host = os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1")
    local = host in ("127.0.0.1", "localhost") and not share and "SPACE_ID" not in os.environ
    studio = Studio(ModelPool(loading), model, profile, local)
    zero_gpu = os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")  # as `spaces` reads it
    if zero_gpu:
        from hime_ui.page.zero_gpu import in_workers  # `spaces` must be imported before anything touches CUDA

        studio.pool = in_workers(studio.pool, studio.models)
    page, opened = build(studio)[0], threading.Event()
    with page:
        page.load(lambda: opened.set(), **QUIET)
    launch(page, local, server_name=host, server_port=port, share=share)
    if not zero_gpu:
        threading.Thread(target=_warm_up, args=(studio, opened), daemon=True).start()
    page.block_thread()


def launch(page: gr.Blocks, local: bool, **address: Any) -> str:
    """Serve `page` behind the gate, on threads of its own, and return its address."""
    return page.launch(
        **address,
        app_kwargs={"middleware": [Middleware(Gate, shared=not local)]},
        max_threads=_THREADS,
        state_session_capacity=SESSIONS,
        max_file_size=f"{defaults.MAX_UPLOAD_MB}mb",
        allowed_paths=[str(examples.FOLDER)],
        theme=gr.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css_paths=[TEMPLATES / "style.css", TEMPLATES / "page.css"],
        head=f"<script>{(TEMPLATES / 'page.js').read_text(encoding='utf-8')}</script>",
        footer_links=["api", "settings"],
        run_history=False,
        enable_monitoring=False,
        ssr_mode=False,
        prevent_thread_lock=True,
    )[1]


def _warm_up(studio: Studio, opened: threading.Event) -> None:
    opened.wait(_FIRST_PAGE_SECONDS)  # loading a model would hold up the serving of that page
    with suppress(HimeError):  # the first request meets the same error, and shows it
        with studio.pool.vlm(studio.first_model).editing():
            pass  # the first turn lays the weights out for this processor
        find_claims(defaults.PROMPT)  # the tagger and the lexicon load on their first use

"""Putting the tabs together, and serving them."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import gradio as gr
from starlette.middleware import Middleware

from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.models.known import KNOWN_MODELS
from hime_core.objects.claims import find_claims
from hime_ui.markup import TEMPLATES
from hime_ui.page.calibrate import CalibrateTab
from hime_ui.page.check import CheckTab
from hime_ui.page.compare import CompareTab
from hime_ui.page.endpoint import add_endpoint
from hime_ui.page.evaluate import EvaluateTab
from hime_ui.page.events import QUIET
from hime_ui.page.gate import EXAMPLES, Gate
from hime_ui.page.layers import LayersTab
from hime_ui.page.model_pool import Loading, ModelPool
from hime_ui.page.studio import Session, Studio

_SWEEP_SECONDS = 600
_FIRST_PAGE_SECONDS = 10
_THREADS = 4 * defaults.MAX_QUEUE  # each waiting job holds one, and both queues may be full
_SESSIONS = 1000  # beyond this, the one that has been idle longest is forgotten


def build(studio: Studio) -> gr.Blocks:
    lifetime = (_SWEEP_SECONDS, defaults.UPLOAD_LIFETIME_SECONDS)
    with gr.Blocks(title="HIME Studio", analytics_enabled=False, delete_cache=lifetime, fill_width=True) as page:
        session = gr.State(Session())
        with gr.Row(elem_id="masthead"):
            gr.HTML(
                "<h1>HIME Studio</h1><span>A small weight edit against objects that are not in the picture</span>",
                scale=2,
            )
            model = gr.Dropdown(
                [(((known := KNOWN_MODELS.get(name)) and known.title) or name, name) for name in studio.models],
                value=studio.first_model,
                allow_custom_value=studio.local,
                label="Model",
                show_label=False,
                container=False,
                min_width=340,
                elem_id="model",
            )
        with gr.Tabs():
            with gr.Tab("Compare") as compare_tab:
                compare = CompareTab(studio, session, model)
            with gr.Tab("Check") as check_tab:
                CheckTab(studio, session, model)
            with gr.Tab("Layers") as layers_tab:
                layers = LayersTab(studio, session)
            with gr.Tab("Evaluate") as evaluate_tab:
                evaluate = EvaluateTab(studio, session, model, compare.controls)
            with gr.Tab("Calibrate") as calibrate_tab:
                calibrate = CalibrateTab(studio, session, model)
        add_endpoint(studio)
        opened = [tab.select for tab in (compare_tab, check_tab, layers_tab, evaluate_tab, calibrate_tab)]
        recorded = compare.connect(page, calibrate.connect(), gr.on(opened, _note_tab, session, **QUIET))
        layers.connect(recorded)
        evaluate.connect(evaluate_tab)
    # Jobs take turns in queues of their own; a limit for each handler would only stall plots behind captions.
    return page.queue(default_concurrency_limit=None, max_size=_THREADS, api_open=False)


def _note_tab(session: Session, event: gr.SelectData) -> None:
    session.tab = event.value


def serve(model: str | None, profile: Path | None, loading: Loading, port: int | None, share: bool) -> None:
    """Listen on loopback, unless the platform names another address; visitors from elsewhere are not trusted."""
    host = os.environ.get("GRADIO_SERVER_NAME", "127.0.0.1")
    local = host in ("127.0.0.1", "localhost") and not share and "SPACE_ID" not in os.environ
    studio = Studio(ModelPool(loading), model, profile, local)
    zero_gpu = os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")  # as `spaces` reads it
    if zero_gpu:
        from hime_ui.page.zero_gpu import in_workers  # `spaces` must be imported before anything touches CUDA

        studio.pool = in_workers(studio.pool, studio.models)
    page, opened = build(studio), threading.Event()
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
        state_session_capacity=_SESSIONS,
        max_file_size=f"{defaults.MAX_UPLOAD_MB}mb",
        allowed_paths=[str(EXAMPLES)],
        theme=gr.themes.Default(primary_hue="blue", font=["system-ui", "sans-serif"], font_mono=["monospace"]),
        css_paths=[TEMPLATES / "style.css", TEMPLATES / "page.css"],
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

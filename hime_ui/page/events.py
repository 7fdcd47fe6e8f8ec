"""How every tab wires its events."""

import time
from typing import Any

import gradio as gr

Values = dict[Any, Any]  # by component

# Tabs show their own status line, which Gradio's overlay would hide.
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
# Gradio's default drops a change that is made while the handler runs.
LATEST: dict[str, Any] = {**QUIET, "trigger_mode": "always_last"}


def after(event: Any) -> Any:
    """A trigger that fires once `event` is done. `gr.on` cannot take `event.then` among its triggers."""
    signal = gr.State(0)
    event.then(lambda: time.monotonic_ns(), None, signal, **LATEST)
    return signal.change

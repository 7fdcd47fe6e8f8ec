"""How every tab wires its events."""

from typing import Any

Values = dict[Any, Any]  # by component

# Tabs show their own status line, which Gradio's overlay would hide.
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
# Gradio's default drops a change that is made while the handler runs.
LATEST: dict[str, Any] = {**QUIET, "trigger_mode": "always_last"}

"""Gradio's own image input drops transparency, clips 16 bits and fails on a bad file with no reason given."""

from typing import Any

import gradio as gr


class PhotoInput(gr.Image):
    """Hands over the uploaded file untouched, so that our one loader reads it."""

    is_template = True

    def preprocess(self, payload: Any) -> Any:
        return payload and payload.path

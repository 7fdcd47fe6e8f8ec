"""The app's one public endpoint, `/compare`, for `gradio_client`. It keeps nothing between calls."""

from typing import Any

import gradio as gr

from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.editing.settings import Setting
from hime_core.engine.arms import Arm
from hime_core.engine.values import Decoding
from hime_ui.page.background import Job
from hime_ui.page.photo import Photo
from hime_ui.page.studio import APP_BEAMS, APP_TOKENS, Studio


class PhotoInput(gr.Image):
    """Hands over the uploaded file untouched, so that our one loader reads it."""

    is_template = True

    def preprocess(self, payload: Any) -> Any:
        return payload and payload.path


def add_endpoint(studio: Studio) -> None:
    def compare(
        photo: str,
        setting: dict[str, Any] | None = None,
        prompt: str = defaults.PROMPT,
        model: str = "",
        max_new_tokens: int = defaults.NEW_TOKENS,
        num_beams: int = 1,
    ) -> dict[str, Any]:
        """Caption a photo before and after an edit. `setting` may have method, k, layers, strength and weighting."""
        model, setting = model or studio.first_model, setting or {}
        try:
            studio.require_listed(model)
            if not photo or not isinstance(setting, dict) or setting.keys() - Setting.model_fields.keys():
                raise HimeError(f"Give a photo, and a setting with some of: {', '.join(Setting.model_fields)}.")
            profile, opened = studio.profile(model), Photo(photo)
            decoding = Decoding(prompt, max_new_tokens, num_beams)
            arm = Arm.of(profile.edit(**setting))
            texts = Job(lambda: opened.compare(studio.pool, model, [arm], decoding)).result()
        except HimeError as error:
            raise gr.Error(str(error), print_exception=False) from None
        return opened.marked(model, texts).document()

    with gr.Group(visible=False):
        inputs = [
            PhotoInput(type="filepath"),
            gr.JSON({}),
            gr.Textbox(defaults.PROMPT),
            gr.Textbox(""),
            gr.Number(defaults.NEW_TOKENS, precision=0, minimum=1, maximum=APP_TOKENS),
            gr.Number(1, precision=0, minimum=1, maximum=APP_BEAMS),
        ]
        gr.Button().click(compare, inputs, gr.JSON(), api_name="compare")

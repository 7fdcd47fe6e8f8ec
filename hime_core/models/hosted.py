"""A model behind an OpenAI-compatible endpoint."""

import base64
import io
import os
import re
from typing import Any

import openai
from pydantic import BaseModel, Field, ValidationError

from hime_core.common.errors import HimeError
from hime_core.data.images import ImageLike, load_image

RETRIES = 8  # on rate limits and server errors, with the client's own back-off
TIMEOUT_SECONDS = 120

_FILTERED = re.compile(r"content[_ ](filter|policy|management)|moderation|safety|inappropriate", re.IGNORECASE)


class _Part(BaseModel):
    text: str = ""


class _Message(BaseModel):
    content: str | list[_Part] | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    error: None = None


class _Completion(BaseModel):
    """What is needed of a reply. The client itself checks nothing, and compatible servers differ."""

    choices: list[_Choice] = Field(min_length=1)
    error: None = None


class HostedModel:
    def __init__(self, url: str, model: str, role: str, key_variable: str) -> None:
        """Each role's key has a variable of its own, so that none is sent to another endpoint by accident."""
        self.model, self._role, self._key_variable = model, role, key_variable
        self._key = os.environ.get(key_variable) or "no-key"
        self._client = openai.OpenAI(base_url=url, api_key=self._key, max_retries=RETRIES, timeout=TIMEOUT_SECONDS)
        self._temperature: float | openai.Omit = 0
        self.url = str(self._client.base_url)

    def ask(self, text: str, image: ImageLike | None = None) -> str:
        """The reply, which is empty if a content filter withheld it."""
        content: Any = text
        if image is not None:
            jpeg = io.BytesIO()
            load_image(image).save(jpeg, "JPEG", quality=90)
            url = "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
            content = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]
        try:
            reply = self._client.chat.completions.with_raw_response.create(
                model=self.model, messages=[{"role": "user", "content": content}], temperature=self._temperature
            )
        except openai.BadRequestError as error:
            if _FILTERED.search(error.response.text):
                return ""
            if self._temperature is openai.omit or "temperature" not in error.response.text:
                raise self._failure(error) from None
            self._temperature = openai.omit  # reasoning models take only their own
            return self.ask(text, image)
        except openai.OpenAIError as error:
            raise self._failure(error) from None
        try:
            message = _Completion.model_validate_json(reply.text).choices[0].message
        except ValidationError:  # a gateway may report an error with status 200
            if _FILTERED.search(reply.text):
                return ""
            raise self._failure(f"its reply is no completion: {reply.text}") from None
        said = (message and message.content) or ""
        said = said if isinstance(said, str) else "".join(part.text for part in said)
        return said.replace(self._key, "***")

    def _failure(self, cause: object) -> HimeError:
        reason = " ".join(str(cause).replace(self._key, "***").split())[:300]
        advice = f"Check its address, its model and {self._key_variable}; a rerun resumes."
        return HimeError(f"The {self._role} failed ({reason}). {advice}")

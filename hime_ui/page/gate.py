"""Checking every request before Gradio reads it, so that no input or endpoint has to remember to."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cachetools import TTLCache
from gradio.utils import get_upload_folder
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hime_core.common import defaults
from hime_ui.page import examples
from hime_ui.page.clients import address_of, listening_on

SHARED_REQUEST_BYTES = 128 * 2**10  # Gradio keeps each session's latest inputs in memory
LOCAL_REQUEST_BYTES = 16 * 2**20  # enough to name thousands of photos
SHARED_UPLOAD_BYTES = 2**30  # from one address, while its uploads are kept

# Routes of Gradio's that the app has no use for, and that fetch addresses or write files for a visitor.
_CLOSED = re.compile(r"/gradio_api/(deep_link|process_recording|component_server|proxy=|file[=/]\s*[a-z]{2,}:)", re.I)
_UPLOAD = re.compile(r"/gradio_api/upload/?$")
_STREAM = re.compile(r"/gradio_api/(?:queue/data|call/.+/(\w+))/?$")


class Gate:
    """ASGI middleware. A request may name uploads and example photos, and no other file or address."""

    def __init__(self, app: ASGIApp, shared: bool) -> None:
        self._app, self._shared = app, shared
        self._uploaded: TTLCache[str, list[int]] = TTLCache(2**16, defaults.UPLOAD_LIFETIME_SECONDS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, path = Request(scope, receive), scope["path"]
        try:
            if _CLOSED.search(path):
                raise HTTPException(403, "This app does not offer that.")
            if request.method == "POST":
                is_upload = _UPLOAD.search(path) and "multipart/form-data" in request.headers.get("content-type", "")
                receive = self._metered(request) if is_upload else await self._checked(request)
        except HTTPException as refusal:
            reasons = {"detail": refusal.detail, "error": refusal.detail}  # Gradio's clients read one or the other
            return await JSONResponse(reasons, refusal.status_code)(scope, receive, send)
        if request.method == "GET" and (stream := _STREAM.search(path)):
            with listening_on(stream[1] or request.query_params.get("session_hash", "")):
                return await self._app(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _checked(self, request: Request) -> Receive:
        """Read and check the body, and return a channel that gives it again."""
        body, limit = b"", SHARED_REQUEST_BYTES if self._shared else LOCAL_REQUEST_BYTES
        async for chunk in request.stream():
            if len(body := body + chunk) > limit:
                raise HTTPException(413, f"A request may have at most {limit // 2**10:,} KB, apart from uploads.")
        try:
            allowed = all(map(_is_offered, _named_files(json.loads(body or "null"))))
        except (ValueError, RecursionError, OSError):
            raise HTTPException(400, "The request cannot be read.") from None
        if not allowed:  # in the same words whether or not the file exists
            raise HTTPException(403, "Only uploaded files and the example photos can be used.")
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await request.receive()

        return replay

    def _metered(self, request: Request) -> Receive:
        """A channel that ends an upload once its address has sent its share."""
        if not self._shared:
            return request.receive
        sent = self._uploaded.setdefault(address_of(request), [0])  # changed in place, so that it expires on time

        async def receive() -> Message:
            message = await request.receive()
            sent[0] += len(message.get("body", b""))
            if sent[0] > SHARED_UPLOAD_BYTES:
                raise HTTPException(413, f"This shared app takes {SHARED_UPLOAD_BYTES // 2**30} GB of uploads an hour.")
            return message

        return receive


def _named_files(value: Any) -> Iterator[Any]:
    """Gradio takes any object with a `path` for a file."""
    if isinstance(value, dict) and value.get("path") is not None:
        yield value["path"]
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _named_files(part)


def _is_offered(name: Any) -> bool:
    """The name alone is judged first, since merely looking at a path can reach a network share."""
    path = Path(name if isinstance(name, str) else "")
    folders = [
        folder for home in (Path(get_upload_folder()), examples.FOLDER) for folder in (home.absolute(), home.resolve())
    ]
    if ".." in path.parts or not any(map(path.is_relative_to, folders)):
        return False
    return any(map(path.resolve().is_relative_to, folders)) and not path.is_dir()

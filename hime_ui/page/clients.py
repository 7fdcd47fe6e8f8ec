"""Who sent a request, and whether they are still waiting for its answer."""

import ipaddress
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from cachetools import FIFOCache
from gradio.context import LocalContext
from starlette.requests import HTTPConnection

# A client sends its request first, and then opens the stream on which the answers to all its requests arrive.
_SECONDS_TO_OPEN_A_STREAM = 10
_SECONDS_TO_REOPEN_IT = 2

_open_streams: Counter[str] = Counter()
_closed_at: FIFOCache[str, float] = FIFOCache(4096)


@contextmanager
def listening_on(stream: str) -> Iterator[None]:
    """Note that a client has the stream of a session, or of one call, open. Only the server's own thread calls this."""
    _open_streams[stream] += 1
    try:
        yield
    finally:
        _closed_at[stream] = time.monotonic()
        _open_streams[stream] -= 1
        if not _open_streams[stream]:
            del _open_streams[stream]


def address_of(connection: HTTPConnection) -> str:
    """The nearest public address on the request's way, since a Space or a shared link is behind private proxies."""
    peer = connection.client.host if connection.client else ""
    for hop in [peer, *reversed(connection.headers.get("x-forwarded-for", "").split(","))]:
        with suppress(ValueError):
            if ipaddress.ip_address(hop.strip()).is_global:
                return hop.strip()
    return peer


@dataclass(frozen=True)
class Client:
    identity: tuple[str, str, str] = ("", "", "")  # address, program and session: each narrows the one before
    streams: tuple[str, ...] = ()
    arrived: float = field(default_factory=time.monotonic)

    @classmethod
    def current(cls) -> "Client":
        """The client whose request this thread is serving."""
        if (request := LocalContext.request.get(None)) is None or request.request is None:
            return cls()
        connection, session = request.request, request.session_hash or ""
        identity = address_of(connection), connection.headers.get("user-agent", "")[:200], session[:200]
        return cls(identity, (session, LocalContext.event_id.get(None) or ""))

    def has_gone(self) -> bool:
        if not self.streams or any(stream in _open_streams for stream in self.streams):
            return False
        closed = max(_closed_at.get(stream, 0.0) for stream in self.streams)
        deadline = closed + _SECONDS_TO_REOPEN_IT if closed > self.arrived else self.arrived + _SECONDS_TO_OPEN_A_STREAM
        return time.monotonic() > deadline

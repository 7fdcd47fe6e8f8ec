"""Taking turns at slow work: one job at a time, which bounds memory, and in an order that no client can take over."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

from cachetools import LRUCache

from hime_core.common.defaults import MAX_QUEUE
from hime_core.common.errors import HimeError

Identity = tuple[str, str, str]  # a client's address, program and session

_POLL_SECONDS = 0.2


@dataclass(eq=False)
class _Ticket:
    identity: Identity
    called: threading.Event = field(default_factory=threading.Event)


class FairQueue:
    """Addresses take turns, then the programs at one address, then the sessions of one program."""

    def __init__(self) -> None:
        self._lock, self._clock = threading.Lock(), count(1)
        self._waiting: list[_Ticket] = []
        self._running: _Ticket | None = None
        self._last_turn: LRUCache[tuple[str, ...], int] = LRUCache(4096)  # by the first parts of an identity
        self._took_newest: LRUCache[tuple[str, ...], bool] = LRUCache(4096)

    @contextmanager
    def turn(self, identity: Identity, on_wait: Callable[[], None]) -> Iterator[None]:
        """Wait for the client's turn, and hold it for the block. `on_wait` is called meanwhile, and may raise."""
        ticket = _Ticket(identity)
        with self._lock:
            self._waiting.append(ticket)
            if len(self._waiting) > MAX_QUEUE:
                self._turn_away()
            self._call_next()
        try:
            while not ticket.called.is_set():
                on_wait()
                ticket.called.wait(_POLL_SECONDS)
            if self._running is not ticket:
                raise HimeError(f"{MAX_QUEUE} requests are already waiting; send fewer at once, or try again later.")
            yield
        finally:
            with self._lock:
                self._waiting = [other for other in self._waiting if other is not ticket]
                if self._running is ticket:
                    self._running = None
                self._call_next()

    def _call_next(self) -> None:
        if self._running or not self._waiting:
            return
        tickets = self._waiting
        for depth in (1, 2):
            tickets = self._longest_unserved(tickets, depth)
        # A program may open a session for every request. Giving every other turn to its newest request keeps such a
        # backlog from holding up someone else who uses the same program at the same address.
        program = tickets[0].identity[:2]
        self._took_newest[program] = newest = not self._took_newest.get(program, False)
        self._running = ticket = tickets[-1] if newest else self._longest_unserved(tickets, 3)[0]
        self._last_turn.update(dict.fromkeys((ticket.identity[:depth] for depth in (1, 2, 3)), next(self._clock)))
        self._waiting.remove(ticket)
        ticket.called.set()

    def _longest_unserved(self, tickets: list[_Ticket], depth: int) -> list[_Ticket]:
        return min(_groups(tickets, depth), key=lambda group: self._last_turn.get(group[0].identity[:depth], 0))

    def _turn_away(self) -> None:
        """The client with the most requests waiting loses its newest, so a full queue still admits others."""
        tickets = self._waiting
        for depth in (1, 2, 3):
            tickets = max(_groups(tickets, depth), key=len)
        self._waiting.remove(tickets[-1])
        tickets[-1].called.set()


def _groups(tickets: list[_Ticket], depth: int) -> list[list[_Ticket]]:
    groups: dict[tuple[str, ...], list[_Ticket]] = {}
    for ticket in tickets:
        groups.setdefault(ticket.identity[:depth], []).append(ticket)
    return list(groups.values())

"""Rank 0's end of one call to every worker.

The request goes through the engine's own server, and tells the workers where to dial. So nothing
depends on how an engine passes replies back, and no socket stays open between calls.
"""

import json
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from reloom._error import Error
from reloom.sync._direct.links import Address, Link, LinkBroke, Message, Outlet, listen
from reloom.sync._direct.watch import Watch, reason_of

PROTOCOL = 1
# How often in a timeout each side may say that things still move.
TICKS = 16
_NAMED = 4


class Peer(NamedTuple):
    """An engine."""

    url: str
    workers: int
    call: Callable[[str], object]
    """Hands a request to all of its workers at once, and waits however long they take."""


def worker_name(url: str, rank: int) -> str:
    return f"worker {rank} of {url}"


class Seat:
    """One worker, as rank 0 sees it."""

    def __init__(self, watch: Watch, url: str, rank: int) -> None:
        self.url, self.rank, self.name = url, rank, worker_name(url, rank)
        self.outlet = Outlet(watch)
        self.replies: deque[tuple[Message, bytes]] = deque()
        self.came = self.left = False


class Hub:
    def __init__(
        self, watch: Watch, peers: Sequence[Peer], address: Address, timeout: float
    ) -> None:
        self._watch, self._peers, self._timeout = watch, peers, timeout
        self.token = secrets.token_hex(16)
        self.seats = [Seat(watch, p.url, rank) for p in peers for rank in range(p.workers)]
        self._calling = {peer.url for peer in peers}
        self._awaited: Callable[[], Iterable[str]] = lambda: ["the trainer's ranks"]
        self._ticked = watch.moved
        self._headers = b""
        self._address = listen(watch, address, self.token, self._attend)
        watch.every(timeout / TICKS, self._keep_time)

    def call(self, request_of: Callable[[str], Message], headers: bytes = b"") -> None:
        """Does not wait. `headers` goes to each worker that says that it needs them."""
        self._headers = headers
        common = {
            "protocol": PROTOCOL,
            "address": self._address,
            "token": self.token,
            "timeout": self._timeout,
        }
        for peer in self._peers:
            request = json.dumps(common | {"url": peer.url} | request_of(peer.url))
            self._watch.spawn(partial(self._call, peer, request))

    def replies(self, seats: Sequence[Seat]) -> list[tuple[Message, bytes]]:
        self._wait_for(lambda: (seat.name for seat in seats if not seat.replies))
        return [seat.replies.popleft() for seat in seats]

    def finish(self) -> None:
        """Until every worker has left and every engine has answered."""
        self._wait_for(lambda: [s.name for s in self.seats if not s.left] or sorted(self._calling))

    def _wait_for(self, missing: Callable[[], Iterable[str]]) -> None:
        idle, self._awaited = self._awaited, missing
        self._watch.wait(lambda: next(iter(missing()), None) is None)
        self._awaited = idle

    def _call(self, peer: Peer, request: str) -> None:
        try:
            reply = peer.call(request)
        except Exception as error:
            raise Error(f"{peer.url}: {reason_of(error)}") from None
        # An engine may answer for its first worker, before the others have come.
        if not any(seat.came for seat in self.seats if seat.url == peer.url):
            raise Error(f"{peer.url}: none of its workers came, and it answered {reply!r:.600}")
        with self._watch.changing():
            self._calling.discard(peer.url)

    def _attend(self, link: Link, hello: Message) -> None:
        link.peer = worker_name(hello["url"], hello["rank"])
        with self._watch.changing():
            seat = next((seat for seat in self.seats if seat.name == link.peer), None)
            if seat is None or seat.came:
                raise Error(f"{link.peer} came {'twice' if seat else 'unexpectedly'}")
            seat.came = True
        self._watch.spawn(partial(self._speak, seat, link))
        while not seat.left:
            message, payload = link.receive()
            self._watch.advance()
            if message.get("failure"):
                # Before the link closes, and with it those of the worker.
                self._watch.fail(f"{seat.name}: {message['failure']}")
            elif "needs" in message:
                seat.outlet.put({}, self._headers)
            elif "tick" not in message:
                with self._watch.changing():
                    seat.left = "left" in message
                    if not seat.left:
                        seat.replies.append((message, bytes(payload)))

    @staticmethod
    def _speak(seat: Seat, link: Link) -> None:
        try:
            seat.outlet.pour_into(link)
        except LinkBroke:
            return  # The thread that listens knows whether the worker had left.

    def _keep_time(self) -> None:
        if self._watch.moved > self._ticked:
            self._ticked = self._watch.moved
            for seat in self.seats:
                if not seat.left:
                    seat.outlet.put({"tick": True})
        elif time.monotonic() - self._watch.moved > self._timeout:
            with self._watch.changing():
                names = list(self._awaited())
            more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
            raise Error(
                f"nothing moved for {self._timeout:g} s while rank 0 waited for "
                f"{', '.join(names[:_NAMED])}{more}"
            )

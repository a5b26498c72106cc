"""Bundles on their way: from a rank to the first worker that needs them, and on to the next."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from reloom.sync._direct.links import Address, Link, LinkBroke, Message, Outlet, dial, listen
from reloom.sync._direct.watch import BrokenOff, Watch

# How many steps' bundles a worker holds at once.
WINDOW = 2


class Stop(NamedTuple):
    """A worker that takes part in a pass."""

    name: str
    share: int
    """The class of its share."""
    host: str
    port: int


class Relay:
    """Sends each bundle to the first of the stops that it is for. Chains only run forwards."""

    def __init__(self, watch: Watch, name: str, token: str, timeout: float) -> None:
        self._watch, self._timeout = watch, timeout
        self._hello = {"token": token, "name": name}
        self._outlets: dict[Stop, Outlet] = {}
        self._first: dict[int, tuple[int, Stop]] = {}

    def aim_at(self, stops: Sequence[Stop]) -> None:
        self._first = {}
        for place, stop in enumerate(stops):
            self._first.setdefault(stop.share, (place, stop))

    def reaches(self, classes: Sequence[int]) -> bool:
        return any(each in self._first for each in classes)

    def send(self, step: int, classes: Sequence[int], bundle: Any) -> None:
        """Any thread may call it, and it does not wait."""
        if not self.reaches(classes):
            return
        _, stop = min(self._first[each] for each in classes if each in self._first)
        with self._watch.changing():
            if stop not in self._outlets:
                self._outlets[stop] = Outlet(self._watch)
                self._watch.spawn(partial(self._carry, stop, self._outlets[stop]))
        self._outlets[stop].put({"step": step, "classes": list(classes)}, bundle)

    def make_room_for(self, step: int) -> None:
        """A worker's limit. One in bytes could stop it from taking what others wait for."""
        self._watch.wait(lambda: all(m["step"] > step - WINDOW for m, _ in self._waiting()))

    def drain_to(self, limit: int) -> None:
        """A rank's limit, in bytes."""
        self._watch.wait(lambda: sum(size for _, size in self._waiting()) <= limit)

    def unsent(self) -> int:
        with self._watch.changing():
            return sum(size for _, size in self._waiting())

    def _waiting(self) -> Iterator[tuple[Message, int]]:
        return (entry for outlet in self._outlets.values() for entry in outlet.waiting)

    def _carry(self, stop: Stop, outlet: Outlet) -> None:
        link = dial((stop.host, stop.port), stop.name, self._hello, self._timeout)
        with self._watch.owning(link.socket):
            outlet.pour_into(link)


class Inlets:
    """A worker's end. It leaves a bundle unread until its step is near, which holds the senders
    back. That cannot deadlock: whoever sends a bundle has sent all that are a window before it."""

    def __init__(self, watch: Watch, host: str, token: str, relay: Relay) -> None:
        self._watch, self._relay = watch, relay
        self._arrived: dict[int, deque[bytearray]] = {}
        self._horizon = 0
        self._widened = threading.Condition()
        # Between passes a link may close for a good reason: the other end has finished first.
        self._broken: str | None = None
        watch.at_end(lambda: self.admit_before(0))
        self.address: Address = listen(watch, (host, 0), token, self._attend)

    def admit_before(self, step: int) -> None:
        with self._widened:
            self._horizon = step
            self._widened.notify_all()

    def take(self, step: int) -> bytearray:
        self._watch.wait(lambda: self._arrived.get(step) or self._broken)
        if self._broken:
            raise BrokenOff(self._broken)
        return self._arrived[step].popleft()

    def _attend(self, link: Link, hello: Message) -> None:
        link.peer = hello["name"]
        try:
            while True:
                self._receive(link)
        except LinkBroke as error:
            with self._watch.changing():
                self._broken = self._broken or str(error)

    def _receive(self, link: Link) -> None:
        message, size = link.next_message()
        step = message["step"]
        with self._widened:
            self._widened.wait_for(lambda: step < self._horizon or self._watch.failure)
        self._watch.require_sound()
        bundle = link.read(size)
        self._relay.send(step, message["classes"], bundle)
        with self._watch.changing():
            self._arrived.setdefault(step, deque()).append(bundle)

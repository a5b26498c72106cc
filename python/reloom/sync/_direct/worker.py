"""The direct route's end in an engine's worker."""

import contextlib
import json
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch

from reloom import _core
from reloom._error import Error
from reloom.sync._direct import shares
from reloom.sync._direct.chains import WINDOW, Inlets, Relay, Stop
from reloom.sync._direct.hub import PROTOCOL, TICKS, worker_name
from reloom.sync._direct.links import Link, LinkBroke, Message, dial
from reloom.sync._direct.protocols import Header, Holding
from reloom.sync._direct.watch import Watch, reason_of

# Rank 0 gives up first, as it knows whom everybody waits for.
_PATIENCE = 1.25


class Worker:
    """One for the life of the process. `rank` is its number among its engine's workers, and `hold`
    finds out what it holds of the served tensors."""

    def __init__(self, rank: int, hold: Callable[[Sequence[Header]], Holding]) -> None:
        self._rank, self._hold = rank, hold
        self._held: _Held | None = None

    def handle(self, request: str) -> str:
        """Does as rank 0 asks, until that lets it go. Returns what went wrong, or nothing: engines
        cope badly with a worker that raises."""
        try:
            asked = json.loads(request)
            if asked["protocol"] != PROTOCOL:
                raise Error(
                    f"the sender speaks version {asked['protocol']} of Reloom's protocol, and this "
                    f"worker version {PROTOCOL}; install the same Reloom on both sides"
                )
            with contextlib.closing(_Visit(asked, self._rank)) as visit:
                try:
                    self._serve(asked, visit)
                except Exception as error:
                    visit.leave(reason_of(error))
                    raise
                visit.leave(None)
        except Exception as error:
            return f"worker {self._rank}: {reason_of(error)}"
        return ""

    def _serve(self, asked: Message, visit: "_Visit") -> None:
        if asked["do"] == "describe":
            return self._describe(asked, visit)
        held = self._held
        if held is None or held.keys != (asked["headers"], asked["shares"][self._rank]):
            raise Error("it was restarted, or sent another model, since it was asked what it holds")
        if asked["do"] == "digest":
            return visit.tell({}, held.fingerprint())
        relay = Relay(visit.watch, visit.name, asked["token"], asked["timeout"])
        inlets = Inlets(visit.watch, visit.host, asked["token"], relay)
        visit.tell({"address": inlets.address}, held.fingerprint() if asked["compare"] else b"")
        while (order := visit.order())[0]["do"] == "receive":
            held.receive(order[0], json.loads(shares.text_of(order[1])), visit, inlets, relay)
            visit.tell({}, held.fingerprint())

    def _describe(self, asked: Message, visit: "_Visit") -> None:
        if self._held is None or self._held.keys[0] != asked["headers"]:
            self._held = None
            visit.tell({"needs": "headers"})
            headers = shares.headers_of(json.loads(shares.text_of(visit.order()[1])))
            self._held = _Held(asked["headers"], headers, self._hold(headers))
        key = self._held.keys[1]
        visit.tell({"share": key}, b"" if key in asked["known"] else self._held.share)


class _Visit:
    """The link with rank 0, for one call."""

    def __init__(self, asked: Message, rank: int) -> None:
        self.name, self._timeout = worker_name(asked["url"], rank), asked["timeout"]
        hello = {"token": asked["token"], "url": asked["url"], "rank": rank}
        self._link: Link = dial(tuple(asked["address"]), "rank 0", hello, self._timeout)
        self.host: str = self._link.socket.getsockname()[0]
        self._orders: deque[tuple[Message, bytes]] = deque()
        self._ticked = time.monotonic()
        # The link has a watch of its own, to outlive a failure that it is to report.
        self.watch, self._own = Watch(), Watch()
        self._own.at_end(lambda: self.watch.fail(self._own.failure or ""))
        self._own.spawn(self._listen)
        self._own.every(self._timeout / TICKS, self._require_life)

    def tell(self, message: Message, payload: bytes = b"") -> None:
        self._own.require_sound()
        self._link.send(message, payload)

    def order(self) -> tuple[Message, bytes]:
        self.watch.wait(lambda: self._orders)
        return self._orders.popleft()

    def advance(self) -> None:
        self.watch.require_sound()
        if time.monotonic() - self._ticked > self._timeout / TICKS:
            self._ticked = time.monotonic()
            self.tell({"tick": True})

    def leave(self, failure: str | None) -> None:
        """Waits for rank 0 to hang up, so that it hears this before other links break."""
        with contextlib.suppress(Error):
            self.tell({"left": True, "failure": failure})
            self._own.wait(lambda: False)

    def close(self) -> None:
        self._own.close()

    def _listen(self) -> None:
        with self._own.owning(self._link.socket):
            while True:
                try:
                    message, payload = self._link.receive()
                except LinkBroke:
                    raise Error("rank 0 has broken the call off") from None
                self._own.advance()
                if "tick" not in message:
                    with self.watch.changing():
                        self._orders.append((message, bytes(payload)))

    def _require_life(self) -> None:
        if time.monotonic() - self._own.moved > _PATIENCE * self._timeout:
            raise Error(f"rank 0 has been silent for over {self._timeout:g} s")


class _Held:
    def __init__(self, headers_key: str, headers: Sequence[Header], holding: Holding) -> None:
        self._headers, self._holding = headers, holding
        self.share = shares.packed_share(headers, holding)
        self.keys = headers_key, shares.key_of(self.share)

    def fingerprint(self) -> bytes:
        return shares.packed_digests(self._holding.digests())

    def receive(
        self, order: Message, steps: list[list[int]], visit: _Visit, inlets: Inlets, relay: Relay
    ) -> None:
        """One pass, as one reload. Steps are numbered on from one pass to the next."""
        relay.aim_at([Stop(*stop) for stop in order["onwards"]])
        end = order["first"] + len(steps)
        try:
            self._holding.begin()
            for step, tensors in enumerate(steps, order["first"]):
                relay.make_room_for(step)
                inlets.admit_before(min(step + WINDOW, end))
                self._load(tensors, order["changes"], step, visit, inlets)
                visit.advance()
        except BaseException:
            # The first error says more.
            with contextlib.suppress(Exception):
                self._holding.abandon()
            raise
        self._holding.end()
        visit.advance()

    def _load(
        self, tensors: list[int], changes: bool, step: int, visit: _Visit, inlets: Inlets
    ) -> None:
        parts = self._holding.parts
        fill = self._holding.read if changes else self._blank
        values = [(tensor, fill(tensor)) for tensor in tensors if parts[tensor].boxes]
        boxes = [
            (tensor, box.start, box.size, each.view(-1).view(torch.uint8))
            for tensor, own in values
            for box, each in zip(parts[tensor].boxes, own, strict=True)
        ]
        assembly = _core.Assembly(boxes, changes)
        while not assembly.complete:
            bundle: Any = inlets.take(step)  # Any buffer will do, though the stub names an array.
            assembly.take(bundle)
            visit.advance()
        if values:
            self._holding.load(values)

    def _blank(self, tensor: int) -> list[torch.Tensor]:
        dtype, boxes = self._headers[tensor].dtype, self._holding.parts[tensor].boxes
        return [torch.empty(box.size, dtype=dtype, device="cpu") for box in boxes]

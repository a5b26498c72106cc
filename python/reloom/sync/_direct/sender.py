"""The direct route's end in a trainer's rank."""

import ipaddress
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from reloom._error import Error
from reloom.distributed._round import SharedError
from reloom.sync._direct import shares
from reloom.sync._direct.chains import Relay, Stop
from reloom.sync._direct.hub import Hub, Peer
from reloom.sync._direct.meeting import Meeting, meet
from reloom.sync._direct.roster import Roster
from reloom.sync._direct.snapshot import Snapshot

if TYPE_CHECKING:
    from reloom.distributed._outbox import Outbox
    from reloom.distributed._packing import FreshBundle

__all__ = ["Delivered", "Direct", "Peer"]

# How far a rank may run ahead of its links.
_UNSENT_BYTES = 256 << 20


@dataclass
class Delivered:
    """The same on every rank."""

    bytes_sent: int = 0
    """By the trainer's ranks, and so without what workers relayed."""
    changed: float | None = None
    """The share of the compared elements that had changed, if changes were sent."""
    whole: dict[str, str] = field(default_factory=dict)
    """The engines that got whole tensors, and why."""
    drifted: list[str] = field(default_factory=list)
    """Where an engine did not hold what it should have. All have been healed."""
    grades: dict[str, int] = field(default_factory=dict)


class _Sent(NamedTuple):
    """The last update that was proved."""

    name: str
    keys: list[str]
    snapshot: Snapshot
    fingerprints: list[bytes]
    """Of each class. Only rank 0 has them."""


class Direct:
    """One on every rank. Each method but `forget` and `close` is a collective."""

    def __init__(self, *, timeout: float, deltas: bool = True) -> None:
        self._timeout, self._deltas = timeout, deltas
        self._roster: Roster | None = None
        self._sent: _Sent | None = None

    def prepare(
        self, outbox: "Outbox", peers: Sequence[Peer], address: str | None, port: int = 0
    ) -> None:
        """Asks the workers what they hold, and plans. It changes no weight, and no worker waits for
        another. Only rank 0's `peers`, `address` and `port` count."""
        with meet(outbox, self._timeout) as meeting:
            address = address or "localhost"
            hosts = meeting.round.gather(socket.gethostname(), dst=0)
            if len(set(hosts)) > 1 and _is_loopback(address):
                raise SharedError(
                    f"ranks on other hosts could not reach the workers at {address}; set "
                    "master_address to an address of rank 0 that they all share"
                )
            self._roster = Roster(meeting, outbox, peers, (address, port), self._roster)

    def deliver(self, outbox: "Outbox") -> Delivered:
        """After `prepare`, to paused engines. Returns only if every worker has proved its share."""
        roster = self._prepared()
        # A pass takes the snapshot apart, so none outlives a failure.
        sent, self._sent = self._sent, None
        with meet(outbox, self._timeout) as meeting:
            names = meeting.round.gather(sent.name if sent and sent.keys == roster.keys else None)
            if None in names or len(set(names)) > 1:
                sent = None
            update = _Update(meeting, outbox, roster, self._deltas, sent)
            del sent
            update.run()
        if self._deltas:
            self._sent = update.sent
        return update.delivered

    def check(self, outbox: "Outbox") -> dict[str, dict[str, int]]:
        """After `prepare`: raises unless every worker holds these weights. Gives each engine's
        grades, with "unknown" for what it cannot tell. No worker waits for another."""
        roster = self._prepared()
        with meet(outbox, self._timeout) as meeting:
            sums = _Sums()
            for bundles in outbox.steps(roster.plan):
                for bundle in bundles:
                    sums.add(bundle)
            expected, grades = sums.fingerprints(meeting, roster), None
            if meeting.leads:
                hub = roster.call(meeting, {"do": "digest"})
                found = [data for _, data in meeting.wait(partial(hub.replies, hub.seats))]
                meeting.wait(hub.finish)
                if faults := roster.faults(roster.members, found, expected, excuse_unknown=True):
                    raise SharedError(f"the weights are not these: {'; '.join(faults.values())}")
                grades = {url: roster.grades([url], found) for url in roster.urls}
            return dict(meeting.share(grades))

    def forget(self) -> None:
        """Frees the snapshot, so the next update is whole. One rank is enough for that."""
        self._sent = None

    def close(self) -> None:
        self._roster = self._sent = None

    def _prepared(self) -> Roster:
        if self._roster is None:
            raise Error("the workers have not been asked what they hold")
        return self._roster


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


class _Sums:
    """This rank's part of each class's fingerprint, from fresh values."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, int], int] = {}

    def add(self, bundle: "FreshBundle") -> None:
        for parcel in bundle.parcels:
            for share, digest in parcel.digests.items():
                key = share, parcel.plan.tensor
                self._sums[key] = self._sums.get(key, 0) + digest

    def fingerprints(self, meeting: Meeting, roster: Roster) -> list[bytes]:
        """A collective, which gives them to rank 0."""
        parts = meeting.round.gather([(*key, total) for key, total in self._sums.items()], dst=0)
        totals = [[0] * len(roster.headers) for _ in roster.shares if meeting.leads]
        for part in parts:
            for share, tensor, digest in part:
                totals[share][tensor] += digest
        return [shares.packed_digests(each) for each in totals]


class _Update:
    """Changes for the engines that hold what was last sent, then whole tensors for any other. An
    engine's workers stay together, since its reload may be a collective."""

    def __init__(
        self, meeting: Meeting, outbox: "Outbox", roster: Roster, keep: bool, last: _Sent | None
    ) -> None:
        self._meeting, self._outbox, self._roster, self._keep = meeting, outbox, roster, keep
        self.sent = last
        self.delivered = Delivered(grades=roster.grades(roster.urls))
        self._next_step = 0
        self._hub: Hub | None = None

        told = None
        if meeting.leads:
            hub = self._hub = roster.call(meeting, {"do": "receive", "compare": last is not None})
            replies = meeting.wait(partial(hub.replies, hub.seats))
            found = [data for _, data in replies]
            stale = roster.faults(roster.members, found, last.fingerprints) if last else {}
            told = hub.token, [reply["address"] for reply, _ in replies], stale
        token, addresses, self._stale = meeting.share(told)
        self._stops = [
            Stop(member.name, member.share, *address)
            for member, address in zip(roster.members, addresses, strict=True)
        ]
        self._relay = Relay(meeting.watch, f"rank {meeting.round.rank}", token, meeting.timeout)

    def run(self) -> None:
        urls, report = self._roster.urls, self.delivered
        if self.sent is None:
            why = "nothing is known of what it holds" if self._keep else "deltas are turned off"
            report.whole = dict.fromkeys(urls, why)
        else:
            self._heal(self._stale, "it did not hold what was last sent")
            if current := [url for url in urls if url not in report.whole]:
                self._heal(self._pass(current, changes=True), "it failed the proof after changes")
        if report.whole and (faults := self._pass(list(report.whole), changes=False)):
            raise SharedError(
                f"the proof failed after whole tensors were sent: {'; '.join(faults.values())}"
            )
        if self._hub is not None:
            for seat in self._hub.seats:
                seat.outlet.put({"do": "leave"})
            self._meeting.wait(self._hub.finish)

    def _heal(self, faults: dict[str, str], why: str) -> None:
        for url, fault in faults.items():
            self.delivered.whole[url] = why
            self.delivered.drifted.append(f"{why}: {fault}")

    def _pass(self, urls: list[str], changes: bool) -> dict[str, str]:
        """Gives the faults that the proof finds."""
        meeting, roster, hub = self._meeting, self._roster, self._hub
        workers = [n for n, member in enumerate(roster.members) if member.url in urls]
        stops = [self._stops[n] for n in workers]
        self._relay.aim_at(stops)
        if hub is not None:
            steps = shares.packed([roster.plan.tensors(s) for s in range(roster.plan.steps)])
            order = {"do": "receive", "first": self._next_step, "changes": changes}
            for place, n in enumerate(workers):
                hub.seats[n].outlet.put(order | {"onwards": stops[place + 1 :]}, steps)

        snapshot = Snapshot(self.sent.snapshot if changes and self.sent else None, self._keep)
        self.sent = None
        sums = _Sums()
        size = self._send(snapshot, sums)

        # Before the ranks meet, so that rank 0 sees at once if a worker fails.
        replies = meeting.wait(partial(hub.replies, [hub.seats[n] for n in workers])) if hub else []
        expected, faults = sums.fingerprints(meeting, roster), None
        if meeting.leads:
            members = [roster.members[n] for n in workers]
            faults = roster.faults(members, [data for _, data in replies], expected)
        name = secrets.token_hex(8)
        told = meeting.round.gather((name, faults, size, snapshot.compared, snapshot.changed))
        size, compared, changed = (sum(each[n] for each in told) for n in (2, 3, 4))
        self.delivered.bytes_sent += size
        if compared:
            self.delivered.changed = changed / compared
        self.sent = _Sent(told[0][0], roster.keys, snapshot, expected)
        return dict(told[0][1])

    def _send(self, snapshot: Snapshot, sums: _Sums) -> int:
        meeting, relay, size = self._meeting, self._relay, 0
        rounded = set().union(*(share.rounded for share in self._roster.shares))
        for bundles in self._outbox.steps(self._roster.plan):
            for fresh in bundles:
                sums.add(fresh)
                classes = fresh.plan.classes
                if relay.reaches(classes):
                    for bundle in snapshot.bundles(fresh.parcels, rounded):
                        relay.send(self._next_step, classes, bundle)
                        size += memoryview(bundle).nbytes
                snapshot.note(fresh.parcels)
                meeting.watch.advance()
                meeting.watch.require_sound()
                if relay.unsent() > _UNSENT_BYTES:
                    meeting.wait(partial(relay.drain_to, _UNSENT_BYTES))
            self._next_step += 1
        snapshot.seal()
        return size

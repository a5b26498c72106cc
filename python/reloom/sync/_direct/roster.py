"""Who the workers are and what each holds, as every rank knows it."""

import base64
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from reloom._error import Error
from reloom.distributed._round import SharedError
from reloom.sync._direct import shares
from reloom.sync._direct.hub import Hub, Peer, worker_name
from reloom.sync._direct.links import Address, Message
from reloom.sync._direct.meeting import Meeting
from reloom.sync._direct.protocols import Header

if TYPE_CHECKING:
    from reloom.distributed._outbox import Outbox


class Member(NamedTuple):
    url: str
    rank: int
    share: int
    """The class of its share."""

    @property
    def name(self) -> str:
        return worker_name(self.url, self.rank)


class Roster:
    def __init__(
        self,
        meeting: Meeting,
        outbox: "Outbox",
        peers: Sequence[Peer],
        address: Address,
        earlier: "Roster | None",
    ) -> None:
        """A collective, which asks the workers. Only what `earlier` lacks is sent."""
        self.peers, self.address = peers, address
        self._tensors = outbox.tensors
        if earlier is not None and earlier._tensors != self._tensors:
            earlier = None
        self.headers: list[Header] = (
            earlier.headers if earlier else shares.headers_of(self._tensors)
        )
        self._packed: bytes = earlier._packed if earlier else shares.packed(self._tensors)
        self._key: str = earlier._key if earlier else shares.key_of(self._packed)
        known = dict(zip(earlier.keys[1:], earlier.shares, strict=True)) if earlier else {}
        # A failure may have left some ranks with a later roster than others.
        everywhere = set.intersection(*map(set, meeting.round.gather(list(known))))

        described, sent = self._ask(meeting, sorted(everywhere)) if meeting.leads else ([], {})
        described = meeting.share(described)
        keys = sorted({key for _, _, key in described})
        for key in keys:
            if key not in everywhere:
                text = meeting.share(base64.b64encode(sent.get(key, b"")).decode())
                known[key] = shares.Share(base64.b64decode(text), self.headers)
        self.keys: list[str] = [self._key, *keys]
        """Of the served tensors, and of each class."""
        self.shares: list[shares.Share] = [known[key] for key in keys]
        self.members = [Member(url, rank, keys.index(key)) for url, rank, key in described]
        self.urls = list(dict.fromkeys(member.url for member in self.members))
        self.plan = outbox.plan([s.text for s in self.shares], [m.share for m in self.members])
        engines = {frozenset(m.share for m in self.members if m.url == u): u for u in self.urls}
        for classes, url in engines.items():
            self._require_taken(url, [self.shares[each] for each in classes])

    def call(self, meeting: Meeting, request: Message) -> Hub:
        """On rank 0. A worker that holds something else by now refuses."""

        def request_of(url: str) -> Message:
            held = [self.keys[1 + member.share] for member in self.members if member.url == url]
            return request | {"headers": self._key, "shares": held}

        hub = meeting.hub(self.peers, self.address)
        hub.call(request_of)
        return hub

    def faults(
        self,
        members: Iterable[Member],
        found: Iterable[bytes],
        expected: Sequence[bytes],
        excuse_unknown: bool = False,
    ) -> dict[str, str]:
        """For each engine with a wrong fingerprint, its first such worker and the tensors."""
        faults: dict[str, str] = {}
        for member, fingerprint in zip(members, found, strict=True):
            if member.url in faults:
                continue
            ours = expected[member.share]
            if names := shares.difference(fingerprint, ours, self.headers, excuse_unknown):
                faults[member.url] = f"{member.name} differs in {names}"
        return faults

    def grades(self, urls: Sequence[str], found: Sequence[bytes] = ()) -> dict[str, int]:
        """How many served tensors have each grade as their weakest. No worker takes the unused.
        `found` has each worker's fingerprint, with what it does not know."""
        weakest: dict[int, int] = {}
        for share in {member.share for member in self.members if member.url in urls}:
            for tensor, grade in self.shares[share].grades.items():
                weakest[tensor] = max(shares.GRADES.index(grade), weakest.get(tensor, 0))
        for member, fingerprint in zip(self.members, found, strict=False):
            if member.url in urls:
                unknown = shares.unknown_in(fingerprint, self.headers)
                weakest |= dict.fromkeys(unknown, shares.GRADES.index("unknown"))
        counts = Counter(shares.GRADES[grade] for grade in weakest.values())
        return dict(counts + Counter(unused=len(self.headers) - len(weakest)))

    def _require_taken(self, url: str, own: Sequence[shares.Share]) -> None:
        """What an engine drops is in no digest, so its old values would pass the proof."""
        taken = set().union(*(share.grades for share in own))
        if halved := taken.intersection(self.plan.unheld()):
            name = self.headers[min(halved)].name
            raise SharedError(f"{url}: its workers together take only a part of {name}")
        dropped = {_kin(h.name): h.name for n, h in enumerate(self.headers) if n not in taken}
        for tensor in sorted(set().union(*(s.beside_gaps for s in own))) if dropped else ():
            if lost := dropped.get(_kin(neighbour := self.headers[tensor].name)):
                raise SharedError(
                    f"{url}: its loader drops {lost}, and leaves a gap beside {neighbour}"
                )

    def _ask(
        self, meeting: Meeting, known: list[str]
    ) -> tuple[list[tuple[str, int, str]], dict[str, bytes]]:
        hub = meeting.hub(self.peers, self.address)
        hub.call(lambda _: {"do": "describe", "headers": self._key, "known": known}, self._packed)
        replies = meeting.wait(lambda: hub.replies(hub.seats))
        meeting.wait(hub.finish)
        described = [
            (seat.url, seat.rank, reply["share"])
            for seat, (reply, _) in zip(hub.seats, replies, strict=True)
        ]
        nothing = shares.key_of(shares.packed({}))
        for peer in self.peers:
            if all(key == nothing for url, _, key in described if url == peer.url):
                raise Error(f"{peer.url}: its loader takes none of the model's tensors")
        return described, {reply["share"]: data for reply, data in replies}


def _kin(name: str) -> str:
    """The same for tensors that engines fuse: a block's projections, or a layer's experts."""
    return re.sub(r"(?:(?<=experts)\.\d+)?\.[^.]+(\.[^.]+)$", r"\1", name)

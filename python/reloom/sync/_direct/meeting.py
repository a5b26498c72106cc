"""One collective call of the direct route, as a trainer's rank takes part in it."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from reloom.distributed._round import Round, in_background
from reloom.sync._direct.hub import Hub, Peer
from reloom.sync._direct.links import Address
from reloom.sync._direct.watch import CLOSED, BrokenOff, Watch

if TYPE_CHECKING:
    from reloom.distributed._outbox import Outbox

T = TypeVar("T")

# The first error that any rank reports is everyone's, and a broken link is seldom the cause. So a
# rank that fails by itself goes first, then rank 0, which hears the workers, and then the rest.
_FIRST_RANK_WAITS_S = 0.1
_OTHERS_WAIT_S = 1.0


class Meeting:
    def __init__(self, current: Round, timeout: float) -> None:
        self.round, self.timeout = current, timeout
        self.leads = current.rank == 0
        self.watch = Watch(current.advance)
        if current.size > 1:
            self.watch.at_end(lambda: self.watch.spawn(self._tell_the_ranks))

    def hub(self, peers: Sequence[Peer], address: Address) -> Hub:
        return Hub(self.watch, peers, address, self.timeout)

    def share(self, value: Any) -> Any:
        """A collective: gives every rank the first one's value."""
        return self.round.gather(value if self.leads else None)[0]

    def wait(self, call: Callable[[], T]) -> T:
        """For what waits on the workers, unless a rank fails first."""
        return self.round.result(in_background(call))

    def _tell_the_ranks(self) -> None:
        """On a thread, since this rank may be waiting for one that has died."""
        if (failure := self.watch.failure) in (None, CLOSED):
            return
        time.sleep(min(_FIRST_RANK_WAITS_S if self.leads else _OTHERS_WAIT_S, self.timeout / 2))
        self.round.abort(f"rank {self.round.rank}: {failure}")


@contextlib.contextmanager
def meet(outbox: "Outbox", timeout: float) -> Iterator[Meeting]:
    """Whatever happens, it closes every link, which frees the workers."""
    with outbox.together() as current:
        meeting = Meeting(current, timeout)
        try:
            with contextlib.closing(meeting.watch):
                yield meeting
                meeting.watch.require_sound()
        except BrokenOff:
            if current.size > 1:
                # Until the ranks have agreed on the cause.
                current.result(Future())
            raise

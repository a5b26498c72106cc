"""One collective call, which ends the same way on every rank.

Ranks agree through torch's store, which still works when a process group has broken.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, TypeVar

from reloom._error import Error

T = TypeVar("T")

_SUCCESS = "ok"
_POLL_S = 0.05
_LINGER_S = 2.0
_STORE_LOST = (
    "the ranks lost torch.distributed's store; the process that hosts it, usually rank 0, has "
    "died or stalled"
)


def in_background(function: Callable[[], T]) -> futures.Future[T]:
    """An executor will not do: its threads keep the process from exiting if a call is stuck."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="reloom", daemon=True).start()
    return future


class SharedError(Error):
    """Its message is the same on every rank already."""


class Round:
    def __init__(self, store: Any, rank: int, size: int, timeout: float) -> None:
        """The keys of `store` are this round's alone."""
        self.rank = rank
        self.size = size
        self._store = store
        self._timeout = timeout
        self._store_lost = False
        self._meetings = 0
        self._advanced = False
        self._checked = time.monotonic()
        self.outcome: str | None = None

    def advance(self) -> None:
        """Notes that work got done, which restarts everyone's timeout. Any thread may call it."""
        self._advanced = True

    def pulse(self) -> None:
        """For the calling thread's own long loops: advances, and raises if any rank has failed."""
        self.advance()
        if time.monotonic() - self._checked > _POLL_S:
            self._check()

    def _check(self) -> int:
        """Raises if any rank has failed. Returns a number that grows while any makes progress."""
        advanced, self._advanced = self._advanced, False
        self._checked = time.monotonic()

        def look() -> tuple[str | None, int]:
            store = self._store
            outcome = store.get("outcome").decode() if store.check(["outcome"]) else None
            if advanced:
                return outcome, store.add("progress", 1)
            return outcome, int(store.get("progress")) if store.check(["progress"]) else 0

        outcome, progress = self._ask(look)
        if outcome not in (None, _SUCCESS):
            raise SharedError(outcome)
        return progress

    def result(self, future: futures.Future[T], awaited: Callable[[], Iterable[int]] = list) -> T:
        """Waits for background work, unless a rank fails first."""
        self._wait(lambda: bool(futures.wait([future], _POLL_S).done), awaited)
        return future.result()

    def gather(self, value: Any, dst: int | None = None) -> list[Any]:
        """Waits for all ranks. Gives each rank's JSON value to `dst`, or to all if it is None."""
        meeting, store = self._meetings, self._store
        self._meetings += 1
        keys = [f"{meeting}/{rank}" for rank in range(self.size)]
        text = json.dumps(value)

        def arrive() -> None:
            store.set(keys[self.rank], text)
            if store.add(f"{meeting}/count", 1) == self.size:
                store.set(f"{meeting}/full", "1")

        def absent() -> list[int]:
            return self._ask(lambda: [n for n, key in enumerate(keys) if not store.check([key])])

        self._ask(arrive)
        self._wait(lambda: self._ask(lambda: self._appears(f"{meeting}/full", _POLL_S)), absent)
        if dst not in (None, self.rank):
            return []
        return [json.loads(text) for text in self._ask(lambda: store.multi_get(keys))]

    def barrier(self) -> None:
        self.gather(None, dst=-1)

    def abort(self, failure: str) -> None:
        """Proposes a failure from any thread. Every rank raises it at its next wait."""
        with contextlib.suppress(SharedError):
            self._ask(lambda: self._store.compare_set("outcome", "", failure))

    def end(self, failure: str | None) -> str | None:
        """Proposes a failure, or success. Returns the failure that all ranks take, if any: the
        first proposal wins."""
        if self.outcome is None:
            proposal = failure or _SUCCESS
            try:
                agreed = self._ask(lambda: self._store.compare_set("outcome", "", proposal))
            except SharedError:
                self.outcome = _STORE_LOST
            else:
                self.outcome = agreed.decode()
                with contextlib.suppress(SharedError):
                    self._ask(self._leave)
        return None if self.outcome == _SUCCESS else self.outcome

    def _leave(self) -> None:
        store, succeeded = self._store, self.outcome == _SUCCESS
        # A failed round keeps its keys, for a stalled rank to find when it wakes.
        for meeting in range(self._meetings if succeeded else 0):
            store.delete_key(f"{meeting}/{self.rank}")
        if store.add("left", 1) == self.size:
            store.set("empty", "1")
        # The store usually lives in rank 0, and must not exit with it before the others have read.
        if (
            self.rank == 0
            and self._appears("empty", min(_LINGER_S, self._timeout / 4))
            and succeeded
        ):
            meetings = [f"{n}/{key}" for n in range(self._meetings) for key in ("count", "full")]
            for key in [*meetings, "progress", "outcome", "left", "empty"]:
                store.delete_key(key)

    def _appears(self, key: str, seconds: float) -> bool:
        # The store's own wait would lock out the trainer's threads, and logs each timeout.
        deadline, pause = time.monotonic() + seconds, 0.0005
        while not self._store.check([key]):
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, _POLL_S / 2)
        return True

    def _wait(self, done: Callable[[], bool], awaited: Callable[[], Iterable[int]]) -> None:
        progress, since = None, time.monotonic()
        while not done():
            if (latest := self._check()) != progress:
                progress, since = latest, time.monotonic()
            elif time.monotonic() - since > self._timeout:
                ranks = ", ".join(f"rank {rank}" for rank in list(awaited())[:8])
                raise Error(
                    f"nothing moved for {self._timeout:g} s while it waited for "
                    f"{ranks or 'the others'}; a rank has died or stalled, or skipped this call"
                )

    def _ask(self, request: Callable[[], T]) -> T:
        """A frozen host never answers, so requests are made from another thread."""
        if self._store_lost:
            raise SharedError(_STORE_LOST)
        try:
            return in_background(request).result(self._timeout)
        except (RuntimeError, OSError, futures.TimeoutError) as error:
            self._store_lost = True
            raise SharedError(_STORE_LOST) from error

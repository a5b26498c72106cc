"""Stopping the engines for an update, and what they are left as when it ends or fails."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from reloom._error import Error
from reloom.sync._calls import run_all, start
from reloom.sync._fleet import Fleet, log
from reloom.sync._found import Found
from reloom.sync._http import Server

Rollouts = Literal["abort", "finish", "continue"]
Pulse = Callable[[], None]


class Pausing(Fleet, ABC):
    def __init__(
        self, urls: str | Sequence[str], *, rollouts: Rollouts = "abort", **options: Any
    ) -> None:
        super().__init__(urls, **options)
        if rollouts not in ("abort", "finish", "continue"):
            raise Error(f"unknown rollouts {rollouts!r}; choose abort, finish or continue")
        self._rollouts = rollouts
        self._left_paused = False
        self._updates = 0
        self._found: dict[Server, Found] = {}
        # Those that this client may have paused, and that do not say so themselves.
        self._unmarked: set[Server] = set()

    def _find(self) -> None:
        def find(server: Server) -> Found:
            found = Found.of(*self._state(server))
            if server in self._unmarked and not self._found[server].paused_by_user:
                found = replace(found, paused_by_user=False)
            self._recover(server, found)
            return found

        self._found = dict(zip(self._servers, self._each("asking the engine", find), strict=True))

    def _paused_by_user(self) -> list[str]:
        return [server.url for server, found in self._found.items() if found.paused_by_user]

    def _require_serving(self, server: Server) -> None:
        found = Found.of(*self._state(server))
        if found.unfinished:
            raise Error("its last update did not finish; send it again first")
        if found.paused:
            raise Error("it is paused, and would not answer; resume it first")

    def _stop(self, pulse: Pulse) -> list[str]:
        """Pauses and marks all. Gives those whose rollouts should have finished, and did not."""
        late = self._wait_for_rollouts() if self._rollouts == "finish" else {}
        pulse()

        def stop(server: Server) -> None:
            # In this order, or the replies to aborted requests would name the mark as a version.
            self._hold(server)
            self._mark(server)

        self._each("pausing", stop)
        # Or their requests might reach the engines in the middle of the update.
        run_all({url: wait.result for url, wait in late.items()}, "pausing", self._timeout)
        return list(late)

    def _wait_for_rollouts(self) -> dict[str, futures.Future[None]]:
        """Gives the waits that have outlasted the timeout, by URL."""
        # A paused engine finishes nothing, and a marked one would do so on a mix of weights.
        waits = {
            server: start(partial(self._let_finish, server))
            for server, found in self._found.items()
            if not (found.paused or found.unfinished)
        }
        done, _ = futures.wait(waits.values(), self._timeout, futures.FIRST_EXCEPTION)
        for server, wait in waits.items():
            if wait in done and wait.exception():
                raise Error(f"letting rollouts finish: {server.url}: {wait.exception()}")
        late = {server.url: wait for server, wait in waits.items() if wait not in done}
        if late:
            log.warning(
                "rollouts at %s did not finish within %g s, and are aborted",
                ", ".join(late),
                self._timeout,
            )
        return late

    def _hold(self, server: Server) -> None:
        # A user's pause holds a rollout that has begun only if its mode asked for just that.
        # After a wait there may still be some: vLLM leaves those that it preempted in its queue.
        self._pause(server, self._found[server].paused_by_user or self._rollouts == "continue")

    def _mark(self, server: Server) -> None:
        if server in self._unmarked and (mark := self._found[server].mark):
            self._set_version(server, mark)
            self._unmarked.discard(server)

    @contextmanager
    def _paused_on_failure(self, sends: bool, tidy_up: Callable[[], None]) -> Iterator[None]:
        self._left_paused = True
        self._unmarked.update(self._found)
        try:
            yield
        except BaseException as error:
            if sends:
                # Some may have resumed already, or never have paused.
                with suppress(Exception):
                    tidy_up()
                self._try_each(self._hold, self._mark)
            if not isinstance(error, Exception):
                raise
            raise Error(
                f"the update failed: {error}. Every engine that can be reached stays paused, and "
                "may hold a mix of weights; send the update again"
            ) from (None if isinstance(error, Error) else error)
        self._left_paused = False
        self._updates += 1
        self._unmarked.clear()

    def _publish(self, version: str | int | None, pulse: Pulse) -> None:
        def commit(server: Server) -> None:
            label = self._found[server].version if version is None else str(version)
            if label is not None:
                self._set_version(server, label)

        def resume(server: Server) -> None:
            if not self._found[server].paused_by_user:
                self._resume(server)

        pulse()
        self._each("dropping caches", self._drop_caches)
        self._unmarked.update(self._servers)
        for doing, step in (("setting the version", commit), ("resuming", resume)):
            pulse()
            self._each(doing, step)

    def _recover(self, server: Server, found: Found) -> None:
        """Readies a server for new requests after any earlier failure. It may still be serving."""

    def _drop_caches(self, server: Server) -> None:
        """After the weights have changed, if pausing does not do enough."""

    @abstractmethod
    def _state(self, server: Server) -> tuple[bool, str | None]:
        """Whether it is paused, and its weights' version, if it keeps one."""

    @abstractmethod
    def _let_finish(self, server: Server) -> None:
        """Holds new requests back, and returns once the running ones have ended, however late."""

    @abstractmethod
    def _pause(self, server: Server, keep: bool) -> None:
        """Stops generation and drops caches. Requests are aborted, or kept to be computed anew."""

    @abstractmethod
    def _set_version(self, server: Server, version: str) -> None: ...

    @abstractmethod
    def _resume(self, server: Server) -> None: ...

"""The servers of one client, and how they are asked all at once."""

import logging
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import partial
from typing import TypeVar

from reloom._error import Error
from reloom.sync._calls import run_all, start
from reloom.sync._http import Server

T = TypeVar("T")

# Tidying up after a failure must not hold back its report.
TIDY_UP_S = 5.0
log = logging.getLogger("reloom.sync")


class Fleet:
    """In its subclasses, a method that takes a `Server` runs for all of them at once, on threads,
    under the timeout."""

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        api_key: str | None = None,
        timeout: float = 300.0,
        master_address: str | None = None,
        master_port: int = 0,
    ) -> None:
        if not 0 < timeout < float("inf"):
            raise Error(f"timeout is {timeout}; it must be a positive number of seconds")
        listed = [urls] if isinstance(urls, str) else urls
        self._servers = [Server(url, api_key, timeout) for url in listed]
        if not self._servers or len({server.url for server in self._servers}) < len(self._servers):
            raise Error("give the URL of at least one engine, and of each only once")
        self._timeout = timeout
        self._master_address, self._master_port = master_address, master_port

    def __repr__(self) -> str:
        return f"<reloom.sync.{type(self).__name__}: {', '.join(s.url for s in self._servers)}>"

    def _each(self, doing: str, call: Callable[[Server], T]) -> list[T]:
        return run_all({s.url: partial(call, s) for s in self._servers}, doing, self._timeout)

    def _try_each(self, *calls: Callable[[Server], object]) -> None:
        running = [start(partial(call, server)) for call in calls for server in self._servers]
        futures.wait(running, min(TIDY_UP_S, self._timeout))

    def _own_address(self) -> str:
        """Where workers find this process."""
        if self._master_address is not None:
            return self._master_address
        addresses = set(self._each("finding the route", Server.local_address))
        if len(addresses) > 1:
            raise Error(f"the engines are reached from {sorted(addresses)}; set master_address")
        return addresses.pop()

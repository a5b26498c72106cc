"""The clients' end of the direct route, whose digests also prove a folder and a check."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

from reloom import _options
from reloom._error import Error
from reloom.distributed._outbox import Outbox
from reloom.sync._admitting import Admitting, Terms
from reloom.sync._direct.sender import Direct, Peer
from reloom.sync._http import Server
from reloom.sync._served import Served
from reloom.sync._sources import Source


class Proving(Admitting, ABC):
    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        bucket_size: _options.Size = "512MiB",
        deltas: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(urls, **options)
        self._bucket_size = _options.size(bucket_size)
        self._direct = Direct(timeout=self._timeout, deltas=deltas)

    def _outbox(self, model: Source, terms: Terms) -> Outbox:
        """A collective, which checks every value."""
        with model.together():
            form = self._form(terms)
            # The route's own watchdog must come first, since it knows whom it waits for.
            outbox = Outbox(model.source, form, self._bucket_size, terms.held_in, 2 * self._timeout)
        outbox.check()
        return outbox

    def _meet_workers(self, model: Source, outbox: Outbox, served: list[Served]) -> None:
        """A collective, in which they say what they hold. They may be serving."""
        peers, address = [], None
        with model.together():
            if model.sends:
                address = self._own_address()
                peers = [
                    Peer(server.url, one.workers, partial(self._call_workers, server))
                    for server, one in zip(self._servers, served, strict=True)
                ]
        try:
            self._direct.prepare(outbox, peers, address, self._master_port)
        except Error as error:
            raise Error(
                f"{error}. With route='stock', Reloom uses only the engines' own protocol, and "
                "proves nothing"
            ) from None

    @abstractmethod
    def _call_workers(self, server: Server, request: str) -> None:
        """Has all of its workers handle the request at once, however long that takes."""

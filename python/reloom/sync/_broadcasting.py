"""The stock route: whole tensors, from one rank to every worker, by the engines' own protocol."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent import futures
from functools import partial
from typing import Any, Protocol

import torch

from reloom._core import Offer
from reloom._error import Error
from reloom.sync._calls import run_all, start
from reloom.sync._fleet import TIDY_UP_S, Fleet
from reloom.sync._http import Server
from reloom.sync._served import Served
from reloom.sync._sources import Bucket


class Transport(Protocol):
    """The sender's end of an update group, in which it is rank 0."""

    device: torch.device
    advice: str
    """What to look at when the group does not form."""

    def join(self) -> None:
        """Does the sender's part while the workers join. Runs on a thread of its own."""

    def send(self, tensors: list[torch.Tensor]) -> None:
        """Broadcasts each in turn, and returns once all have left. Runs on a thread of its own."""

    def close(self) -> None:
        """Breaks off a `join` or `send` in progress, and so frees the workers that wait in it."""


class Broadcasting(Fleet, ABC):
    _transport: Transport | None = None

    def _disband(self) -> None:
        transport, self._transport = self._transport, None
        if transport is not None:
            futures.wait([start(transport.close)], TIDY_UP_S)
            self._try_each(partial(self._leave, transport=transport))

    def _require_carried(self, served: list[Served], dtypes: set[str]) -> None:
        for server, one in zip(self._servers, served, strict=True):
            if foreign := sorted(dtype for dtype in dtypes if not self._carries(one, dtype)):
                raise Error(
                    f"{server.url}: its update group cannot carry {', '.join(foreign)}; use the "
                    "direct route, or update_from_disk"
                )

    def _connect(self, served: list[Served], pulse: Callable[[], None]) -> None:
        if self._transport is not None:
            return
        pulse()
        address = self._own_address()
        world = 1 + sum(one.workers for one in served)
        self._transport = transport = self._listen(address, self._master_port, world, served)
        calls, offset = {}, 1
        for server, one in zip(self._servers, served, strict=True):
            calls[server.url] = partial(self._join, server, transport, offset)
            offset += one.workers
        try:
            run_all(calls | {"the sender": transport.join}, "forming the group", self._timeout)
            pulse()
            self._try_out(served)
        except BaseException as error:
            self._disband()
            if not isinstance(error, Error):
                raise
            raise Error(f"{error}. {transport.advice}") from None

    def _send(self, bucket: Bucket, receive: Callable[..., None]) -> None:
        transport = self._transport
        assert transport is not None
        bucket = [(name, tensor.to(transport.device).contiguous()) for name, tensor in bucket]
        if transport.device.type == "cuda":
            # The sending thread has another current stream.
            torch.cuda.current_stream(transport.device).synchronize()
        names = [name for name, _ in bucket]
        dtypes = [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket]
        shapes = [list(tensor.shape) for _, tensor in bucket]
        calls = {s.url: partial(receive, s, names, dtypes, shapes) for s in self._servers}
        # Not every backend knows the dtypes of 8 bits.
        tensors = [each.view(torch.uint8) if each.itemsize == 1 else each for _, each in bucket]
        calls["the broadcast"] = partial(transport.send, tensors)
        run_all(calls, f"sending the bucket that starts with {names[0]}", self._timeout)

    def _joined(self, offer: Offer) -> list[list[str]]:
        """The groups of tensors that must each arrive in one request."""
        return []

    def _try_out(self, served: list[Served]) -> None:
        """Shows that a new group can carry a tensor, if joining does not. Changes no weight."""

    @abstractmethod
    def _carries(self, served: Served, dtype: str) -> bool:
        """Whether its workers can receive a tensor of the dtype that torch calls so."""

    @abstractmethod
    def _listen(self, address: str, port: int, world: int, served: list[Served]) -> Transport:
        """Opens a group's rendezvous on that address alone, without waiting. Port 0 is any."""

    @abstractmethod
    def _join(self, server: Server, transport: Any, rank_offset: int) -> None: ...

    @abstractmethod
    def _leave(self, server: Server, transport: Any) -> None: ...

    @abstractmethod
    def _begin(self, server: Server) -> None:
        """An earlier update may have begun and never ended."""

    @abstractmethod
    def _receive(
        self, server: Server, names: list[str], dtypes: list[str], shapes: list[list[int]]
    ) -> None:
        """Has the server take one bucket from the broadcast that runs meanwhile."""

    @abstractmethod
    def _end(self, server: Server) -> None: ...

"""TCP connections that carry messages: a JSON object, and bytes to go with it.

Plain sockets, since a torch group cannot be broken off, connects every pair of its members, and
ties the trainer's version of torch to the engine's.
"""

import hmac
import json
import socket
import struct
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from reloom._error import Error
from reloom.sync._direct.watch import Watch

Message = dict[str, Any]
Address = tuple[str, int]

_SIZES = struct.Struct("<IQ")
_LONGEST_HELLO = 4096
_LONGEST_MESSAGE = 64 << 20
_LONGEST_PAYLOAD = 16 << 30


class LinkBroke(Error):
    pass


class Link:
    """One thread may send while another receives."""

    def __init__(self, connection: socket.socket, peer: str) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket, self.peer = connection, peer

    def send(self, message: Message, payload: Any = b"") -> None:
        text, data = json.dumps(message).encode(), memoryview(payload)
        try:
            self.socket.sendall(_SIZES.pack(len(text), data.nbytes) + text)
            if data.nbytes:
                self.socket.sendall(data)
        except OSError as error:
            raise self._broke(str(error)) from None

    def next_message(self, longest: int = _LONGEST_MESSAGE) -> tuple[Message, int]:
        """With the size of its payload, which must be read next."""
        length, size = _SIZES.unpack(self.read(_SIZES.size))
        if length > longest or size > _LONGEST_PAYLOAD:
            raise self._broke("a message is too long")
        try:
            message = json.loads(self.read(length))
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise self._broke("a message is damaged")
        return message, size

    def receive(self) -> tuple[Message, bytearray]:
        message, size = self.next_message()
        return message, self.read(size)

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            try:
                count = self.socket.recv_into(rest, 0, socket.MSG_WAITALL)
            except OSError as error:
                raise self._broke(str(error)) from None
            if count == 0:
                raise self._broke("it was closed")
            rest = rest[count:]
        return data

    def _broke(self, why: str) -> LinkBroke:
        return LinkBroke(f"the link with {self.peer} broke: {why}")


def dial(address: Address, peer: str, hello: Message, timeout: float) -> Link:
    """`hello` holds the call's token."""
    try:
        connection = socket.create_connection(address, timeout)
    except OSError as error:
        raise Error(
            f"cannot reach {peer} at {address[0]}, port {address[1]}: {error}; master_address must "
            "be on a network that all ranks and workers share"
        ) from None
    connection.settimeout(None)
    link = Link(connection, peer)
    try:
        link.send(hello)
    except LinkBroke:
        connection.close()
        raise
    return link


def listen(
    watch: Watch, address: Address, token: str, attend: Callable[[Link, Message], None]
) -> Address:
    """On that address alone, until the watch ends. Each caller that knows the token is attended on
    a thread of its own; any other is dropped, and disturbs nothing."""
    try:
        family = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, OverflowError) as error:
        raise Error(
            f"cannot listen on {address[0]}, port {address[1]}: {error}; set master_address and "
            "master_port"
        ) from None

    def greet(connection: socket.socket) -> None:
        with watch.owning(connection):
            try:
                link = Link(connection, "a caller")
                hello, _ = link.next_message(_LONGEST_HELLO)
            except (LinkBroke, OSError):
                return
            if hmac.compare_digest(ascii(hello.get("token")), ascii(token)):
                attend(link, hello)

    def accept() -> None:
        with watch.owning(listener):
            while True:
                watch.spawn(partial(greet, listener.accept()[0]))

    bound = address[0], listener.getsockname()[1]
    watch.spawn(accept)
    return bound


class Outlet:
    """Messages that leave on a thread of their own, so that a slow peer holds up no other."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._queue: SimpleQueue[tuple[Message, Any] | None] = SimpleQueue()
        self.waiting: deque[tuple[Message, int]] = deque()
        """Those that have not left, with their payloads' sizes. For the condition of a wait."""
        watch.at_end(partial(self._queue.put, None))

    def put(self, message: Message, payload: Any = b"") -> None:
        with self._watch.changing():
            self.waiting.append((message, memoryview(payload).nbytes))
            self._queue.put((message, payload))

    def pour_into(self, link: Link) -> None:
        """Until the watch ends."""
        while entry := self._queue.get():
            link.send(*entry)
            del entry
            with self._watch.changing():
                self.waiting.popleft()

"""The threads and sockets of one call, which fail together and end together."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterator

from reloom._error import Error

CLOSED = "the call has ended"


class BrokenOff(Error):
    """Something failed on another thread, or in another process."""


def reason_of(error: BaseException) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


class Watch:
    def __init__(self, on_advance: Callable[[], None] = lambda: None) -> None:
        self._on_advance = on_advance
        self._changed = threading.Condition()
        self._ended = threading.Event()
        self._sockets: set[socket.socket] = set()
        self._wakers: list[Callable[[], None]] = []
        self.failure: str | None = None
        self.moved = time.monotonic()

    def advance(self) -> None:
        self.moved = time.monotonic()
        self._on_advance()

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """For a change to anything that a wait looks at."""
        with self._changed:
            yield
            self._changed.notify_all()

    def wait(self, done: Callable[[], object]) -> None:
        """It has no timeout of its own: a watchdog ends it."""
        with self._changed:
            self._changed.wait_for(lambda: self.failure is not None or done())
            self.require_sound()

    def require_sound(self) -> None:
        if self.failure is not None:
            raise BrokenOff(self.failure)

    def spawn(self, work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.fail(reason_of(error))

        threading.Thread(target=run, name="reloom-sync", daemon=True).start()

    def every(self, seconds: float, look: Callable[[], None]) -> None:
        """Starts a watchdog, which runs until the call ends or `look` raises."""

        def run() -> None:
            while not self._ended.wait(seconds):
                look()

        self.spawn(run)

    def at_end(self, wake: Callable[[], None]) -> None:
        """For a thread that waits on something else than a socket."""
        with self._changed:
            self.require_sound()
            self._wakers.append(wake)

    @contextlib.contextmanager
    def owning(self, connection: socket.socket) -> Iterator[None]:
        """Closes the socket afterwards. Until then, the end wakes whatever waits on it."""
        with connection:
            try:
                with self._changed:
                    self.require_sound()
                    self._sockets.add(connection)
                yield
            finally:
                with self._changed:
                    self._sockets.discard(connection)
                # A forked child may have it open too.
                _shut(connection)

    def fail(self, reason: str) -> None:
        """The first reason stays."""
        with self.changing():
            self.failure = self.failure or reason
            for connection in self._sockets:
                _shut(connection)
            wakers, self._wakers = self._wakers, []
        self._ended.set()
        for wake in wakers:
            wake()

    def close(self) -> None:
        self.fail(CLOSED)


def _shut(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)

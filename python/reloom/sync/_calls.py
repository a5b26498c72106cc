"""Blocking calls side by side, under one deadline."""

import threading
from collections.abc import Callable, Mapping
from concurrent import futures
from typing import Any, TypeVar

from reloom._error import Error

T = TypeVar("T")

# When an engine fails, a broadcast breaks first, but the engine's reply says why.
_WAIT_FOR_REASONS_S = 0.5


def start(call: Callable[[], T]) -> futures.Future[T]:
    """On a daemon thread, since an executor's would keep a stalled process from ending."""
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            # Only the text is kept: a traceback would keep sockets and tensors alive.
            kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
            future.set_exception(Error(f"{kind}{error}"))

    threading.Thread(target=run, name="reloom-sync", daemon=True).start()
    return future


def run_all(calls: Mapping[str, Callable[[], Any]], doing: str, timeout: float) -> list[Any]:
    """Gives the results in order. Raises soon after the first failure, naming the calls' labels."""
    running = {label: start(call) for label, call in calls.items()}
    done, _ = futures.wait(running.values(), timeout, futures.FIRST_EXCEPTION)
    if any(future.exception() for future in done):
        futures.wait(running.values(), _WAIT_FOR_REASONS_S)
        reasons = [
            f"{label}: {future.exception()}"
            for label, future in running.items()
            if future.done() and future.exception()
        ]
        raise Error(f"{doing}: {'; '.join(reasons)}")
    if late := [label for label, future in running.items() if future not in done]:
        raise Error(f"{doing}: {', '.join(late)}: no reply within {timeout:g} s")
    return [future.result() for future in running.values()]

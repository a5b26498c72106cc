"""The ranks that hold one model, and the turns that their collective calls take."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from reloom._error import Error
from reloom.distributed._nccl import nccl_group
from reloom.distributed._round import Round, SharedError, in_background
from reloom.distributed._wire import NEVER, BatchedWire, GlooWire, Wire


class Team:
    def __init__(self, group: Any, timeout: float) -> None:
        if not 0 < timeout < math.inf:
            raise Error(f"timeout is {timeout}; it must be a positive, finite number of seconds")
        if group is None and not dist.is_initialized():
            self.rank, self._members, store = 0, [0], dist.HashStore()
        else:
            group = dist.group.WORLD if group is None else group
            self.rank = dist.get_rank(group)
            if self.rank < 0:
                raise Error("this process is not a member of the group")
            self._members = dist.get_process_group_ranks(group)
            store = dist.distributed_c10d._get_process_group_store(group)
        self.size = len(self._members)
        self.is_everyone = not dist.is_initialized() or self.size == dist.get_world_size()
        # Every rank makes its teams in the same order, so the counts agree.
        number = store.add(f"reloom/teams/{self.rank}", 1)
        self._store = dist.PrefixStore(f"reloom/{number}", store)
        self._timeout = timeout
        self._rounds = 0
        self._round: Round | None = None
        self._inner_failure: str | None = None
        self._paused = False
        self._wires: dict[str, Wire] = {}

    @contextlib.contextmanager
    def together(self) -> Iterator[Round]:
        """If any rank fails inside, all raise the same error. An inner block joins the outer."""
        if self._round is not None and self._paused:
            self._end(self._round, self._describe(GeneratorExit()))
        if self._round is not None:
            yield from self._join(self._round)
            return
        self._rounds += 1
        store = dist.PrefixStore(f"round{self._rounds}", self._store)
        current = self._round = Round(store, self.rank, self.size, self._timeout)
        try:
            yield current
            if self._paused or self._inner_failure:
                raise SharedError(self._inner_failure or self._describe(GeneratorExit()))
            current.barrier()
        except Exception as error:
            raise Error(self._end(current, self._describe(error))) from error
        except BaseException as error:
            self._end(current, self._describe(error))
            raise
        if failure := self._end(current, None):
            raise Error(failure)

    @contextlib.contextmanager
    def paused(self, current: Round) -> Iterator[None]:
        """While a consumer has control. If it makes another call, it has given this one up."""
        self._paused = True
        try:
            yield
        finally:
            if current is self._round:
                self._paused = False
        if current.outcome is not None:
            raise SharedError(current.outcome)

    def wire(self, current: Round, device: Any) -> Wire:
        """A collective. The connections are ours alone, so breaking them spares the trainer's."""
        if device.type not in self._wires:
            store = dist.PrefixStore(f"wire{self._rounds}", self._store)

            def connect() -> Wire:
                if self.size == 1:
                    return Wire()
                if device.type == "cpu":
                    return GlooWire(store, self.rank, self.size, self._timeout)
                group = nccl_group(store, self.rank, self._members, device, NEVER)
                return BatchedWire(group, device)

            current.barrier()
            self._wires[device.type] = current.result(in_background(connect))
        return self._wires[device.type]

    def _join(self, current: Round) -> Iterator[Round]:
        try:
            yield current
        except BaseException as error:
            # Only noted: an iterator is closed before the error that ended its loop is seen.
            if current is self._round:
                self._inner_failure = self._inner_failure or self._describe(error)
            raise

    def _describe(self, error: BaseException) -> str:
        if isinstance(error, SharedError):
            return str(error)
        if isinstance(error, GeneratorExit):
            return f"rank {self.rank} stopped reading the tensors before the last"
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        # A path may hold bytes that are not text.
        return f"rank {self.rank}: {kind}{error}".encode(errors="backslashreplace").decode()

    def _end(self, current: Round, failure: str | None) -> str | None:
        failure = current.end(failure)
        if current is self._round:
            self._round, self._inner_failure, self._paused = None, None, False
            # After the outcome is fixed, or a peer would report the closed connection instead.
            while failure and self._wires:
                self._wires.popitem()[1].close()
        return failure

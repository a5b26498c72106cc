"""The order of an update and what happens when it fails, for any kind of engine."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol, TypeVar

import torch

from reloom import _options, _tokens, _weights
from reloom._core import Offer
from reloom._error import Error
from reloom.sync import _check, _served
from reloom.sync._calls import run_all, start
from reloom.sync._found import Found
from reloom.sync._http import Server
from reloom.sync._served import Config, Served
from reloom.sync._sources import Bucket, kept_together, source_of
from reloom.sync._values import require_finite

T = TypeVar("T")
Self = TypeVar("Self", bound="Engine")

# Tidying up after a failure must not hold back its report.
_TIDY_UP_S = 5.0
# Where a save would refuse a merge, an update logs the figure.
_NOTABLE_SURVIVAL = 0.9


@dataclass(frozen=True)
class UpdateReport:
    """What a successful update leaves to know."""

    paused: list[str]
    """The engines that you had paused. They hold the new weights, and are yours to resume."""
    survived: float | None = None
    """With an adapter: the share of its update that is left in the engines' dtype."""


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


class Engine(ABC):
    """One or more servers of the same model. A subclass supplies the requests.

    A method that takes a `Server` runs for all of them at once, on threads, under the timeout.
    """

    _layout: ClassVar[str]
    _down_proj: str | None = None

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        serves: Any = None,
        api_key: str | None = None,
        dtype: str | None = None,
        quant: str | None = None,
        bucket_size: _options.Size = "512MiB",
        timeout: float = 300.0,
        master_address: str | None = None,
        master_port: int = 0,
    ) -> None:
        if not 0 < timeout < float("inf"):
            raise Error(f"timeout is {timeout}; it must be a positive number of seconds")
        if dtype not in (None, "bf16", "f16", "f32"):
            raise Error(f"unknown dtype {dtype!r}; choose bf16, f16, f32 or None")
        if quant not in (None, "mxfp4"):
            raise Error(f"unknown quant {quant!r}; choose mxfp4 or None")
        self._quant = quant
        listed = [urls] if isinstance(urls, str) else urls
        self._servers = [Server(url, api_key, timeout) for url in listed]
        if not self._servers or len({server.url for server in self._servers}) < len(self._servers):
            raise Error("give the URL of at least one engine, and of each only once")
        self._stated = None if serves is None else _served.stated_config(serves)
        self._dtype, self._bucket_size = dtype, _options.size(bucket_size)
        self._timeout = timeout
        self._master_address, self._master_port = master_address, master_port
        self._transport: Transport | None = None
        self._folder_configs: dict[str | None, Config] = {}
        self._left_paused = False
        self._found: dict[Server, Found] = {}
        # Those that this client may have paused, and that do not say so themselves.
        self._unmarked: set[Server] = set()

    def __repr__(self) -> str:
        return f"<reloom.sync.{type(self).__name__}: {', '.join(s.url for s in self._servers)}>"

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def update(self, source: Any, version: str | int | None = None) -> UpdateReport:
        """Sends an open checkpoint, or a LiveModel, for which every rank must call this.

        Engines resume only when all of them hold every tensor. After an error, call it again.
        """
        model = source_of(source, self._dtype, self._quant)
        served: list[Served] = []
        with model.together():
            if model.sends:
                served = self._admit(model.offer())
            held_in = model.share(self._dtypes(served))
        with _nothing_sent():
            survived = model.survival(self._layout, held_in)
            buckets = model.checked_buckets(
                self._layout, self._down_proj, self._bucket_size, held_in
            )
            with model.together():
                if model.sends:
                    self._find()
                    if all(one.joins_while_serving for one in served):
                        self._connect(served, model.pulse)
                paused = model.share(self._paused_by_user())
        with self._paused_on_failure(model.sends):
            with model.together():
                if model.sends:
                    self._each("pausing", self._pause_and_mark)
                    self._connect(served, model.pulse)
                    model.pulse()
                    self._each("starting the update", self._begin)
            with model.together(), closing(buckets):
                for bucket in kept_together(buckets, self._joined(model.offer())):
                    self._send(bucket, self._receive)
                    del bucket  # Or it would stay in memory while the next is filled.
            # Only now is it known that no rank failed.
            with model.together():
                if model.sends:
                    self._each("ending the update", self._end)
                    self._publish(version, model.pulse)
        if survived is not None and survived < _NOTABLE_SURVIVAL:
            logging.getLogger("reloom.sync").warning(
                "%.0f%% of the adapter's update survives in the engines' weights", 100 * survived
            )
        return UpdateReport(paused, survived)

    def update_from_disk(
        self, path: _options.StrPath, version: str | int | None = None
    ) -> UpdateReport:
        """Has the engines load a Hugging Face folder that they and this process see at one path."""
        folder = Path(os.path.abspath(path))
        weights = _weights.Weights(_options.open_core(folder))
        offer = Offer.of_folder(weights._core, folder)
        served = self._admit(offer)
        with _nothing_sent():
            require_finite(weights.tensors(self._layout), self._dtypes(served), offer)
            self._find()
        # Engines will name this folder as their model, perhaps after it has been deleted.
        self._read_config(str(folder))
        with self._paused_on_failure(sends=True):
            self._each("pausing", self._pause_and_mark)
            self._each("loading", lambda server: self._load(server, str(folder)))
            self._publish(version)
        return UpdateReport(self._paused_by_user())

    def probe(self) -> torch.Tensor:
        """The token ids, [B, T], that `check` uses by default: seeded, and past the window."""
        return _check.probe_tokens(self._config())

    def check(
        self, reference: Any, *, input_ids: Any = None, tolerance: float | None = None
    ) -> list[_check.CheckReport]:
        """Raises unless each engine's log-probabilities are within `tolerance` of the reference's,
        on average. Call it on one rank.

        `reference` is an open checkpoint; a tensor of logits [B, T, V] or of the log-probabilities
        of each next token [B, T - 1]; or a function from the ids to such a tensor.
        """
        if self._left_paused:
            raise Error("the last update failed and left the engines paused; send it again first")
        config = self._config()
        self._each("checking", self._require_serving)
        tokens, shape = _tokens.flatten(
            _check.probe_tokens(config) if input_ids is None else input_ids
        )
        if shape[-1] < 2 or not all(0 <= token < config["vocab_size"] for token in tokens):
            raise Error(f"input_ids needs two tokens or more, all below {config['vocab_size']}")
        ids = torch.tensor(tokens).view(-1, shape[-1])
        expected = _check.expected_log_probs(reference, ids, config["vocab_size"])
        found = self._each("checking", lambda server: self._log_probs(server, ids.tolist()))
        reports = [
            _check.compare(server.url, values, expected)
            for server, values in zip(self._servers, found, strict=True)
        ]
        if tolerance is None:
            exact = isinstance(reference, _weights.Weights) and self._dtype in (None, "f32")
            exact = exact and self._quant is None
            served = self._each("asking the engine", self._describe)
            exact = exact and self._dtypes(served) == ["f32"]
            tolerance = _check.FP32_TOLERANCE if exact else _check.TOLERANCE
        _check.require_close(reports, tolerance)
        return reports

    def close(self) -> None:
        """Ends the update group. It resumes nothing, and a later update makes a new group."""
        transport, self._transport = self._transport, None
        if transport is not None:
            futures.wait([start(transport.close)], _TIDY_UP_S)
            self._try_each(partial(self._leave, transport=transport))

    def _each(self, doing: str, call: Callable[[Server], T]) -> list[T]:
        return run_all({s.url: partial(call, s) for s in self._servers}, doing, self._timeout)

    def _try_each(self, *calls: Callable[[Server], object]) -> None:
        running = [start(partial(call, server)) for call in calls for server in self._servers]
        futures.wait(running, min(_TIDY_UP_S, self._timeout))

    def _read_config(self, path: str | None) -> Config | None:
        if config := _served.read_config(path):
            self._folder_configs[path] = config
        return self._folder_configs.get(path)

    def _configs(self, served: Served) -> list[Config]:
        """Every account of what a server runs. The weights must fit them all."""
        told = served.config or self._read_config(served.model_path)
        if not told and not self._stated:
            raise Error(
                "it does not tell its sizes or quantization, and its model, "
                f"{served.model_path!r}, is not an absolute path that can be read here; pass the "
                "config that it was launched with as serves="
            )
        return [
            _served.overridden(config, served.overrides)
            for config in (told, self._stated)
            if config
        ]

    def _config(self) -> Config:
        """The language model's."""
        configs = self._each("asking the engine", lambda s: self._configs(self._describe(s)))
        return _served.text_config(configs[0][0])

    def _dtypes(self, served: list[Served]) -> list[str]:
        return sorted({_served.dtype_of(one, self._configs(one)[0]) for one in served})

    def _admit(self, offer: Offer) -> list[Served]:
        def admit(server: Server) -> Served:
            served = self._describe(server)
            for config in self._configs(served):
                _served.require_match(served, config, offer)
            self._refuse_known_faults(served, offer)
            return served

        return self._each("nothing was sent", admit)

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

    def _pause_and_mark(self, server: Server) -> None:
        # In this order, or the replies to aborted requests would name the mark as their version.
        self._pause(server)
        self._mark(server)

    def _mark(self, server: Server) -> None:
        if server in self._unmarked and (mark := self._found[server].mark):
            self._set_version(server, mark)
            self._unmarked.discard(server)

    @contextmanager
    def _paused_on_failure(self, sends: bool) -> Iterator[None]:
        self._left_paused = True
        self._unmarked.update(self._found)
        try:
            yield
        except BaseException as error:
            if sends:
                # Some may have resumed already, or never have paused.
                with suppress(Exception):
                    self.close()
                self._try_each(self._pause, self._mark)
            if not isinstance(error, Exception):
                raise
            raise Error(
                f"the update failed: {error}. Every engine that can be reached stays paused, and "
                "may hold a mix of weights; send the update again"
            ) from (None if isinstance(error, Error) else error)
        self._left_paused = False
        self._unmarked.clear()

    def _connect(self, served: list[Served], pulse: Callable[[], None]) -> None:
        if self._transport is not None:
            return
        pulse()
        address = self._master_address
        if address is None:
            addresses = set(self._each("finding the route", Server.local_address))
            if len(addresses) > 1:
                raise Error(f"the engines are reached from {sorted(addresses)}; set master_address")
            address = addresses.pop()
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
            self.close()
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
        calls["the broadcast"] = partial(transport.send, [tensor for _, tensor in bucket])
        run_all(calls, f"sending the bucket that starts with {names[0]}", self._timeout)

    def _publish(self, version: str | int | None, pulse: Callable[[], None] = lambda: None) -> None:
        def commit(server: Server) -> None:
            label = self._found[server].version if version is None else str(version)
            if label is not None:
                self._set_version(server, label)

        def resume(server: Server) -> None:
            if not self._found[server].paused_by_user:
                self._resume(server)

        pulse()
        self._each("finishing the load", self._settle)
        self._unmarked.update(self._servers)
        for doing, step in (("setting the version", commit), ("resuming", resume)):
            pulse()
            self._each(doing, step)

    def _recover(self, server: Server, found: Found) -> None:  # noqa: B027
        """Readies a server for new requests after any earlier failure. It may still be serving."""

    def _joined(self, offer: Offer) -> list[list[str]]:
        """The groups of tensors that must each arrive in one request."""
        return []

    def _try_out(self, served: list[Served]) -> None:  # noqa: B027
        """Shows that a new group can carry a tensor, if joining does not. Changes no weight."""

    def _settle(self, server: Server) -> None:  # noqa: B027
        """Raises any late error of the load, before any server takes the new version."""

    @abstractmethod
    def _describe(self, server: Server) -> Served: ...

    @abstractmethod
    def _refuse_known_faults(self, served: Served, offer: Offer) -> None:
        """Raises if this server, as launched, cannot take weights that do match its model."""

    @abstractmethod
    def _state(self, server: Server) -> tuple[bool, str | None]:
        """Whether it is paused, and its weights' version, if it keeps one."""

    @abstractmethod
    def _pause(self, server: Server) -> None:
        """Stops generation and drops caches. It aborts no request that a user's pause holds."""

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

    @abstractmethod
    def _load(self, server: Server, folder: str) -> None: ...

    @abstractmethod
    def _set_version(self, server: Server, version: str) -> None: ...

    @abstractmethod
    def _resume(self, server: Server) -> None: ...

    @abstractmethod
    def _log_probs(self, server: Server, sequences: list[list[int]]) -> list[list[float | None]]:
        """For each sequence, the log-probability of each token but the first."""


@contextmanager
def _nothing_sent() -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"nothing was sent: {error}") from None

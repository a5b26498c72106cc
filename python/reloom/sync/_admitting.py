"""Whether the engines would take some weights, and in which form and by which route."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, Literal

from reloom._core import Offer
from reloom._error import Error
from reloom._form import Form
from reloom._weights import Weights, core_of
from reloom.sync import _served
from reloom.sync._fleet import Fleet
from reloom.sync._http import Server
from reloom.sync._served import Config, Served

Route = Literal["direct", "stock"]


@dataclass(frozen=True)
class Terms:
    """What every rank must know of the engines."""

    direct: bool
    held_in: list[str]
    """The dtypes to which they cast what they receive."""
    dtype: str
    quant: str
    """As `--quant`, or nothing for `--like`."""
    quant_except: list[str]


class Admitting(Fleet, ABC):
    _layout: ClassVar[str]
    _direct_needs: ClassVar[str]
    """How to launch an engine for the direct route."""

    def __init__(
        self,
        urls: str | Sequence[str],
        *,
        serves: Any = None,
        dtype: str | None = None,
        quant: str | None = None,
        route: Route | None = None,
        **options: Any,
    ) -> None:
        super().__init__(urls, **options)
        if dtype not in (None, "bf16", "f16", "f32"):
            raise Error(f"unknown dtype {dtype!r}; choose bf16, f16, f32 or None")
        if not isinstance(quant, str | None) or quant in ("keep", "none"):
            raise Error(f"unknown quant {quant!r}; name the engines' encoding, or give None")
        if route not in (None, "direct", "stock"):
            raise Error(f"unknown route {route!r}; choose direct, stock or None")
        self._serves, self._dtype, self._quant, self._route = serves, dtype, quant, route
        self._stated = None if serves is None else _served.stated_config(serves)
        self._folder_configs: dict[str | None, Config] = {}
        # Those whose tensors have been found to be as their configs say.
        self._sound_folders: set[str | None] = set()

    @cached_property
    def _release(self) -> Weights | None:
        if self._stated is None or not _served.is_quantized(self._stated):
            return None
        return self._serves if isinstance(self._serves, Weights) else _served.opened(self._serves)

    def _form(self, terms: Terms) -> Form:
        if terms.quant:
            return Form(self._layout, terms.dtype, terms.quant, tuple(terms.quant_except))
        if self._release is None:
            raise Error("every rank must be able to read the weights that serves= names")
        return Form(self._layout, like=self._release)

    def _admit(self, offer: Offer, *, to_update: bool = True) -> tuple[list[Served], Terms]:
        served = self._each("nothing was sent", self._describe)
        described = dict(zip(self._servers, served, strict=True))
        direct = self._takes_direct_route(described)

        @cache
        def offer_to(config: str, model_type: str, method: str, folder: str | None) -> Offer:
            release = None if self._release is None or offer.from_disk else self._release._core
            known = release is not None or offer.from_disk or folder in self._sound_folders
            launched = None if known else self._launched_on(folder)
            made = offer.to(
                config, model_type, method, self._quant or "", release, core_of(launched)
            )
            if launched and made.quant != "keep":
                self._sound_folders.add(folder)
            return made

        def admit(server: Server) -> list[Offer]:
            one = described[server]
            said = one.model_type or "", one.quantization or "", one.model_path
            offers = [offer_to(json.dumps(c, default=str), *said) for c in self._configs(one)]
            if to_update:
                self._refuse_known_faults(one, offers[0], direct)
            return offers

        first, *others = (each for all_ in self._each("nothing was sent", admit) for each in all_)
        for other in others:
            if (other.quant, other.quant_except) != (first.quant, first.quant_except):
                raise Error(
                    "nothing was sent: the engines, or their configs and serves=, differ in "
                    f"quantization: {_described(first)}, and {_described(other)}. Use one client "
                    "for each"
                )
        sent_in = {_served.dtype_to_send(one, self._configs(one)[0]) for one in served}
        own = f"mixed-{sent_in.pop() if len(sent_in) == 1 else 'f32'}"
        # A folder is loaded as it is.
        dtype, quant = (own, "keep") if offer.from_disk else (self._dtype or own, first.quant)
        held_in = self._dtypes(served)
        return served, Terms(direct, held_in, dtype, quant, first.quant_except)

    def _takes_direct_route(self, described: dict[Server, Served]) -> bool:
        lacking = [server.url for server, one in described.items() if not one.direct]
        if lacking and self._route == "direct":
            raise Error(
                f"nothing was sent: {', '.join(lacking)}: the direct route needs "
                f"{self._direct_needs}"
            )
        return not lacking and self._route != "stock"

    def _launched_on(self, path: str | None) -> Weights | None:
        """It can only add refusals, so a folder that has gone, or does not open, is no error."""
        try:
            quantized = _served.is_quantized(_served.read_config(path) or {})
            return _served.opened(path) if quantized else None
        except Error:
            return None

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

    @abstractmethod
    def _describe(self, server: Server) -> Served: ...

    @abstractmethod
    def _refuse_known_faults(self, served: Served, offer: Offer, direct: bool) -> None:
        """Raises if this server, as launched, cannot take weights that do match its model.
        `direct` is the route of `update`, or that of the proof of a folder."""


def _described(offer: Offer) -> str:
    but = f" but for {len(offer.quant_except)} modules" if offer.quant_except else ""
    return f"{offer.quant or offer.quantization}{but}"

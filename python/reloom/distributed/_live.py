"""The model of a running trainer."""

import contextlib
import json
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import torch

from reloom import _core, _options
from reloom._error import Error
from reloom._form import Form
from reloom._options import Patterns, Size, StrPath
from reloom._ranks import MegatronParallel, model_of
from reloom._weights import SaveReport, Weights
from reloom.distributed import _load, _reload, _save
from reloom.distributed._carried import CarriedSource
from reloom.distributed._digests import Digests
from reloom.distributed._exports import Export, Exporter
from reloom.distributed._given import Given
from reloom.distributed._masters import Masters
from reloom.distributed._megatron import MegatronSource
from reloom.distributed._modules import ModuleSource, config_of
from reloom.distributed._origins import describe
from reloom.distributed._plans import Plans
from reloom.distributed._resident import Resident
from reloom.distributed._round import Round
from reloom.distributed._shards import (
    Held,
    Shards,
    Source,
    device_of,
    gather_distinct,
    glimpse,
    require_unstepped,
)
from reloom.distributed._team import Team
from reloom.distributed._transfer import Filled

_BUCKET_SIZE = "512MiB"


class LiveModel:
    """A Megatron, transformers or NeMo Automodel model across its ranks. Making one, and each
    method, is a collective: every rank of `group` calls it, in the same order and with the same
    arguments.

    `model` is this rank's module, its list of pipeline chunks, dicts of their tensors, or a
    function that gives those at each call. `config` is a Hugging Face folder, hub id, JSON file,
    dict or config object, unless the module has its own. `parallel` describes Megatron's dicts
    where its groups do not. If a rank fails, or nothing moves for `timeout` seconds, every living
    rank raises the same `reloom.Error`. A transformers model of a type with no family is carried,
    as any is with `carry`.
    """

    def __init__(
        self,
        model: Any,
        config: Any = None,
        *,
        parallel: MegatronParallel | None = None,
        group: Any = None,
        timeout: float = 600.0,
        carry: bool = False,
    ) -> None:
        self._team = Team(group, timeout)
        self._rank = self._team.rank
        self._given = Given(model)
        with self._team.together() as current:
            chunks = self._given.chunks(current)
            given = None if config is None else model_of(config, carry=carry)
            self._source = _source_of(chunks, given, parallel, carry, current)
            self._carried = (
                self._source.carried if isinstance(self._source, CarriedSource) else None
            )
            self._settings: str | None = None
            if isinstance(self._source, ModuleSource) and (given is None or self._carried):
                self._model, self._settings = self._source.description(), self._source.settings()
            elif given is not None:
                self._model = given
            else:
                raise Error("a Megatron model needs its Hugging Face config as the second argument")
            may_lack_parts = self._model.can_have_mtp or self._model.is_multimodal
            states = self._source.tensors(chunks) if may_lack_parts else []
            _, names = gather_distinct(current, [sorted(state) for state in states])
            self._names = sorted({name for each in names.values() for name in each})
            self._model = _core.with_held_mtp(self._model, self._names)
            # Rank 0 decides, since the others' caches may hold fewer of the base model's files.
            repeats = current.rank == 0 and self._model.should_repeat_mtp_tables()
            self._mtp_tables: bool = current.gather(repeats)[0] and isinstance(
                self._source, MegatronSource
            )
            self._shards = Shards(self._source, chunks, self._model, current)
            # Planning finds out whether the ranks hold the whole model.
            self._plans = self._new_plans()
            self._plans.exchange(Form("hf"), _options.size(_BUCKET_SIZE))
        bounds = self._carried.buffers if self._carried else set()
        self._digests = Digests(self._model, self._shards, self._mtp_tables, bounds)
        self._resident = Resident(
            self._team, self._given, self._source, self._shards, self._digests
        )

    @property
    def config(self) -> dict[str, Any]:
        """The model's Hugging Face config.json."""
        return dict(json.loads(self._model.config()))

    def tensors(
        self,
        layout: str = "hf",
        *,
        dtype: str | None = None,
        quant: str | None = None,
        quant_only: Patterns | None = None,
        quant_except: Patterns | None = None,
        like: Weights | StrPath | None = None,
        down_proj: str | None = None,
        bucket_size: Size = _BUCKET_SIZE,
        dst: int | None = 0,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields each name and whole tensor on rank `dst`, or on every rank if it is None. Every
        rank must run the loop. The tensors are on the model's device, and are the caller's.

        With `quant` or `like`, as `Weights.save` takes them, each rank encodes what it holds.
        """
        with self._team.together():
            form = _form_of(layout, dtype, quant, quant_only, quant_except, like, down_proj)
            buckets = self._buckets(form, bucket_size, dst)
        with contextlib.closing(buckets):
            for bucket in buckets:
                bucket.reverse()
                while bucket:
                    yield bucket.pop()

    def save(
        self,
        dst: StrPath,
        *,
        dtype: str | None = None,
        quant: str | None = None,
        quant_only: Patterns | None = None,
        quant_except: Patterns | None = None,
        like: Weights | StrPath | None = None,
        max_shard_size: Size = "5GB",
        overwrite: bool = False,
        fsync: bool = True,
        bucket_size: Size = _BUCKET_SIZE,
    ) -> SaveReport:
        """Writes a Hugging Face folder, each rank its share, on a file system that all can see. It
        appears whole or not at all. `quant` and `like` are as in `Weights.save`."""
        # Files are removed after the ranks have agreed on the error, or their loss would be it.
        with contextlib.ExitStack() as cleanup, self._team.together() as current:
            form = _form_of("hf", dtype, quant, quant_only, quant_except, like, None)
            size = _options.size(bucket_size)
            options = _core.SaveOptions(_options.size(max_shard_size), False, overwrite, fsync)
            call = (os.fspath(dst), *describe(form), max_shard_size, size)
            held = self._resident.agree(current, "save", *call)
            self._follow_config()
            shared, export = self._exporter(current, held, form, size).to_files(options)
            cleanup.callback(shared.abandon)
            return _save.save(shared, dst, export.buckets(current), device_of(held), current)

    def load(
        self,
        source: StrPath | Weights,
        *,
        patch: _options.Patches | None = None,
        threads: int | None = None,
        max_memory: Size | None = None,
    ) -> None:
        """Fills the parameters from any checkpoint, each rank reading only what it holds, and
        then the master copies that any optimizer in this process has of them. `patch` is as
        in `reloom.open`."""
        with self._team.together() as current:
            resources = _options.resources(threads, max_memory)
            weights = _load.open_checkpoint(source, self._model, patch)
            self._resident.agree(current, "load")
            chunks = self._given.chunks(current)
            states, held = self._source.tensors(chunks), self._shards.held(chunks)
            self._given.require_writable(states, self._source.tensors(self._given.chunks(current)))
            masters = Masters(states)
            _load.load(weights, self._model, self._carried, self._shards, held, resources, current)
            masters.update()
            self._given.note_load(chunks)

    def fingerprint(self) -> dict[str, Any]:
        """What `Weights.fingerprint` gives for the same weights. Every copy of every value is
        compared on the way, data-parallel ones too."""
        with self._team.together() as current:
            return self._digests.fingerprint(current, self._resident.agree(current, "fingerprint"))

    def verify(
        self,
        checkpoint: StrPath,
        *,
        input_ids: Any = None,
        forward: Callable[[torch.Tensor], Any] | None = None,
        max_kl: float | None = None,
        scratch: StrPath | None = None,
    ) -> _reload.ReloadReport:
        """Says whether a saved checkpoint is this model, by fingerprints, config and logits, and
        if not, why. Every rank gets the same report.

        `forward` gives the logits for a tensor of ids, where calling the model does not. To name
        a fault in the weights, the model is saved for a while in `scratch`, by default beside the
        checkpoint.
        """
        with self._team.together() as current:
            held = self._resident.agree(
                current, "verify", os.fspath(checkpoint), max_kl, forward is None
            )
            self._follow_config()
            if any(each is not None for each in (input_ids, forward, max_kl)):
                self._model.require_family("comparing logits")
            check = _reload.Check(self._model, self._carried, checkpoint, current)
            check.compare_weights(
                self._digests.unfit(current, held),
                lambda dtype: self._digests.fingerprint(current, held, dtype),
                lambda folder: self.save(folder, fsync=False),
                scratch,
            )
            modules = self._source.modules if isinstance(self._source, ModuleSource) else []
            check.compare_logits(modules, forward, input_ids, device_of(held), max_kl)
            return check.report()

    def _follow_config(self) -> None:
        """Trainers set token ids late. A setting that changes the logits needs a new LiveModel."""
        if not isinstance(self._source, ModuleSource):
            return
        self._source.require_config(self._model)
        if self._settings is not None and self._settings != self._source.settings():
            self._model = _core.with_held_mtp(self._source.description(), self._names)
            self._settings = self._source.settings()
            self._plans = self._new_plans()

    def _new_plans(self) -> Plans:
        return Plans(self._model, self._shards, self._mtp_tables, self._rank, self._team.size)

    def _exporter(self, current: Round, held: Held, form: Form, bucket_size: int) -> Exporter:
        return Exporter(self._resident, self._plans, current, held, form, bucket_size)

    def _together(self) -> contextlib.AbstractContextManager[Round]:
        return self._team.together()

    def _buckets(
        self, form: Form, bucket_size: Size, dst: int | None, held_in: Sequence[str] = ()
    ) -> Generator[list[tuple[str, torch.Tensor]], None, None]:
        """The call makes every check, and the generator only moves data. A weight's planes share
        a bucket. `held_in` has the dtypes to which the receivers will cast."""
        with self._team.together() as current:
            if dst is not None and dst not in range(current.size):
                raise Error(f"dst is {dst}, but the ranks are 0 to {current.size - 1}")
            size = _options.size(bucket_size)
            held = self._resident.agree(current, "tensors", *describe(form), size, dst)
            export = self._exporter(current, held, form, size).to_ranks(dst, held_in)
            before = glimpse(held)
        return self._stream(export, held, before)

    def _stream(
        self, export: Export, held: Held, before: bytes
    ) -> Generator[list[tuple[str, torch.Tensor]], None, None]:
        with self._team.together() as current:
            buckets = export.buckets(current)
            for _ in range(export.bucket_count - 1):
                ready = [_named(next(buckets))]
                if ready[0]:
                    with self._team.paused(current):
                        yield ready.pop()
            ready = [_named(next(buckets))]
            require_unstepped(held, before)
        # The call is over by now, so a consumer such as zip() need not ask for more than there is.
        if ready[0]:
            yield ready.pop()


def _form_of(
    layout: str,
    dtype: str | None,
    quant: str | None,
    quant_only: Patterns | None,
    quant_except: Patterns | None,
    like: Weights | StrPath | None,
    down_proj: str | None,
) -> Form:
    if like is not None and not isinstance(like, Weights):
        like = Weights(_options.open_core(like))
    only = tuple(_options.patterns("quant_only", quant_only)) or None
    skipped = tuple(_options.patterns("quant_except", quant_except))
    return Form(layout, dtype, quant, skipped, like, down_proj, only)


def _source_of(
    chunks: list[Any],
    given: _core.Model | None,
    parallel: MegatronParallel | None,
    carry: bool,
    current: Round,
) -> Source:
    own = config_of(chunks)
    names = [n for c in chunks if isinstance(c, Mapping) for n in c if isinstance(n, str)]
    if given is None and own is None and names:
        raise Error("a dict of tensors needs its Hugging Face config as the second argument")
    if own is not None and parallel is None:
        is_carried = carry or not _core.has_family(own.model_type)
        if given is not None and given.is_carried != is_carried:
            theirs = json.loads(given.config())["model_type"]
            raise Error(
                f"'model_type' is {own.model_type} in the model, but {theirs} in the config"
            )
        return CarriedSource(chunks, given, current) if is_carried else ModuleSource(chunks)
    if given is not None and names and parallel is None:
        if given.is_carried:
            return CarriedSource(chunks, given, current)
        if given.has_hf_names(names):
            return ModuleSource(chunks)
    if given is not None:
        given.require_family("a Megatron model")
    return MegatronSource(chunks, parallel)


def _named(filled: Filled) -> list[tuple[str, torch.Tensor]]:
    return [(output.name, tensor) for output, tensor in filled]

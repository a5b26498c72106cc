"""Where Reloom joins slime, which has no registry of converters."""

import functools
import inspect
import json
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from reloom._error import Error
from reloom.slime._assembly import Assembly, Chunk, Plan, check_reports, is_first_of_pair
from reloom.slime._import import Importer
from reloom.slime._start import check_checkpoints, trained_model

_BACKEND = "slime.backends.megatron_utils."
_KNOWN_COMMIT = "624b824"


class _Hook:
    """One of slime's names, checked to be what these hooks were written for."""

    def __init__(self, module: str, path: str, parameters: Iterable[str] = ()) -> None:
        *owners, self._name = path.split(".")
        try:
            self._owner = functools.reduce(getattr, owners, import_module(module))
            found = getattr(self._owner, self._name)
        except (ImportError, AttributeError) as error:
            raise _unexpected(f"{module}.{path} cannot be found ({error})") from error
        self.original = getattr(found, "reloom_replaces", found)  # After an earlier init().
        for parameter in parameters:
            if parameter not in inspect.signature(self.original).parameters:
                raise _unexpected(f"{module}.{path} has no parameter {parameter}")

    def replace(self, function: Any) -> None:
        function.reloom_replaces = self.original
        setattr(self._owner, self._name, function)


def _unexpected(fault: str) -> Error:
    return Error(f"Reloom cannot hook this slime: {fault}. It knows slime's commit {_KNOWN_COMMIT}")


class _Exporter:
    """slime converts one tensor a call. Its iterators over chunks show where a sync ends."""

    def __init__(self, plan: Plan, gloo_group: Callable[[], Any]) -> None:
        self._plan = plan
        self._gloo_group = gloo_group
        self._assembly: Assembly | None = None

    def convert(self, name: str, tensor: torch.Tensor) -> Chunk:
        if self._assembly is None:
            raise _unexpected(f"it converts {name} outside the iterators that Reloom checks")
        return self._assembly.add(name, tensor)

    def checked(self, chunks: Iterator[Chunk], experts: bool | None = None) -> Iterator[Chunk]:
        """At its end, raises on every rank if any found a fault. slime resumes the engines later.

        `experts` is for a pass that brings only the experts, or only the rest.
        """
        assembly = Assembly(self._plan)
        while True:
            # Set only meanwhile, so that an abandoned sync leaves nothing for the next.
            self._assembly = assembly
            try:
                chunk = next(chunks, None)
            finally:
                self._assembly = None
            if chunk is None:
                break
            yield chunk
            del chunk  # Or it would stay in memory while the next is gathered.
        group = self._gloo_group()
        reports: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(reports, assembly.report(), group=group)
        check_reports(self._plan, reports, experts)


def _within(limit: int, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """slime sizes a chunk by what went in, but a fused tensor comes out all at once."""
    for chunk in chunks:
        while chunk:
            bucket = [chunk.pop(0)]
            size = bucket[0][1].nbytes
            while chunk and (
                (size := size + chunk[0][1].nbytes) <= limit or is_first_of_pair(bucket[-1][0])
            ):
                bucket.append(chunk.pop(0))
            yield bucket
            del bucket


def init(args: Namespace) -> None:
    """For `--custom-megatron-init-path`. From now on Reloom converts this process's weight syncs,
    Hugging Face saves and Hugging Face loads, and checks that they are complete."""
    model = trained_model(args)
    config = json.loads(model.config())
    if config.get("quantization_config"):
        raise Error(
            f"--hf-checkpoint {args.hf_checkpoint} is quantized, but the experts are sent "
            "unquantized, and an MXFP4 server drops those without a word. Serve from a copy: "
            "reloom convert SRC DST --to hf --dtype bf16"
        )
    check_checkpoints(args, model)

    # All are found before any is replaced.
    updates = _BACKEND + "update_weight."
    convert = _Hook(_BACKEND + "megatron_to_hf", "_convert_to_hf_core", ["name", "param"])
    loaders = _Hook(_BACKEND + "hf_to_megatron", "_LOADERS").original
    gloo_group = _Hook("slime.utils.distributed_utils", "get_gloo_group").original
    routing = _Hook(updates + "update_weight_from_tensor", "configure_expert_routing")
    whole = _Hook(
        updates + "hf_weight_iterator_direct", "HfWeightIteratorDirect.get_hf_weight_chunks"
    )
    dense_pass, expert_pass = (
        _Hook(updates + "update_weight_from_distributed", f"UpdateWeightFromDistributed.{name}")
        for name in ("_iter_non_expert_chunks", "_iter_expert_chunks")
    )

    exporter = _Exporter(Plan(model), gloo_group)

    def by_stage(hook: _Hook, experts: bool) -> Callable[[Any], Iterator[Chunk]]:
        return lambda updater: _within(
            updater.args.update_weight_buffer_size,
            exporter.checked(hook.original(updater), experts),
        )

    loaders[config["model_type"]] = Importer(model, args.params_dtype)
    convert.replace(lambda args, model_name, name, param: exporter.convert(name, param))
    # --colocate, --save-hf and updates from disk.
    whole.replace(lambda *given, **options: exporter.checked(whole.original(*given, **options)))
    # Routing gives each rank only some experts, of which no fused tensor can be made.
    routing.replace(lambda **options: (None, []))
    # Broadcasts and deltas, where one rank of each pipeline stage converts that stage.
    dense_pass.replace(by_stage(dense_pass, experts=False))
    expert_pass.replace(by_stage(expert_pass, experts=True))

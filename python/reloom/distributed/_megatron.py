"""Finds out what a rank's share of a Megatron model is. Nothing here imports Megatron."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from reloom import _core
from reloom._error import Error
from reloom._ranks import MegatronParallel
from reloom.distributed._megatron_settings import check_settings, language_model, wrappers
from reloom.distributed._process import instances, named, storage_of, values_of
from reloom.distributed._round import Round

# The arguments of _core.MegatronPlace, and the trainer's settings for "padding".
Place = dict[str, Any]

_LAYER = re.compile(r"(?:module\.)*(?:language_model\.)?decoder\.layers\.(\d+)\.")
_WHOLE = (0, 1)


class MegatronSource:
    """A rank's virtual chunks, as modules or as dicts of tensors."""

    def __init__(self, chunks: list[Any], parallel: MegatronParallel | None) -> None:
        self._are_dicts = all(isinstance(chunk, Mapping) for chunk in chunks)
        self._parallel = parallel
        for chunk in [] if self._are_dicts else chunks:
            _unwrap(chunk)
        if not chunks:
            raise Error("the list of model chunks is empty")
        if parallel is not None and not self._are_dicts:
            raise Error("parallel= is for dicts of tensors; a Megatron module knows its own layout")

    def tensors(self, chunks: list[Any]) -> list[Mapping[str, Any]]:
        """Each chunk's tensors as they are now."""
        return [c if self._are_dicts else _weights(_unwrap(c)) for c in chunks]

    def places(self, chunks: list[Any], model: _core.Model, current: Round) -> list[Place]:
        """A collective. It also checks that the modules compute what the config says."""
        modules = _modules_behind(chunks) if self._are_dicts else chunks
        for module in modules:
            check_settings(module, model)
        modules = list(map(language_model, modules))
        chunks = chunks if self._are_dicts else modules
        padding = _padding_settings(modules, model.vocabulary)
        return [place | {"padding": padding} for place in self._places(chunks, model, current)]

    def _places(self, chunks: list[Any], model: _core.Model, current: Round) -> list[Place]:
        state = sys.modules.get("megatron.core.parallel_state")
        if not self._are_dicts:
            return [_module_place(chunk, state) for chunk in chunks]
        if self._parallel is None and state is not None and state.model_parallel_is_initialized():
            return _counted_places(chunks, state, current)
        parallel = self._parallel or MegatronParallel()
        if len(chunks) != parallel.vpp:
            raise Error(f"there are {len(chunks)} state dicts, but vpp is {parallel.vpp}")
        return _stated_places(parallel, model, list(chunks[0]), current)

    @staticmethod
    def local(tensor: Any) -> Any:
        # A DTensor here is Megatron-FSDP's, and stays one so that it is refused.
        return tensor if hasattr(tensor, "to_local") else values_of(tensor)

    @staticmethod
    def shard(model: _core.Model, place: Place, headers: Any) -> _core.Shard:
        """From any rank's place and headers."""
        where = {key: value for key, value in place.items() if key != "padding"}
        return model.megatron_shard(_core.MegatronPlace(**where), headers, place["padding"])


def require_gathered(chunks: list[Any]) -> None:
    """For a group that may lack the data-parallel copies, whose comparison would show this."""
    for chunk in chunks:
        if not getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
            continue
        for group in [*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups]:
            if not group.param_gather_dispatched or group.param_gather_handle is not None:
                raise Error(
                    "with --overlap-param-gather, the last step may not have been gathered; call "
                    "start_param_sync(force_sync=True) on each chunk first"
                )


def _modules_behind(states: list[Any]) -> list[Any]:
    """A dict has no settings, but the language model that shares its memory has."""
    if "megatron.core" not in sys.modules:
        return []
    storages = {storage_of(tensor) for _, tensor in named(states)}
    return [
        module
        for module in instances("GPTModel", "HybridModel", "MambaModel")
        if hasattr(module, "decoder")
        and any(storage_of(parameter) in storages for parameter in module.parameters())
    ]


def _weights(chunk: Any) -> dict[str, Any]:
    """What a checkpoint would hold. Some of that is in buffers, such as a router's correction."""
    # Float16Module narrows that one, and the router widens it again only at its first step.
    for module in chunk.modules():
        if widen := getattr(module, "_maintain_float32_expert_bias", None):
            widen()
    buffers = {
        name: buffer
        for path, module in chunk.named_modules()
        if "_quantizer" not in path  # ModelOpt's statistics.
        for name, buffer in module.named_buffers(path, recurse=False)
        if name.rpartition(".")[2] not in module._non_persistent_buffers_set
    }
    return dict(chunk.named_parameters()) | buffers


def is_megatron(module: Any) -> bool:
    return all(
        hasattr(language_model(module), name) for name in ("decoder", "pre_process", "config")
    )


def _unwrap(chunk: Any) -> Any:
    """Looks inside DistributedDataParallel and Float16Module."""
    inner = wrappers(chunk)[-1]
    if not is_megatron(inner):
        raise Error(
            "the model should be Megatron's, a transformers or Automodel model with its "
            f"head, a dict of its tensors, or a list of those, not {type(chunk).__name__}"
        )
    return inner


def _padding_settings(chunks: list[Any], vocab: int) -> dict[str, int]:
    """What accounts for embedding rows past the config's `vocab`, in Megatron-LM's arguments or in
    Bridge's provider."""
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    stated = {
        name: value
        for owner in [arguments, *(chunk.config for chunk in chunks)]
        for name in ("make_vocab_size_divisible_by", "vocab_size", "padded_vocab_size")
        if isinstance(value := getattr(owner, name, None), int)
    }
    if (tokens := stated.get("vocab_size", 0)) > vocab:
        # If it is the number of rows, it may be a padded size, and tells nothing.
        if any(tokens < getattr(chunk, "vocab_size", 0) for chunk in chunks):
            raise Error(
                f"the trainer's vocab_size is {tokens}, but the config's is {vocab}, so tokens "
                "would be dropped as padding. Give a config with the vocab_size that is trained"
            )
        del stated["vocab_size"]
    return stated


def _shares(state: Any) -> Place:
    return {
        key: (getattr(state, f"get_{name}_rank")(), getattr(state, f"get_{name}_world_size")())
        for key, name in [
            ("tp", "tensor_model_parallel"),
            ("etp", "expert_tensor_parallel"),
            ("ep", "expert_model_parallel"),
        ]
    }


def _module_place(chunk: Any, state: Any) -> Place:
    # A model with groups of its own may have nothing to do with the global ones.
    groups = getattr(chunk, "pg_collection", None)
    if groups is None:
        shares = _shares(state)
    else:
        shares = {}
        for key, name in [("tp", "tp"), ("etp", "expt_tp"), ("ep", "ep")]:
            group = getattr(groups, name, None)
            shares[key] = _WHOLE if group is None else (group.rank(), group.size())
    return shares | {
        "layers": [layer.layer_number - 1 for layer in chunk.decoder.layers],
        "first": bool(chunk.pre_process),
        "last": bool(chunk.post_process),
    }


def _counted_places(chunks: Sequence[Mapping[str, Any]], state: Any, current: Round) -> list[Place]:
    """Layers are numbered through each stage of the first chunk, then of the second, and so on."""
    stage = state.get_pipeline_model_parallel_rank()
    own = [len({found[1] for name in c if (found := _LAYER.match(name))}) for c in chunks]
    counts = {
        (index, theirs): count
        for theirs, each in current.gather([stage, own])
        for index, count in enumerate(each)
    }
    places = []
    for index, count in enumerate(own):
        start = sum(layers for turn, layers in counts.items() if turn < (index, stage))
        ends = {"first": (index, stage) == min(counts), "last": (index, stage) == max(counts)}
        places.append(_shares(state) | ends | {"layers": list(range(start, start + count))})
    return places


def _stated_places(
    parallel: MegatronParallel, model: _core.Model, names: list[str], current: Round
) -> list[Place]:
    rank, size = current.rank, current.size
    places = parallel._core().places(model, rank, size, names)
    etp, stage = parallel.etp or parallel.tp, rank // (size // parallel.pp)
    return [
        {
            "tp": (rank % parallel.tp, parallel.tp),
            "etp": (rank % etp, etp),
            "ep": (rank // etp % parallel.ep, parallel.ep),
            "layers": place.layers,
            "first": (index, stage) == (0, 0),
            "last": (index, stage) == (parallel.vpp - 1, parallel.pp - 1),
        }
        for index, place in enumerate(places)
    ]

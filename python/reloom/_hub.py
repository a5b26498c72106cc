"""Downloads from the Hugging Face hub. The C++ side decides what is a hub id."""

import glob
import json
from pathlib import Path

from reloom import _core
from reloom._error import Error

_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_BIN_INDEX = "pytorch_model.bin.index.json"
_BIN_FILE = "pytorch_model.bin"
# What must be in the cache even offline. In the hub's patterns * also matches a slash, so none
# of them starts with one.
_COMPANIONS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "configuration_*.py",
    "modeling_*.py",
    "tokenization_*.py",
]
_ADAPTER = [
    "adapter_config.json",
    "adapter_model.safetensors",
    "automodel_peft_config.json",
    "value_head.safetensors",
    "value_head.bin",
]


def download(repository: str, revision: str, weights: bool) -> Path:
    """Brings what is needed of a repository into the hub's cache, and returns its folder."""
    try:
        wanted = [*_COMPANIONS, _INDEX] if weights else [*_COMPANIONS, *_ADAPTER]
        folder = _fetch(repository, revision, wanted)
        # The folder is named after the commit, which holds even if the branch has moved since.
        rest = _core.files_to_fetch(_list_files(repository, folder.name), weights)
        patterns = [glob.escape(name) for name in rest if not (folder / name).exists()]
        patterns += _weight_patterns(folder, _INDEX, _SINGLE_FILE) if weights else []
        if patterns:
            folder = _fetch(repository, folder.name, patterns)
        if weights and not any(folder.glob("model*.safetensors*")):
            _fetch_bin(repository, folder)
        if not weights and (folder / _ADAPTER[0]).exists():
            _fetch_adapters_bins(repository, folder)
        return folder
    except Exception as error:  # The client lets out those of its HTTP library too.
        name = repository if revision == "main" else f"{repository}@{revision}"
        reason = " ".join(str(error).split())
        raise Error(
            f"{name} does not exist here, and cannot be downloaded from the Hugging Face hub: "
            f"{reason}"
        ) from error


def _fetch(repository: str, revision: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))


def _fetch_bin(repository: str, folder: Path) -> None:
    _fetch(repository, folder.name, [_BIN_INDEX])
    _fetch(repository, folder.name, _weight_patterns(folder, _BIN_INDEX, _BIN_FILE))
    # The index may be left from shards that one file has replaced.
    if not any(folder.glob("pytorch_model*.bin")):
        _fetch(repository, folder.name, [_BIN_FILE])


def _fetch_adapters_bins(repository: str, folder: Path) -> None:
    if not (folder / _ADAPTER[1]).exists():
        _fetch(repository, folder.name, ["adapter_model.bin"])
    # TRL saves a value head under this name. Beside a config, it is a whole model.
    if not (folder / "config.json").exists():
        _fetch(repository, folder.name, [_BIN_FILE])


def _list_files(repository: str, commit: str) -> list[str]:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(repository, revision=commit)
    except Exception:
        # Offline, the cache serves. Opening the folder tells what it lacks.
        return []


def _weight_patterns(folder: Path, index: str, single: str) -> list[str]:
    if not (folder / index).exists():
        return [single]
    try:
        names = json.loads((folder / index).read_bytes())["weight_map"].values()
        return sorted({glob.escape(name) for name in names})
    except (ValueError, KeyError, TypeError, AttributeError):
        # Opening the folder will say what is wrong with the index.
        return [index]

"""Downloads from the Hugging Face hub. The C++ side decides what is a hub id."""

import glob
import json
from pathlib import Path

from reloom._error import Error

_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
# In the hub's patterns * also matches a slash, so none of them starts with one.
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
_ADAPTER = ["adapter_config.json", "adapter_model.safetensors", "automodel_peft_config.json"]


def download(repository: str, revision: str, weights: bool) -> Path:
    """Brings what is needed of a repository into the hub's cache, and returns its folder."""
    try:
        wanted = [*_COMPANIONS, _INDEX] if weights else [*_COMPANIONS, *_ADAPTER]
        folder = _fetch(repository, revision, wanted)
        # The folder is named after the commit, which holds even if the branch has moved since.
        return _fetch(repository, folder.name, _weight_patterns(folder)) if weights else folder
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


def _weight_patterns(folder: Path) -> list[str]:
    if not (folder / _INDEX).exists():
        return [_SINGLE_FILE]
    try:
        names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return sorted({glob.escape(name) for name in names})
    except (ValueError, KeyError, TypeError, AttributeError):
        # Opening the folder will say what is wrong with the index.
        return [_INDEX]

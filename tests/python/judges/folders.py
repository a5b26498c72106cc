"""Sets up folders for a test, and checks what a command left in them."""

import json
import shutil
from pathlib import Path

from safetensors.torch import save_file

from judges.tensors import read_tensors


def copy(source, destination):
    return Path(
        shutil.copytree(source, destination, ignore=shutil.ignore_patterns("expected", "logits.*"))
    )


def snapshot(folder):
    """Everything under the folder, hidden or not: a file's bytes, and None for a folder."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in Path(folder).rglob("*")
    }


def write_shards(folder, *shards):
    """Replaces the folder's weights by one file for each dict of tensors, and an index."""
    for file in Path(folder).glob("model*.safetensors*"):
        file.unlink()
    homes = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {name: tensor.contiguous() for name, tensor in shard.items()}
        save_file(tensors, Path(folder) / file, metadata={"format": "pt"})
        homes |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": homes}
    (Path(folder) / "model.safetensors.index.json").write_text(json.dumps(index))


def edit_tensors(folder, changes):
    """Adds or replaces tensors, and removes those given as None."""
    tensors = read_tensors(folder) | changes
    write_shards(folder, {name: value for name, value in tensors.items() if value is not None})


def assert_refused(run, workspace, *args, naming):
    """The command exits 2, says each of `naming`, and changes nothing under `workspace`."""
    before = snapshot(workspace)
    message = run(*args, code=2).stderr
    # pytest names its folders after the test, which would supply the very words sought.
    message = message.replace(str(workspace), "")
    for words in naming:
        assert words.lower() in message.lower(), message
    assert snapshot(workspace) == before

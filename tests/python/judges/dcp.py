"""Reads and writes torch's distributed checkpoints with torch alone, in one process."""

import json
import pickle
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp


def read_index(folder):
    return dcp.FileSystemReader(folder).read_metadata()


def write_index(folder, index):
    (Path(folder) / ".metadata").write_bytes(pickle.dumps(index))


def records(folder):
    """(key, bytes) for each record, which is a whole torch.save archive."""
    for index, span in read_index(folder).storage_data.items():
        with (Path(folder) / span.relative_path).open("rb") as file:
            file.seek(span.offset)
            yield index.fqn, file.read(span.length)


def read_dcp(folder):
    """Every tensor, put together from its chunks."""
    tensors = {
        key: torch.full(entry.size, torch.nan, dtype=entry.properties.dtype)
        for key, entry in read_index(folder).state_dict_metadata.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    with warnings.catch_warnings(action="ignore"):
        dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    return tensors


def write_dcp(folder, state):
    """A bare Megatron iteration folder: no settings and no common.pt."""
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=folder, no_dist=True)
    backend = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
    (Path(folder) / "metadata.json").write_text(json.dumps(backend))
    return Path(folder)

"""Saves a Hugging Face folder as the ranks of a trainer would: shard.py SOURCE OUTPUT.

There are four ranks. Experts are cut on two axes and the rest on the first, as in NeMo Automodel.
"""

import json
import shutil
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

RANKS = 4


def main(source: Path, output: Path) -> None:
    (output / ".hf_metadata").mkdir(parents=True)
    shutil.copy(source / "config.json", output / ".hf_metadata")
    tensors = load_file(source / "model.safetensors")
    for rank in range(RANKS):
        pieces, origins = {}, {}
        for name, piece in tensors.items():
            origin = [0] * piece.ndim
            cuts = [(2, rank // 2), (2, rank % 2)] if ".experts." in name else [(RANKS, rank)]
            for axis, (parts, part) in enumerate(cuts):
                origin[axis] = piece.shape[axis] // parts * part
                piece = piece.chunk(parts, axis)[part]
            pieces[name], origins[name] = piece.contiguous(), {"saved_offsets": origin}
        metadata = {"DCP_SHARDING_INFO": json.dumps(origins), "DCP_VERSION": "1.0"}
        save_file(
            pieces, output / f"shard-{rank + 1:05}-model-00001-of-00001.safetensors", metadata
        )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))

"""Copies a bf16 checkpoint, and moves 0.2% of its values by one step, as a step of RL does."""

import shutil
import sys
from pathlib import Path

import numpy as np

SHARE = 0.002


def main(source: str, folder: str) -> None:
    rng = np.random.default_rng(0)
    for file in sorted(Path(shutil.copytree(source, folder)).glob("*.safetensors")):
        with file.open("rb") as start:
            offset = 8 + int.from_bytes(start.read(8), "little")
        values = np.memmap(file, np.uint16, "r+", offset)
        places = rng.integers(len(values), size=int(SHARE * len(values)))
        places = places[values[places] & 0x7FFF != 0]
        values[places] += rng.choice(np.array([1, 0xFFFF], np.uint16), len(places))
        values.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])

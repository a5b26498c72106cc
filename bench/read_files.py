"""Reads every file under the given folders on all cores, and prints the seconds that it took."""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SHARE = 2**25  # Of one task.
STEP = 2**19  # Small enough for a core's own cache.


def read_share(path: Path, start: int) -> None:
    buffer = bytearray(STEP)
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        for _ in range(SHARE // STEP):
            file.readinto(buffer)


def main(*folders: str) -> None:
    files = [path for folder in folders for path in Path(folder).rglob("*") if path.is_file()]
    shares = [(path, start) for path in files for start in range(0, path.stat().st_size, SHARE)]
    start = time.perf_counter()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda share: read_share(*share), shares))
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])

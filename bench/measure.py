"""Times commands side by side, each from the same cache state."""

import dataclasses
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

Argument = str | int | Path


@dataclasses.dataclass(frozen=True)
class Contender:
    """A command to time."""

    command: Sequence[Argument]
    warm: Path | None = None  # A folder to read into the page cache before each run.
    # Reads figures from the command's output. A "seconds" among them replaces the wall time.
    figures: Callable[[str], dict[str, float]] = lambda _: {}
    also_warm: Path | None = None  # A second folder, for commands that read two.
    cold: bool = False  # Drops those folders from the page cache instead.
    status: int = 0  # The exit status that it should end with.


@dataclasses.dataclass(frozen=True)
class Result:
    """The figures of each run: "seconds", "rss" in bytes, and whatever the command reported."""

    runs: list[dict[str, float]]

    def values(self, figure: str) -> list[float]:
        return [run[figure] for run in self.runs]

    def median(self, figure: str = "seconds") -> float:
        return statistics.median(self.values(figure))

    def timed_by(self, figure: str) -> "Result":
        return Result([run | {"seconds": run[figure or "seconds"]} for run in self.runs])


def run_once(contender: Contender) -> dict[str, float]:
    command = [str(argument) for argument in contender.command]
    stopwatch = [sys.executable, "-S", str(Path(__file__).with_name("stopwatch.py"))]
    done = subprocess.run([*stopwatch, *command], capture_output=True, text=True, check=False)
    if done.returncode != contender.status:
        raise SystemExit(f"{command} ended with {done.returncode}:\n{done.stderr}")
    printed, _, last_line = done.stdout.rpartition("\n")
    seconds, rss = map(float, last_line.split())
    return {"seconds": seconds, "rss": rss} | contender.figures(printed)


def read_into_cache(folder: Path) -> None:
    buffer = bytearray(2**20)
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass


def drop_from_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(contenders: dict[str, Contender], output: Path, repeats: int) -> dict[str, Result]:
    """Takes the contenders in turn, so that a slow spell of the disk falls on all of them."""
    results = {name: Result([]) for name in contenders}
    for repeat in range(1, repeats + 1):
        for name, contender in contenders.items():
            # Deleted only once flushed, so that no run inherits another's dirty pages.
            os.sync()
            shutil.rmtree(output, ignore_errors=True)
            os.sync()
            for folder in filter(None, (contender.warm, contender.also_warm)):
                (drop_from_cache if contender.cold else read_into_cache)(folder)
            run = run_once(contender)
            results[name].runs.append(run)
            print(f"[{repeat}/{repeats}] {name}: {run['seconds']:.2f} s", file=sys.stderr)
    return results

"""Measures Reloom beside its baselines and prints a Markdown table.

RELOOM_COMMAND, RELOOM_KERNELS_BENCH and each peer's RELOOM_*_PYTHON name the programs to measure;
`make bench` sets them.
"""

import argparse
import fnmatch
import os
import shutil
import tempfile
from pathlib import Path

from contenders import CONTENDERS
from inputs import QWEN3_5_PERIOD, Inputs
from measure import Result, measure
from rows import ROWS, Row

GB = 10**9
SPACE_NEEDED = 45 * GB  # All the inputs and one output, but for the period of Qwen3.5.
SPACE_PER_EXPERT = 80 * 10**6  # Of that period, in two inputs and an output.
FEWEST_EXPERTS = 32
BUILD = Path(__file__).resolve().parents[1] / "build"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Rows: {', '.join(ROWS)}.")
    parser.add_argument(
        "--only", action="append", metavar="ROW", help="a row or a glob; repeatable"
    )
    parser.add_argument("--repeats", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument("--small", action="store_true", help="toy models, to try the harness")
    # Not the temporary folder, which is often in memory.
    parser.add_argument("--dir", type=Path, default=BUILD, help="the disk to use; default: build/")
    arguments = parser.parse_args()
    for pattern in arguments.only or []:
        if not fnmatch.filter(ROWS, pattern):
            parser.error(f"no row matches {pattern!r}; choose from {', '.join(ROWS)}")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    return arguments


def table(rows: list[Row], results: dict[str, Result]) -> str:
    lines = [["Measure", "Reloom", "Baseline", "Ratio", "Target", "Result"], ["---"] * 6]
    for row in rows:
        names = [name.partition(":") for name in row.contenders]
        cells = row.cells(*(results[name].timed_by(figure) for name, _, figure in names))
        verdict = {True: "met", False: "missed", None: ""}[cells.met]
        lines.append([row.title, cells.ours, cells.baseline, cells.ratio, cells.target, verdict])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def experts_that_fit(rows: list[str], folder: Path, small: bool) -> int:
    """How many the period of Qwen3.5 gets, or 0 if no row needs it."""
    of_period = [name.startswith("period-") for name in rows]
    experts = QWEN3_5_PERIOD["num_experts"] * any(of_period)
    free = shutil.disk_usage(folder).free
    rest = GB if small or all(of_period) else SPACE_NEEDED
    while (needed := rest + (0 if small else experts * SPACE_PER_EXPERT)) > free:
        if experts <= FEWEST_EXPERTS:
            raise SystemExit(
                f"{folder} has {free / GB:.1f} GB free, and the benchmarks need "
                f"{needed / GB:.0f} GB. Choose another disk with --dir."
            )
        experts //= 2
    return int(experts)


def main() -> None:
    arguments = parse_arguments()
    patterns = arguments.only or ["*"]
    chosen = [name for name in ROWS if any(fnmatch.fnmatch(name, p) for p in patterns)]
    rows = [ROWS[name] for name in chosen]
    arguments.dir.mkdir(parents=True, exist_ok=True)
    experts = experts_that_fit(chosen, arguments.dir, arguments.small)
    wanted = {name.partition(":")[0] for row in rows for name in row.contenders}
    with tempfile.TemporaryDirectory(prefix="reloom-bench-", dir=arguments.dir) as home:
        reloom = os.environ.get("RELOOM_COMMAND", str(BUILD / "reloom"))
        inputs = Inputs(reloom, Path(home), arguments.small, experts)
        contenders = {name: make(inputs) for name, make in CONTENDERS.items() if name in wanted}
        results = measure(contenders, inputs.output, arguments.repeats)
    print(table(rows, results))
    print(
        f"\nMedian (range) of {arguments.repeats} runs, and peak RSS, on "
        f"{len(os.sched_getaffinity(0))} cores{', with toy models' if arguments.small else ''}."
        + (f" The period of Qwen3.5 has {experts} experts." if experts else "")
    )


if __name__ == "__main__":
    main()

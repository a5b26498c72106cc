"""Measures Reloom beside its baselines and prints a Markdown table.

RELOOM_COMMAND and RELOOM_KERNELS_BENCH name the programs to measure; `make bench` sets them.
"""

import argparse
import fnmatch
import os
import shutil
import tempfile
from pathlib import Path

from contenders import CONTENDERS
from inputs import Inputs
from measure import Result, measure
from rows import ROWS, Row

GB = 10**9
SPACE_NEEDED = 30 * GB  # All the inputs and one output.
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


def main() -> None:
    arguments = parse_arguments()
    patterns = arguments.only or ["*"]
    rows = [row for name, row in ROWS.items() if any(fnmatch.fnmatch(name, p) for p in patterns)]
    arguments.dir.mkdir(parents=True, exist_ok=True)
    free, needed = shutil.disk_usage(arguments.dir).free, GB if arguments.small else SPACE_NEEDED
    if free < needed:
        raise SystemExit(
            f"{arguments.dir} has {free / GB:.1f} GB free, and the benchmarks need "
            f"{needed // GB} GB. Choose another disk with --dir."
        )
    wanted = {name.partition(":")[0] for row in rows for name in row.contenders}
    with tempfile.TemporaryDirectory(prefix="reloom-bench-", dir=arguments.dir) as home:
        reloom = os.environ.get("RELOOM_COMMAND", str(BUILD / "reloom"))
        inputs = Inputs(reloom, Path(home), arguments.small)
        contenders = {name: make(inputs) for name, make in CONTENDERS.items() if name in wanted}
        results = measure(contenders, inputs.output, arguments.repeats)
    print(table(rows, results))
    print(
        f"\nMedian (range) of {arguments.repeats} runs, and peak RSS, on "
        f"{len(os.sched_getaffinity(0))} cores{', with toy models' if arguments.small else ''}."
    )


if __name__ == "__main__":
    main()

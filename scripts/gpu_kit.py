#!/usr/bin/env python3
"""Runs Reloom's CUDA tests and benchmarks within 8 minutes, and writes a report.

It needs Python 3.12 or later, torch and transformers. It downloads and installs nothing.
With no GPU it runs the same on the CPU. The exit status is 0 only if everything ran and passed.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

KIT = Path(__file__).resolve().parent
START = time.monotonic()
# In seconds from the start, so that tests which hang still leave time for the benchmarks.
TESTS_END = 345
BENCHMARKS_END = 465

DESCRIBE_MACHINE = """
import json, os, platform, reloom, torch, transformers
gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
print(json.dumps({
    "GPU": ", ".join(gpus) if torch.cuda.is_available() else "none",
    "Cores": len(os.sched_getaffinity(0)),
    "System": platform.platform(),
    "Python": platform.python_version(),
    "torch": torch.__version__,
    "NCCL": torch.distributed.is_nccl_available() and "%d.%d.%d" % torch.cuda.nccl.version()[:3],
    "transformers": transformers.__version__,
    "Reloom": reloom.__version__,
}))
"""
OUTCOME = re.compile(r"^\S+\.py::(.+?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b", re.MULTILINE)


@dataclass
class Step:
    """A Python process. Each test file has its own, so that a crash or a hang spoils no other."""

    name: str
    arguments: list[str]
    output: str = ""
    ending: str = "not started in time"
    seconds: float = 0

    @property
    def passed(self) -> bool:
        return self.ending == "passed"

    def outcomes(self) -> dict[str, str]:
        return dict(OUTCOME.findall(self.output))


@dataclass
class Runner:
    scratch: Path
    running: dict[subprocess.Popen[bytes], tuple[Step, float]] = field(default_factory=dict)

    def run(self, steps: list[Step], end: float, at_once: int = 1) -> None:
        waiting = list(steps)
        try:
            while (waiting or self.running) and time.monotonic() < START + end:
                if waiting and len(self.running) < at_once:
                    self._start(waiting.pop(0))
                for process in [each for each in self.running if each.poll() is not None]:
                    status = process.returncode
                    self._finish(process, f"failed with status {status}" if status else "passed")
                time.sleep(0.1)
        finally:
            for process in list(self.running):
                self._finish(process, "stopped unfinished")

    def _start(self, step: Step) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, self._import_path())),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "",
            "HF_HUB_OFFLINE": "1",
            "NCCL_DEBUG": os.environ.get("NCCL_DEBUG", "WARN"),
        }
        # Without its caches, every process would compile torch again.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        with self._log(step).open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, *step.arguments],
                cwd=KIT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.running[process] = step, time.monotonic()

    def _finish(self, process: subprocess.Popen[bytes], ending: str) -> None:
        step, start = self.running.pop(process)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its ranks too.
        step.ending, step.seconds = ending, time.monotonic() - start
        step.output = self._log(step).read_text(errors="replace")
        print(f"{step.name}: {ending} ({step.seconds:.0f} s)", flush=True)

    def _import_path(self) -> list[Path]:
        given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        return [self.scratch / "site", KIT / "tests/python", *map(Path.absolute, map(Path, given))]

    def _log(self, step: Step) -> Path:
        return self.scratch / f"{step.name}.log"


def unpack_wheels(site: Path) -> None:
    """The machine may have no pip, and is left as it was."""
    for wheel in KIT.glob("wheels/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)


def test_step(file: Path, scratch: Path) -> Step:
    options = ["-v", "--tb=short", "--color=no", "--durations=3", "-p", "no:cacheprovider"]
    return Step(
        file.name, ["-m", "pytest", *options, f"--basetemp={scratch / file.stem}", str(file)]
    )


def table(*rows: tuple[object, ...]) -> str:
    lines = [rows[0], ("---",) * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def counted(outcomes: list[str]) -> str:
    counts = Counter(outcomes).items()
    return ", ".join(f"{count} {outcome.lower()}" for outcome, count in counts) or "none"


def report(machine: Step, tests: list[Step], benchmarks: Step) -> tuple[bool, str]:
    if not machine.passed:
        [wheel] = KIT.glob("wheels/reloom-*.whl")
        needs = f"It needs torch, transformers and a system that can load {wheel.name}"
        return False, f"# GPU kit: FAILED\n\nNothing ran. {needs}.\n\n```\n{machine.output}```\n"
    facts = json.loads(re.findall(r'^\{"GPU".*', machine.output, re.MULTILINE)[-1])
    facts["Commit"] = (KIT / "COMMIT").read_text().strip()
    on_gpu = facts["GPU"] != "none"
    outcomes = [outcome for step in tests for outcome in step.outcomes().values()]
    passed = all(step.passed for step in [*tests, benchmarks]) and "PASSED" in outcomes
    passed = passed and not (on_gpu and "SKIPPED" in outcomes)
    where = "**torch finds no GPU, so all of this ran on the CPU and shows nothing about CUDA.**"
    if on_gpu:
        where = f"It ran on {facts['GPU']}. Ranks that share a GPU talk over loopback sockets."
    files = [
        (step.name, step.ending, counted(list(step.outcomes().values())), f"{step.seconds:.0f}")
        for step in tests
    ]
    others = [
        f"- {outcome.lower()}: `{step.name}::{name}`"
        for step in tests
        for name, outcome in step.outcomes().items()
        if outcome != "PASSED"
    ]
    sections = [
        f"# GPU kit: {'passed' if passed else 'FAILED'} on the {'GPU' if on_gpu else 'CPU'}",
        f"{where}\nTests: {counted(outcomes)}. It took {time.monotonic() - START:.0f} s.",
        table(("Machine", ""), *facts.items()),
        "## Tests",
        table(("File", "Result", "Tests", "Seconds"), *files),
        "\n".join(others),
        f"## Benchmarks: {benchmarks.ending}",
        "\n".join(line for line in benchmarks.output.splitlines() if line.startswith("|")),
    ]
    return passed, "\n\n".join(filter(None, sections)) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("gpu-report"),
        help="the folder for report.md and log.txt; default: gpu-report",
    )
    out = parser.parse_args().out
    if sys.version_info < (3, 12):
        parser.error(f"the kit needs Python 3.12 or later, but this is {sys.version.split()[0]}")
    out.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    with tempfile.TemporaryDirectory(prefix="reloom-kit-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        runner = Runner(scratch)
        machine = Step("machine", ["-c", DESCRIBE_MACHINE])
        tests = [
            test_step(file, scratch) for file in sorted(KIT.glob("tests/python/gpu/test_*.py"))
        ]
        benchmarks = Step("benchmarks", [str(KIT / "bench/gpu.py"), name])
        with contextlib.suppress(KeyboardInterrupt):  # What has run is still reported.
            unpack_wheels(scratch / "site")
            runner.run([machine], TESTS_END)
            if machine.passed:
                runner.run(tests, TESTS_END, at_once=max(2, len(os.sched_getaffinity(0)) // 2))
                runner.run([benchmarks], BENCHMARKS_END)

    passed, text = report(machine, tests, benchmarks)
    log = "".join(f"#### {step.name}\n{step.output}\n" for step in [machine, *tests, benchmarks])
    (out / "report.md").write_text(text)
    (out / "log.txt").write_text(log)
    print(f"\n{text}\nWrote {out / 'report.md'}, and all output to {out / 'log.txt'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())

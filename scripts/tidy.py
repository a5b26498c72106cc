"""Runs clang-tidy on the project's files in a build folder's compilation database.

A pass is remembered under a hash of all that could change it, which holds no absolute path, so
that another checkout can use it.
"""

import argparse
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = ("src", "tests", "bench", "fuzz")


@cache
def digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def included_files(entry: dict[str, str]) -> list[Path]:
    """The source and every header that it reads, the system's too, so that an upgrade counts."""
    command = shlex.split(entry["command"])
    output = command.index("-o")
    del command[output : output + 2]
    rule = subprocess.check_output([*command, "-M"], cwd=entry["directory"], text=True)
    return [Path(entry["directory"], name) for name in shlex.split(rule.replace("\\\n", " "))[1:]]


def check(entry: dict[str, str], build: Path, passes: Path, settings: bytes) -> bool:
    key = hashlib.sha256(settings + entry["command"].replace(str(ROOT), "").encode())
    for path in included_files(entry):
        key.update(digest(path))
    mark = passes / key.hexdigest()
    if mark.exists():
        return True
    result = subprocess.run(
        ["clang-tidy", "--quiet", "-p", build, entry["file"]], capture_output=True, text=True
    )
    if result.returncode == 0:
        mark.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("paths", nargs="*", help=f"files or folders; default: {' '.join(FOLDERS)}")
    parser.add_argument("--cache", type=Path, required=True, help="where passes are remembered")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()

    chosen = [ROOT / path for path in args.paths or FOLDERS]
    database = json.loads((args.build / "compile_commands.json").read_text())
    entries = [
        entry
        for entry in database
        if any(Path(entry["file"]).resolve().is_relative_to(path) for path in chosen)
    ]
    if any("/Unity/" in entry["file"] for entry in database):
        parser.error("configure the build with -DRELOOM_UNITY=OFF")
    if not entries:
        parser.error("the build compiles no such file")
    version = subprocess.check_output(["clang-tidy", "--version"]).splitlines()
    settings = b"".join(line for line in version if b"version" in line)
    settings += b"".join(digest(path) for path in [ROOT / ".clang-tidy", Path(__file__)])
    args.cache.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        passed = sum(pool.map(lambda e: check(e, args.build, args.cache, settings), entries))
    print(f"clang-tidy: {passed} of {len(entries)} files are clean")
    return 0 if passed == len(entries) else 1


if __name__ == "__main__":
    sys.exit(main())

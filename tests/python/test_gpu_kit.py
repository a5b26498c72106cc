"""The GPU kit's script tells the truth about tests that pass, fail and hang, and misses none."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FACTS = 'print(\'{"GPU": "%s"}\')'
TESTS = {
    "test_good.py": "def test_one(): pass",
    "test_skips.py": "import pytest\ndef test_two(): pytest.skip()",
    "test_bad.py": "def test_three(): assert 6 * 7 == 41",
    "test_hangs.py": "import time\ndef test_four(): time.sleep(600)",
}


def run_kit(folder, gpu, tests, seconds=120):
    """A kit with these test files, on a machine that is said to have this GPU."""
    (folder / "tests/python/gpu").mkdir(parents=True)
    for name in tests:
        (folder / "tests/python/gpu" / name).write_text(TESTS[name])
    (folder / "bench").mkdir()
    (folder / "bench/gpu.py").write_text("print('| a row |')")
    (folder / "COMMIT").write_text("abc")
    shutil.copy(ROOT / "scripts/gpu_kit.py", folder / "run.py")
    settings = f"run.DESCRIBE_MACHINE, run.TESTS_END = {FACTS % gpu!r}, {seconds}"
    code = f"import run; {settings}; raise SystemExit(run.main())"
    status = subprocess.run([sys.executable, "-c", code], cwd=folder, check=False).returncode
    return status, (folder / "gpu-report/report.md").read_text()


def test_a_skip_passes_only_on_the_cpu_and_the_report_says_where_it_ran(tmp_path):
    status, report = run_kit(tmp_path / "cpu", "none", ["test_good.py", "test_skips.py"])
    assert status == 0
    assert "passed on the CPU" in report and "shows nothing about CUDA" in report
    assert "1 passed, 1 skipped" in report and "| a row |" in report
    status, report = run_kit(tmp_path / "gpu", "H100", ["test_good.py", "test_skips.py"])
    assert status == 1
    assert "FAILED on the GPU" in report and "skipped: `test_skips.py::test_two`" in report


def test_a_failure_is_named(tmp_path):
    status, report = run_kit(tmp_path, "H100", ["test_bad.py", "test_good.py"])
    assert status == 1
    assert "failed: `test_bad.py::test_three`" in report
    assert "== 41" in (tmp_path / "gpu-report/log.txt").read_text()


def test_a_hang_leaves_time_for_the_benchmarks(tmp_path):
    status, report = run_kit(tmp_path, "H100", ["test_hangs.py"], seconds=3)
    assert status == 1
    assert "| test_hangs.py | stopped unfinished |" in report and "| a row |" in report


def test_no_test_outside_the_kit_waits_for_a_gpu():
    asks = re.compile(r"cuda\.(is_available|device_count)\(|mark\.needs_gpu")
    files = (ROOT / "tests/python").glob("test_*.py")
    assert [file.name for file in files if asks.search(file.read_text())] == []

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from judges.engine_fixtures import engine_launcher, generations, start_engine  # noqa: F401

TESTS = Path(__file__).resolve().parents[1]
# Before torch is imported. Its threads would spin while other tests and ranks wait for the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session")
def fixtures():
    """The folder of small checkpoints that the real stacks wrote."""
    return TESTS / "fixtures"


@pytest.fixture(scope="session")
def command():
    """The path of the reloom binary."""
    return os.path.abspath(os.environ.get("RELOOM_COMMAND", TESTS.parent / "build" / "reloom"))


@pytest.fixture(scope="session")
def run(command):
    """Runs the binary, checks its exit status and returns the CompletedProcess, with text output.

    Other keywords go to subprocess.run.
    """

    def run(*args, code=0, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        result = subprocess.run([command, *map(str, args)], check=False, **options)
        assert result.returncode == code, f"{result.args}\n{result.stdout}\n{result.stderr}"
        return result

    return run


@pytest.fixture(scope="session")
def slow_source(run, fixtures, tmp_path_factory):
    """A checkpoint whose conversion on one thread lasts long enough to be interrupted.

    It holds 230 MB of MXFP4 experts, which are 1.6 GB in f32.
    """
    folder = tmp_path_factory.mktemp("slow")
    config = json.loads((fixtures / "hf/gpt-oss-mxfp4/config.json").read_text())
    config.update(hidden_size=1024, intermediate_size=1024, num_local_experts=64)
    (folder / "config.json").write_text(json.dumps(config))
    run("sample", folder / "model", "--model", folder / "config.json", "--layers", 2, "--no-fsync")
    yield folder / "model"
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def interrupt():
    """Starts a process, signals it once it writes in `folder`, and returns (status, stderr)."""

    def interrupt(args, folder, number):
        with subprocess.Popen(
            args,
            stderr=subprocess.PIPE,
            text=True,
            # A test run in the background would hand down SIG_IGN.
            preexec_fn=lambda: number == signal.SIGKILL or signal.signal(number, signal.SIG_DFL),
        ) as process:
            while process.poll() is None and not any(folder.iterdir()):
                time.sleep(0.001)
            process.send_signal(number)
            errors = process.communicate(timeout=120)[1]
        return process.returncode, errors

    return interrupt

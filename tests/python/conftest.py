import os
import subprocess
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]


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

"""Reloom as a user has it: the wheel, installed elsewhere with the newest hub client."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]


@pytest.fixture(scope="session")
def reloom(tmp_path_factory):
    """Runs the installed command, checks its exit status and returns its output."""
    home = tmp_path_factory.mktemp("installed")

    def call(*args, code=0, **variables):
        env = os.environ | {"PYTHONPATH": ""} | variables
        result = subprocess.run(args, cwd=home, env=env, capture_output=True, text=True)
        assert result.returncode == code, f"{args}\n{result.stdout}\n{result.stderr}"
        return result.stdout

    [wheel] = ROOT.glob("dist/reloom-*.whl")
    call(sys.executable, "-m", "venv", "venv")
    call(home / "venv/bin/pip", "install", wheel)
    return lambda *args, **options: call(home / "venv/bin/reloom", *args, **options)


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder that is removed even after a failure, since it takes gigabytes."""
    folder = tmp_path_factory.mktemp("work")
    yield folder
    shutil.rmtree(folder)

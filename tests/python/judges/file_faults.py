"""Runs the command with tests/file_faults.cpp preloaded."""

import os
import subprocess
import tempfile
from pathlib import Path


def environment(command, root, **faults):
    library = Path(command).with_name("libfile_faults.so")
    assert library.exists(), "run `make package`"
    settings = {f"FAULTS_{name.upper()}": str(value) for name, value in faults.items()}
    return os.environ | settings | {"LD_PRELOAD": str(library), "FAULTS_ROOT": str(root)}


def run(command, args, root, cwd=None, **faults):
    """Gives the process, with its `calls` and bytes `written` if it came to its end."""
    with tempfile.NamedTemporaryFile("r") as log:
        done = subprocess.run(
            [command, *map(str, args)],
            env=environment(command, root, log=log.name, **faults),
            cwd=cwd,
            capture_output=True,
            text=True,
            check=False,
        )
        done.calls, done.written = map(int, log.read().split() or (0, 0))
    return done


def suspend(command, args, root, **faults):
    """Starts it, and returns once it has stopped itself at the chosen call."""
    process = subprocess.Popen(
        [command, *map(str, args)],
        env=environment(command, root, kind="stop", **faults),
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]), process.stderr.read()
    return process

"""How much memory a command takes."""

import subprocess
import sys


def peak_rss(*command, code=0):
    """In bytes. A child starts with its parent's peak, so a small interpreter stands between."""
    script = (
        "import resource as r, subprocess, sys;"
        "code = subprocess.run(sys.argv[1:]).returncode;"
        "print(code, r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )
    printed = subprocess.check_output([sys.executable, "-S", "-c", script, *map(str, command)])
    status, kibibytes = map(int, printed.split()[-2:])
    assert status == code, printed
    return kibibytes * 1024

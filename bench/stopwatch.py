"""Runs a command, then prints a last line with its seconds and its peak RSS in bytes.

A child's peak RSS starts from its parent's, so the parent must be as small as this: about 8 MiB.
"""

import os
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
    print(f"\n{time.perf_counter() - start} {usage.ru_maxrss * 1024}", end="")
    sys.exit(os.waitstatus_to_exitcode(status))

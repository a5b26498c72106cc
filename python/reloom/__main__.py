"""The reloom command, with downloads from the Hugging Face hub."""

import os
import signal
import sys

from reloom import _core, _hub


def main() -> int:
    # Python's handler would only run once the command was over.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if "--quiet" in sys.argv or not os.isatty(2):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return _core.run_command([os.fsencode(arg) for arg in sys.argv[1:]], _hub.download)


if __name__ == "__main__":
    sys.exit(main())

"""How an engine was found, and the mark that an unfinished update leaves on it.

The mark is the engine's weight version: it outlives the sender, any process can read it, and a mix
of weights has no claim to the old one.
"""

import re
from dataclasses import dataclass

_MARK = re.compile(r"reloom-unfinished:(running|paused):(.*)", re.DOTALL)


@dataclass(frozen=True)
class Found:
    paused: bool
    paused_by_user: bool
    unfinished: bool
    version: str | None
    """That of the last whole update. None if the engine keeps none, and so can take no mark."""

    @staticmethod
    def of(paused: bool, version: str | None) -> "Found":
        if version is None:
            return Found(paused, paused_by_user=False, unfinished=paused, version=None)
        if mark := _MARK.fullmatch(version):
            return Found(paused, paused and mark[1] == "paused", unfinished=True, version=mark[2])
        return Found(paused, paused_by_user=paused, unfinished=False, version=version)

    @property
    def mark(self) -> str | None:
        """It holds what a retry must put back."""
        if self.version is None:
            return None
        return f"reloom-unfinished:{'paused' if self.paused_by_user else 'running'}:{self.version}"

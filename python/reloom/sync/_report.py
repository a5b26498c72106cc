"""What updates and checks give back."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class UpdateReport:
    """What a successful update leaves to know."""

    paused: list[str]
    """The engines that you had paused. They hold the new weights, and are yours to resume."""
    survived: float | None = None
    """With an adapter: the share of its update that is left in the engines' form."""
    route: Literal["direct", "stock", "disk"] = "stock"
    bytes_sent: int = 0
    """Those that left the trainer."""
    changed: float | None = None
    """The share of elements that changed, if any engine was sent only those."""
    whole: dict[str, str] = field(default_factory=dict)
    """The engines that took whole tensors, each with the reason."""
    proved: dict[str, int] = field(default_factory=dict)
    """The number of tensors with each grade of proof. Empty if nothing was proved."""
    drifted: list[str] = field(default_factory=list)
    """Where an engine was found not to hold what it had been sent. This update has healed that."""
    cut_short: list[str] = field(default_factory=list)
    """The engines whose rollouts were to finish, and were aborted at the timeout."""


@dataclass(frozen=True)
class CheckReport:
    """What one engine was found to hold."""

    url: str
    tokens: int = 0
    """Those whose log-probabilities were compared. The next two are differences, in nats."""
    mean_abs: float | None = None
    max_abs: float | None = None
    proved: dict[str, int] = field(default_factory=dict)
    """The number of tensors with each grade of proof. Empty without digests."""

    @property
    def verified(self) -> bool:
        """Whether digests show that it holds every tensor that it uses."""
        return bool(self.proved) and self.proved.keys() <= {"held", "repacked", "unused"}

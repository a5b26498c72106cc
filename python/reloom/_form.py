"""The form in which an engine takes its tensors."""

from dataclasses import dataclass

from reloom import _core, _options
from reloom._weights import Weights, core_of


@dataclass(frozen=True)
class Form:
    """What `_core.Target` holds, as a value that can key a plan."""

    layout: str
    dtype: str | None = None
    quant: str | None = None
    quant_except: tuple[str, ...] = ()
    like: Weights | None = None
    down_proj: str | None = None
    quant_only: tuple[str, ...] | None = None

    def target(self) -> _core.Target:
        return _options.target(
            self.layout,
            self.dtype,
            self.quant,
            None,
            self.down_proj,
            quant_only=self.quant_only,
            quant_except=self.quant_except,
            like=core_of(self.like),
        )

"""An engine's worker, as a holding drives it."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from reloom._error import Error
from reloom.sync._direct.tracing import Tensors

Reader = Callable[[], torch.Tensor]
# To be entered with a module that is loaded, and left once the engine has processed it.
Watch = Callable[[torch.nn.Module], contextlib.AbstractContextManager[None]]

# Towers, which a model's text alone leaves as they are, and what engines have defaults for.
_OPTIONAL = re.compile(
    r"visual|vision|audio|projector|"
    r"(\b([qkv]|prob)_|input_|input_global_)(scale|zero_point)$|g_idx|weight_shape$"
)
_UPRIGHT = re.compile(r"\.((q|k|v|o|gate|up|down)_proj|w[123])\.weight$")
_GPT_OSS_EXPERTS = re.compile(r"\.experts\.(gate_up|down)_proj$")


class Reading(NamedTuple):
    """How to get a parameter, in the shape and dtype that the loader filled, out of what the
    kernels read. Inside a reload, these give the old values until the loader has the new."""

    exact: Reader | None
    products: Sequence[Reader] = ()
    """For copies that only a kernel can read. They lose the sign of zero, and maybe subnormals."""


class Host:
    """As it is, for a loader that fills parameters in place, where kernels read them."""

    def __init__(self, model: torch.nn.Module, model_type: str = "") -> None:
        self.model, self._model_type = model, model_type

    def load_weights(self, tensors: Tensors) -> None:
        """The engine's own loader."""
        self.model.load_weights(tensors)  # type: ignore[operator, unused-ignore]

    @contextlib.contextmanager
    def traceable(self) -> Iterator[Tensors]:
        """Readies the model for the loader without touching a value, and gives what that may fill.
        The caller undoes all assignments to modules."""
        yield [*self.model.named_parameters(), *self.model.named_buffers()]

    def live(self, name: str) -> torch.Tensor | None:
        """The parameter, buffer or attribute that the kernels read now."""
        module, _, attribute = name.rpartition(".")
        tensor = getattr(self.model.get_submodule(module), attribute, None)
        return tensor.detach() if isinstance(tensor, torch.Tensor) else None

    def reading(self, name: str) -> Reading | None:
        """None for a parameter that the engine repacks in an unknown way, under a `Watch`."""
        return Reading(lambda: self.required(name))

    def transposes(self, name: str) -> bool | None:
        """Whether the loader must swap a served tensor's last two axes, if that is known."""
        if self._model_type == "gpt_oss" and _GPT_OSS_EXPERTS.search(name):
            return True
        return False if _UPRIGHT.search(name) else None

    def may_stay(self, name: str) -> bool:
        """Whether an update need not reach the parameter."""
        return bool(_OPTIONAL.search(name))

    def derived(self) -> list[str]:
        """Attributes that are computed from weights and renewed in place. Parameters, and what a
        reload assigns, are found without this."""
        return []

    def begin_reload(self, watch: Watch) -> None:
        """Readies the parameters for the loader. An earlier reload may never have ended."""

    def end_reload(self) -> None:
        """The engine's own processing after a load."""

    def abandon_reload(self) -> None:
        """Instead of `end_reload`, after a failure."""

    def required(self, name: str) -> torch.Tensor:
        if (tensor := self.live(name)) is None:
            raise Error(f"the engine no longer has {name}; restart it")
        return tensor

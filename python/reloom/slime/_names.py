"""slime names a parameter as a single rank with Transformer Engine's modules would."""

import re

from reloom import _core
from reloom._ranks import MegatronParallel


def unwrapped(name: str) -> str:
    return re.sub(r"^(module\.)+", "", name)


def is_correction(name: str) -> bool:
    """Megatron keeps a router's correction bias in fp32, whatever the model's dtype."""
    return name.endswith(".expert_bias")


def whole_shard(model: _core.Model, dtype: str) -> _core.Shard:
    """The shard of a rank that holds everything, with no padding."""
    [place] = MegatronParallel()._core().places(model, 0, 1)
    headers = [
        (name, "f32" if is_correction(name) else dtype, shape)
        for name, shape in model.megatron_shapes(place)
    ]
    return model.megatron_shard(place, headers)


def is_tied_head(model: _core.Model, name: str) -> bool:
    """The last pipeline stage keeps a copy of a tied embedding."""
    return name == "output_layer.weight" and model.is_tied


def unknown_name(name: str) -> str:
    return (
        f"the config's model has no tensor {name}; check the model's flags, and launch with "
        "Transformer Engine and --moe-grouped-gemm"
    )

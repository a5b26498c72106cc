"""What slime is about to start from."""

import os
from argparse import Namespace
from pathlib import Path

from reloom import _core
from reloom._ranks import model_of

# Each flag that names a checkpoint, with the one that picks its iteration.
_LOADS = {
    "load": "ckpt_step",
    "ref_load": "ref_ckpt_step",
    "opd_teacher_load": "opd_teacher_ckpt_step",
}
# The hook and the provider of each chunk all ask, and a large model's index is slow to read. The
# mark is not on the arguments, since checkpoints keep those.
_passed: dict[tuple[object, ...], Namespace] = {}


def trained_model(args: Namespace) -> _core.Model:
    """The model of `--hf-checkpoint`, with the MTP layers that the flags build."""
    count = getattr(args, "mtp_num_layers", None) or 0
    if getattr(args, "mtp_use_repeated_layer", False):
        count = min(count, 1)
    names = [f"mtp.layers.{layer}.eh_proj.weight" for layer in range(count)]
    model = model_of(args.hf_checkpoint)
    model.require_family("training in slime")
    return _core.with_held_mtp(model, names)


def check_checkpoints(args: Namespace, model: _core.Model) -> None:
    """slime's Megatron skips the keys that it does not find, and leaves those weights random."""
    frequency = getattr(args, "moe_layer_freq", 1)
    per_layer = isinstance(frequency, list) or frequency > 1
    engine = getattr(args, "transformer_impl", "transformer_engine") == "transformer_engine"
    for flag, step_flag in _LOADS.items():
        path, step = getattr(args, flag, None), getattr(args, step_flag, None)
        if not path or not os.path.isdir(path):
            continue
        if step and (chosen := Path(path, f"iter_{step:07d}")).is_dir():
            path = chosen
        check = (os.fspath(path), args.hf_checkpoint, model.mtp_layers, per_layer, engine)
        if _passed.get(check) is not args:
            _core.check_megatron_keys(path, model, per_layer, engine)
            _passed[check] = args

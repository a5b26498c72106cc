"""Lays out a Llama as ZeRO's ranks save it, less Adam's moments, which nobody reads.

zero.py 2|3 SOURCE OUTPUT cuts the f32 weights in SOURCE for 8 ranks.
zero.py hollow LAYERS OUTPUT gives Llama-3.1-405B from 1,024 ranks of ZeRO-3, in sparse files.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.nn.functional import pad

RANKS, HOLLOW_RANKS = 8, 1024
HIDDEN, WIDTH, KEYS, VOCAB = 16384, 53248, 1024, 128256
LAYER = {
    "input_layernorm": [HIDDEN],
    "post_attention_layernorm": [HIDDEN],
    "self_attn.q_proj": [HIDDEN, HIDDEN],
    "self_attn.k_proj": [KEYS, HIDDEN],
    "self_attn.v_proj": [KEYS, HIDDEN],
    "self_attn.o_proj": [HIDDEN, HIDDEN],
    "mlp.gate_proj": [WIDTH, HIDDEN],
    "mlp.up_proj": [WIDTH, HIDDEN],
    "mlp.down_proj": [HIDDEN, WIDTH],
}
Shapes = dict[str, torch.Size]
Tensors = dict[str, torch.Tensor]


def model_states(shapes: Shapes, module: Tensors | None = None) -> dict[str, object]:
    return {
        "module": module or {name: torch.empty(0, dtype=torch.bfloat16) for name in shapes},
        "param_shapes": [shapes],
        "buffer_names": [],
        "shared_params": {},
    }


def optimizer_states(stage: int, ranks: int, flat: torch.Tensor) -> dict[str, object]:
    key = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    return {"optimizer_state_dict": {"zero_stage": stage, "partition_count": ranks, key: [flat]}}


def rank_file(step: Path, rank: int, kind: str) -> Path:
    return step / f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt"


def share(flat: torch.Tensor, rank: int, multiple: int = 1) -> torch.Tensor:
    size = -(-flat.numel() // (RANKS * multiple)) * multiple
    piece = flat[rank * size : (rank + 1) * size]
    return pad(piece, (0, size - piece.numel()))


def write_cut(stage: int, source: Path, step: Path) -> None:
    tensors: Tensors = {}
    for file in sorted(source.glob("*.safetensors")):
        tensors |= load_file(file)
    shapes = {name: tensor.shape for name, tensor in tensors.items()}
    flats = [tensor.flatten() for tensor in tensors.values()]
    if stage == 2:
        copies = {name: tensor.bfloat16() for name, tensor in tensors.items()}
        torch.save(model_states(shapes, copies), step / "mp_rank_00_model_states.pt")
        del copies
        flats = [torch.cat(flats)]
    for rank in range(RANKS):
        flat = torch.cat([share(flat, rank, 2 if stage == 2 else 1) for flat in flats])
        torch.save(optimizer_states(stage, RANKS, flat), rank_file(step, rank, "optim"))
        if stage == 3:
            torch.save(model_states(shapes), rank_file(step, rank, "model"))
    shutil.copy(source / "config.json", step.parent)


def write_hollow(layers: int, step: Path) -> None:
    ends = {
        "model.embed_tokens": [VOCAB, HIDDEN],
        "model.norm": [HIDDEN],
        "lm_head": [VOCAB, HIDDEN],
    }
    inner = {
        f"model.layers.{n}.{name}": size for n in range(layers) for name, size in LAYER.items()
    }
    shapes = {f"{name}.weight": torch.Size(size) for name, size in (ends | inner).items()}
    flat = torch.empty(sum(shape.numel() for shape in shapes.values()) // HOLLOW_RANKS)
    kinds = {"model": model_states(shapes), "optim": optimizer_states(3, HOLLOW_RANKS, flat)}
    for kind, states in kinds.items():
        with torch.serialization.skip_data():
            torch.save(states, step / kind)
        for rank in range(HOLLOW_RANKS):
            rank_file(step, rank, kind).hardlink_to(step / kind)
        (step / kind).unlink()
    config = {
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
        "num_attention_heads": 128,
        "num_key_value_heads": 8,
        "num_hidden_layers": layers,
        "vocab_size": VOCAB,
    }
    (step.parent / "config.json").write_text(json.dumps(config))


def main(form: str, source: str, output: str) -> None:
    step = Path(output) / "global_step1"
    step.mkdir(parents=True)
    (step.parent / "latest").write_text(step.name)
    if form == "hollow":
        write_hollow(int(source), step)
    else:
        write_cut(int(form), Path(source), step)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Lays out a Llama as verl's FSDP ranks save it, less the optimizer, which nobody reads.

verl_ranks.py cut SOURCE OUTPUT cuts the weights in SOURCE for 8 ranks.
verl_ranks.py many LAYERS OUTPUT gives a narrow Llama of zeros from 1,024 ranks.
"""

import json
import shutil
import struct
import sys
import zipfile
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor, Shard

from judges.rank_files import as_rank, save_ranks
from judges.tokenizer import save_tokenizer

RANKS, MANY_RANKS = 8, 1024
NORMS = ["input_layernorm", "post_attention_layernorm"]
MATRICES = [f"self_attn.{x}_proj" for x in "qkvo"] + [
    f"mlp.{x}_proj" for x in ("gate", "up", "down")
]


def write_cut(source: Path, actor: Path) -> None:
    tensors: dict[str, torch.Tensor] = {}
    for file in sorted(source.glob("*.safetensors")):
        tensors |= load_file(file)
    save_ranks(actor, tensors, (RANKS,), lambda *_: [Shard(0)], ("fsdp",))
    shutil.copy(source / "config.json", actor / "huggingface")
    save_tokenizer(actor / "huggingface")  # verl's merger needs one.
    (actor / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": RANKS}))


def write_many(layers: int, actor: Path) -> None:
    """Each rank has one row of each tensor. Their files differ only in the rank's number."""
    size, last = MANY_RANKS, MANY_RANKS - 1
    axes = {"model.embed_tokens": 2, "model.norm": 1, "lm_head": 2}
    for layer in range(layers):
        axes |= {
            f"model.layers.{layer}.{name}": 1 + (name in MATRICES) for name in NORMS + MATRICES
        }
    template = actor / "archive"
    with as_rank(last, (size,)) as mesh:
        rows = {name: torch.zeros([1, size][:n], dtype=torch.bfloat16) for name, n in axes.items()}
        state = {f"{k}.weight": DTensor.from_local(v, mesh, [Shard(0)]) for k, v in rows.items()}
        torch.save(state, template)
    whole = template.read_bytes()
    with zipfile.ZipFile(template) as archive:
        pickled = archive.read("archive/data.pkl")
    template.unlink()
    start = whole.index(pickled)
    head, tail = whole[:start], whole[start + len(pickled) :]
    places = [
        pickled.index(b"M" + struct.pack("<H", last), pickled.index(key)) + 1
        for key in (b"\x05\0\0\0_rank", b"_coordinate_on_dim")
    ]
    for rank in range(size):
        own = bytearray(pickled)
        for place in places:
            struct.pack_into("<H", own, place, rank)
        old, new = (struct.pack("<I", zlib.crc32(data)) for data in (pickled, own))
        name = f"world_size_{size}_rank_{rank}.pt"
        (actor / f"model_{name}").write_bytes(head + own + tail.replace(old, new))
        extra = {"lr_scheduler": {"last_epoch": 1}, "rng": {"cpu": torch.get_rng_state()}}
        torch.save(extra, actor / f"extra_state_{name}")
    config = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size"), size)
    config |= {"num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": layers}
    (actor / "huggingface/config.json").write_text(json.dumps(config | {"model_type": "llama"}))


def main(form: str, source: str, output: str) -> None:
    actor = Path(output)
    (actor / "huggingface").mkdir(parents=True)
    if form == "many":
        write_many(int(source), actor)
    else:
        write_cut(Path(source), actor)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Lays out Kimi-K2 as 1,024 ranks save it: ranks.py megatron|fsdp MOE_LAYERS OUTPUT.

The indexes and headers are real, and the files are sparse. Each expert's matrix is in 8 slices.
Megatron cuts the other matrices 8 ways too, and FSDP2 gives every rank some rows of every tensor.
"""

import json
import math
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path

RANKS, SLICES = 1024, 8
HIDDEN, DENSE, WIDTH, EXPERTS, VOCAB = 7168, 18432, 2048, 384, 163840
CONFIG = {
    "model_type": "kimi_k2",
    "hidden_size": HIDDEN,
    "intermediate_size": DENSE,
    "moe_intermediate_size": WIDTH,
    "vocab_size": VOCAB,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}

Shape = list[int]
Box = tuple[Shape, Shape]

# Hugging Face's name, Megatron's, and the shape.
ENDS = [
    ("model.embed_tokens", "embedding.word_embeddings", [VOCAB, HIDDEN]),
    ("model.norm", "decoder.final_layernorm", [HIDDEN]),
    ("lm_head", "output_layer", [VOCAB, HIDDEN]),
]
ATTENTION = [
    ("input_layernorm", "input_layernorm", [HIDDEN]),
    ("post_attention_layernorm", "pre_mlp_layernorm", [HIDDEN]),
    ("self_attn.q_a_proj", "self_attention.linear_q_down_proj", [1536, HIDDEN]),
    ("self_attn.q_a_layernorm", "self_attention.q_layernorm", [1536]),
    ("self_attn.q_b_proj", "self_attention.linear_q_up_proj", [64 * 192, 1536]),
    ("self_attn.kv_a_proj_with_mqa", "self_attention.linear_kv_down_proj", [576, HIDDEN]),
    ("self_attn.kv_a_layernorm", "self_attention.kv_layernorm", [512]),
    ("self_attn.kv_b_proj", "self_attention.linear_kv_up_proj", [64 * 256, 512]),
    ("self_attn.o_proj", "self_attention.linear_proj", [HIDDEN, 64 * 128]),
]


def cut(shape: Shape, axis: int, parts: int) -> Iterator[Box]:
    step = -(-shape[axis] // parts)
    for start in range(0, shape[axis], step):
        origin, size = [0] * len(shape), list(shape)
        origin[axis], size[axis] = start, min(step, shape[axis] - start)
        yield origin, size


def megatron_tensors(layers: int) -> Iterator[tuple[str, Shape, list[Box]]]:
    def whole(key: str, shape: Shape) -> tuple[str, Shape, list[Box]]:
        parts = 1 if len(shape) == 1 else SLICES * (2 if "fc1" in key else 1)
        return key, shape, list(cut(shape, int("fc2" in key), parts))

    yield from (whole(f"{key}.weight", shape) for _, key, shape in ENDS)
    for layer in range(layers + 1):
        home = f"decoder.layers.{layer}"
        yield from (whole(f"{home}.{key}.weight", shape) for _, key, shape in ATTENTION)
        mlp, width = (f"{home}.mlp.shared_experts", WIDTH) if layer else (f"{home}.mlp", DENSE)
        for name, shape in (("fc1", [2 * width, HIDDEN]), ("fc2", [HIDDEN, width])):
            yield whole(f"{mlp}.linear_{name}.weight", shape)
            if layer:
                key, _, boxes = whole(f"{home}.mlp.experts.experts.linear_{name}.weight", shape)
                each = [([e, *at], [1, *size]) for e in range(EXPERTS) for at, size in boxes]
                yield key, [EXPERTS, *shape], each
        if layer:
            yield whole(f"{home}.mlp.router.weight", [EXPERTS, HIDDEN])
            yield whole(f"{home}.mlp.router.expert_bias", [EXPERTS])


def write_megatron(layers: int, folder: Path) -> int:
    import torch
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    names, ends = [f"__{rank}_0.distcp" for rank in range(RANKS)], [0] * RANKS
    entries, places = {}, {}
    for key, shape, boxes in megatron_tensors(layers):
        chunks = [dcp.ChunkStorageMetadata(torch.Size(at), torch.Size(size)) for at, size in boxes]
        properties = dcp.TensorProperties(dtype=torch.bfloat16)
        entries[key] = dcp.TensorStorageMetadata(properties, torch.Size(shape), chunks)
        for number, (at, size) in enumerate(boxes):
            rank, length = len(places) % RANKS, 2 * math.prod(size) + 1600
            places[dcp.MetadataIndex(key, at, number)] = _StorageInfo(
                names[rank], ends[rank], length
            )
            ends[rank] += length
    for name, end in zip(names, ends, strict=True):
        with (folder / name).open("wb") as file:
            file.truncate(end)
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, storage_data=places)))
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')
    return len(places)


def fsdp_pieces(layers: int) -> Iterator[tuple[int, str, Box]]:
    def spread(
        name: str, shape: Shape, first: int = 0, ranks: int = RANKS
    ) -> Iterator[tuple[int, str, Box]]:
        return ((first + n, name, box) for n, box in enumerate(cut(shape, 0, ranks)))

    def mlp(home: str, width: int, *ranks: int) -> Iterator[tuple[int, str, Box]]:
        for name in ("gate", "up", "down"):
            shape = [HIDDEN, width] if name == "down" else [width, HIDDEN]
            yield from spread(f"{home}.{name}_proj.weight", shape, *ranks)

    for name, _, shape in ENDS:
        yield from spread(f"{name}.weight", shape)
    yield from mlp("model.layers.0.mlp", DENSE)
    for layer in range(layers + 1):
        home = f"model.layers.{layer}"
        for name, _, shape in ATTENTION:
            yield from spread(f"{home}.{name}.weight", shape)
        if layer:
            yield from spread(f"{home}.mlp.gate.weight", [EXPERTS, HIDDEN])
            yield from spread(f"{home}.mlp.gate.e_score_correction_bias", [EXPERTS])
            yield from mlp(f"{home}.mlp.shared_experts", WIDTH)
            for expert in range(EXPERTS):
                yield from mlp(
                    f"{home}.mlp.experts.{expert}", WIDTH, expert * SLICES % RANKS, SLICES
                )


def write_fsdp(layers: int, folder: Path) -> int:
    held: list[dict[str, Box]] = [{} for _ in range(RANKS)]
    for rank, name, box in fsdp_pieces(layers):
        held[rank][name] = box
    for rank, boxes in enumerate(held, 1):
        origins = {name: {"saved_offsets": origin} for name, (origin, _) in boxes.items()}
        header, end = {"__metadata__": {"DCP_SHARDING_INFO": json.dumps(origins)}}, 0
        for name, (_, shape) in boxes.items():
            start, end = end, end + 2 * math.prod(shape)
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header, separators=(",", ":")).encode()
        with (folder / f"shard-{rank:05}-model-00001-of-00001.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    return sum(map(len, held))


def main(form: str, layers: str, output: str) -> None:
    folder = Path(output)
    home = folder / ("hf" if form == "megatron" else ".hf_metadata")
    home.mkdir(parents=True)
    (home / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": int(layers) + 1}))
    pieces = (write_megatron if form == "megatron" else write_fsdp)(int(layers), folder)
    print(f"{folder.name}: {pieces} pieces", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Runs libFuzzer targets: run.py BUILD SECONDS [TARGET...]. With 0 seconds, each runs its seeds.

The seeds come from the tests' fixtures. What a run learns is kept in BUILD/fuzz for the next.
"""

import io
import json
import math
import os
import struct
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests" / "fixtures"

# torch.save of a float32 tensor of shape [2, 3], whose storage is the member "0".
TENSOR = (
    b"ctorch._utils\n_rebuild_tensor_v2\n((\x8c\x07storagectorch\nFloatStorage\n\x8c\x010"
    b"\x8c\x03cpuK\x06tQK\x00K\x02K\x03\x86K\x03K\x01\x86\x89ccollections\nOrderedDict\n)RtR"
)
TENSOR_PICKLES = [b"\x80\x02" + TENSOR + b".", b"\x80\x02}\x8c\x01a}\x8c\x01b" + TENSOR + b"ss."]
ADAPTER = {
    "peft_type": "LORA",
    "peft_version": "0.19.1",
    "r": 4,
    "lora_alpha": 8,
    "use_rslora": True,
    "rank_pattern": {r"layers\.\d+\..*(q|k)_proj": 2},
    "alpha_pattern": {"[a-z]{1,2}_proj$": 3},
    "target_parameters": ["mlp.experts.down_proj"],
    "modules_to_save": ["lm_head"],
}
LARGE_FAMILY = {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "num_nextn_predict_layers": 1,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}

MODELOPT_LAYERS = {"a": {"quant_algo": "FP8_PB_WO", "group_size": 64}, "b": {"quant_algo": "MXFP8"}}

COMPRESSED_TENSORS = {
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
    "format": "mixed-precision",
    "sparsity_config": {"format": "dense", "sparsity_structure": "unstructured"},
    "config_groups": {
        "group_0": {
            "targets": ["re:.*experts.*"],
            "weights": {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"},
        },
        "group_1": {
            "targets": ["Linear"],
            "format": "float-quantized",
            "weights": {"type": "float", "strategy": "block", "block_structure": "128x128"},
        },
    },
}


def safetensors_file(tensors: dict[str, tuple[str, list[int], bytes]]) -> bytes:
    header, body = {}, b""
    for name, (dtype, shape, data) in tensors.items():
        offsets = [len(body), len(body) + len(data)]
        header[f"m.{name}"] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        body += data
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + body


def quantized_seeds() -> Iterator[bytes]:
    """A matrix of 32 x 32, or one with four times the columns, in the planes of each dialect."""

    def zeros(dtype: str, *shape: int) -> tuple[str, list[int], bytes]:
        size = {"I32": 4, "F32": 4, "F16": 2, "BF16": 2}.get(dtype, 1)
        return dtype, list(shape), bytes(size * math.prod(shape))

    for bits in (2, 3, 4):
        groups = {"scales": zeros("F16", 2, 32), "qzeros": zeros("I32", 2, bits)}
        gptq = groups | {"qweight": zeros("I32", bits, 32)}
        yield safetensors_file(gptq)
        yield safetensors_file(gptq | {"g_idx": zeros("I32", 32)})
    yield safetensors_file(groups | {"qweight": zeros("I32", 32, 4)})

    magnitudes = (0, 0.0625, 8, 12, 4, 6, 2, 3)
    table = struct.pack("<16f", *(sign * each / 12 for sign in (1, -1) for each in magnitudes))
    state = {"quant_type": "fp4", "blocksize": 64, "shape": [32, 32]}
    nested = {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.5}
    outer = {"weight.nested_absmax": zeros("F32", 1), "weight.nested_quant_map": zeros("F32", 256)}
    for stated, scales, more in ((state, "F32", {}), (state | nested, "U8", outer)):
        text = json.dumps(stated).encode()
        planes = {"weight": zeros("U8", 512, 1), "weight.absmax": zeros(scales, 16)}
        planes["weight.quant_map"] = ("F32", [16], table)
        planes["weight.quant_state.bitsandbytes__fp4"] = ("U8", [len(text)], text)
        yield safetensors_file(planes | more)

    shape = {"weight_shape": ("I64", [2], struct.pack("<2q", 32, 128))}
    one = ("F32", [1], struct.pack("<f", 1))
    pairs, small = zeros("U8", 32, 16), {"weight_scale": zeros("F8_E4M3", 32, 2)}
    for planes in (
        shape | {"weight_packed": zeros("I32", 32, 16), "weight_scale": zeros("BF16", 32, 1)},
        small | {"weight_packed": pairs, "weight_global_scale": one},
        small | {"weight": pairs, "weight_scale_2": ("F32", [], one[2])},
        {"weight_packed": pairs, "weight_scale": zeros("U8", 32, 1)},
        {"weight": zeros("F8_E4M3", 32, 32), "weight_scale": zeros("BF16", 32, 1)},
        {"weight": zeros("I8", 32, 16), "scale": zeros("F8_E8M0", 32, 1)},
        {"weight_blocks": zeros("U8", 32, 1, 16), "weight_scales": zeros("U8", 32, 1)},
    ):
        yield safetensors_file(planes)


def safetensors_seeds() -> Iterator[bytes]:
    yield from quantized_seeds()
    origins = json.dumps({name: {"saved_offsets": [2, 0]} for name in ("w", "w_scale_inv")})
    header = {
        "__metadata__": {"format": "pt", "DCP_SHARDING_INFO": origins},
        "w": {"dtype": "F8_E4M3", "shape": [2, 4], "data_offsets": [0, 8]},
        "w_scale_inv": {"dtype": "F32", "shape": [1, 2], "data_offsets": [8, 16]},
    }
    text = json.dumps(header).encode()
    yield struct.pack("<Q", len(text)) + text + bytes(16)
    homes = dict.fromkeys(("w", "w_scale_inv"), "model.safetensors")
    yield json.dumps({"weight_map": homes}).encode()


def zip_seeds() -> Iterator[bytes]:
    for pickled in TENSOR_PICKLES:
        for wide in (False, True):
            data = io.BytesIO()
            with zipfile.ZipFile(data, "w") as archive:
                members = {"data.pkl": pickled, "byteorder": b"little", "data/0": bytes(24)}
                for name, content in members.items():
                    with archive.open(f"archive/{name}", "w", force_zip64=wide) as member:
                        member.write(content)
            yield data.getvalue()
    yield from (path.read_bytes() for path in FIXTURES.rglob("*.pt") if path.stat().st_size < 4000)


def pickle_seeds() -> Iterator[bytes]:
    yield from TENSOR_PICKLES
    for path in FIXTURES.rglob("*.pt"):
        with zipfile.ZipFile(path) as archive:
            yield from (archive.read(n) for n in archive.namelist() if n.endswith("/data.pkl"))


def bundle_seeds() -> Iterator[bytes]:
    """Part of a matrix, whole and as a delta with no changes, and a scalar."""
    head = b"RELOOMBN" + struct.pack("<II", 1, 2)
    scalar = struct.pack("<IHBBQ", 1, 0, 4, 0, 4) + bytes(4)
    for is_delta, payload in ((0, bytes(16)), (1, bytes(1))):
        matrix = struct.pack("<IHBBQ4q", 0, 2, 2, is_delta, len(payload), 5, 2, 2, 4)
        yield head + matrix + payload + scalar


def ranks_seeds() -> Iterator[bytes]:
    yield from (path.read_bytes() for path in (FIXTURES / "rank-pickles").iterdir())
    with tarfile.open(FIXTURES / "rank-files.tar.xz") as saves:
        for member in saves:
            if member.name.endswith("_rank_0.pt") and (file := saves.extractfile(member)):
                with zipfile.ZipFile(file) as archive:
                    yield archive.read(archive.namelist()[0])


def dcp_seeds() -> Iterator[bytes]:
    for folder in ("megatron/qwen3moe_localspec_tp2_ep2", "hf/automodel-gpt-oss/dcp-ep2"):
        yield from (path.read_bytes() for path in (FIXTURES / folder).rglob(".metadata"))


def config_seeds() -> Iterator[bytes]:
    for name in ("config.json", "run_config.yaml"):
        yield from (path.read_bytes() for path in FIXTURES.rglob(name))
    qwen = json.loads((FIXTURES / "megatron/qwen3moe_tp2_pp2_ep2/hf/config.json").read_text())
    for family in ("deepseek_v3", "kimi_k2", "glm4_moe", "mixtral", "llama", "qwen2", "qwen3"):
        heads = {"num_key_value_heads": qwen["num_attention_heads"]}
        yield json.dumps(qwen | LARGE_FAMILY | heads | {"model_type": family}).encode()
    yield json.dumps(qwen | {"quantization_config": COMPRESSED_TENSORS}).encode()
    for settings in (
        {"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*": {"bits": 8, "group_size": -1}}},
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        {"quant_method": "mxfp8", "weight_block_size": [1, 32], "scale_fmt": "ue8m0"},
        {"quant_method": "fbgemm_fp8"},
        {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "config_groups": {"a": {"weights": {}}},
        },
        {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": MODELOPT_LAYERS}},
        {"quant_method": "awq", "bits": 4, "version": "gemm"},
        {"quant_method": "auto-round", "bits": 2, "packing_format": "auto_round"},
        {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    ):
        yield json.dumps(qwen | {"quantization_config": settings}).encode()
    yield json.dumps(ADAPTER).encode()


def deepspeed_files() -> dict[tuple[str, str], bytes]:
    """Those of each run's last step, by run and name."""
    files = {}
    with tarfile.open(FIXTURES / "deepspeed.tar.xz") as archive:
        for member in archive:
            if "/global_step3/" in member.name and (file := archive.extractfile(member)):
                parts = member.name.split("/")
                files[parts[0], parts[-1]] = file.read()
    return dict(sorted(files.items()))


def deepspeed_seeds() -> Iterator[bytes]:
    for number, ((_, name), content) in enumerate(deepspeed_files().items()):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            yield bytes([number]) + archive.read(f"{Path(name).stem}/data.pkl")


def unpack_deepspeed_steps(folder: Path) -> None:
    for (run, name), content in deepspeed_files().items():
        (folder / run).mkdir(parents=True, exist_ok=True)
        (folder / run / name).write_bytes(content)
    os.environ["RELOOM_DEEPSPEED_STEPS"] = str(folder)


def deltas_seeds() -> Iterator[bytes]:
    """For 2,048 elements of each width: a full group whose every code is a one, and a short one."""
    for power in range(4):
        head = bytes([power, 128, 0x80 | power, 0x40])
        for flags in (0, 0x40):
            full = bytes([0, 2, flags]) + b"\xff" * 128
            yield head + full + bytes([2, 0x0C, flags | 1, 0x0D, 0x32, 0x03])
        yield bytes([power, 1, 0])


def patch_seeds() -> Iterator[bytes]:
    with tarfile.open(FIXTURES / "patches-version-1.tar.xz") as archive:
        for member in archive:
            if member.name.endswith("/patch") and (file := archive.extractfile(member)):
                yield file.read()


def unpack_patch_bases(folder: Path) -> None:
    with tarfile.open(FIXTURES / "patches-version-1.tar.xz") as archive:
        for member in archive:
            if "/old/" in member.name and (file := archive.extractfile(member)):
                case, _, name = Path(member.name).parts
                (folder / case).mkdir(parents=True, exist_ok=True)
                (folder / case / name).write_bytes(file.read())
    os.environ["RELOOM_PATCH_BASES"] = str(folder)


SEEDS: dict[str, Callable[[], Iterator[bytes]]] = {
    "safetensors": safetensors_seeds,
    "zip": zip_seeds,
    "bundle": bundle_seeds,
    "pickle": pickle_seeds,
    "ranks": ranks_seeds,
    "dcp": dcp_seeds,
    "config": config_seeds,
    "deepspeed": deepspeed_seeds,
    "patch": patch_seeds,
    "deltas": deltas_seeds,
}


def fuzz(build: Path, target: str, seconds: int) -> bool:
    seeds, learned = build / "fuzz" / f"{target}-seeds", build / "fuzz" / target
    for folder in (seeds, learned):
        folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]()):
        (seeds / str(number)).write_bytes(seed)
    if target == "deepspeed":
        unpack_deepspeed_steps(build / "fuzz" / "deepspeed-steps")
    if target == "patch":
        unpack_patch_bases(build / "fuzz" / "patch-bases")
    options = ["-timeout=10", "-rss_limit_mb=2048", f"-artifact_prefix={learned}-", "-verbosity=0"]
    if seconds:
        options += [
            f"-max_total_time={seconds}",
            "-print_final_stats=1",
            "-print_funcs=0",
            str(learned),
        ]
    else:
        options += ["-runs=0"]
    print(f"fuzz: {target}", flush=True)
    return subprocess.run([build / f"fuzz_{target}", *options, seeds], check=False).returncode == 0


def main(build: str, seconds: str, *targets: str) -> int:
    passed = [fuzz(Path(build).resolve(), target, int(seconds)) for target in targets or SEEDS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

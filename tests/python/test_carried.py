"""Models with no family, from safetensors. Judged by transformers and the safetensors library."""

import json
import struct

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import reloom
from judges import any_model, file_faults, folders
from judges.memory import peak_rss
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors

SMALL = ["--to", "hf", "--no-fsync", "--max-shard-size", "40kB"]
INDEX = "model.safetensors.index.json"
DTYPES = [
    *("bfloat16", "float16", "float32", "float64", "complex64", "bool"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
]
SHAPES = [
    *[(), (1,), (37,), (5, 1), (1, 9), (33, 17), (3, 20, 17), (3, 4, 5), (1, 22, 12), (1500, 1, 4)],
    *[(1100, 2, 3), (4, 3, 4, 5, 5), (2, 1, 3, 1, 2, 2, 1, 3), (0,), (4, 0, 3)],
]


def noise(shape, dtype):
    """Any bits at all, NaNs among them."""
    size = torch.Size(shape).numel() * dtype.itemsize
    data = torch.randint(2 if dtype == torch.bool else 256, (size,), dtype=torch.uint8)
    return data.view(dtype).reshape(shape) if size else torch.empty(shape, dtype=dtype)


def write_model(folder, tensors, **config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": "novel"} | config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_header(folder, header, data=b"", size=None):
    """For what the library cannot write, or would be slow to."""
    folder.mkdir()
    (folder / "config.json").write_text('{"model_type": "novel"}')
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + data)
        file.truncate(8 + len(text) + (size or len(data)))
    return folder


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def refuses(run, tmp_path, out):
    def refuses(source, *options, naming):
        options = options if "--to" in options else (*options, "--to", "hf")
        folders.assert_refused(run, tmp_path, "convert", source, out, *options, naming=naming)

    return refuses


@pytest.fixture
def plain(tmp_path):
    tensors = {f"layers.{layer}.weight": torch.randn(64, 64) for layer in range(12)}
    return write_model(tmp_path / "plain", tensors, hidden_size=64, rope_theta=1e6)


def test_every_dtype_and_rank_moves_bit_for_bit(run, tmp_path, out):
    tensors = {
        f"{name}.{number}": noise(shape, getattr(torch, name))
        for name in DTYPES
        for number, shape in enumerate(SHAPES)
    }
    tensors["nibbles"] = noise((3, 8), torch.float4_e2m1fn_x2)
    source = write_model(tmp_path / "in", tensors)
    run("convert", source, out, *SMALL, "--max-memory", "1MB")
    assert_same_bits(out, tensors)
    opened = reloom.open(out)
    assert_same_bits(dict(opened.tensors("hf")), tensors)
    listed = json.loads(run("inspect", out, "--json", "--tensors").stdout)["stored_tensors"]
    assert {t["name"]: tuple(t["shape"]) for t in listed} == {
        name: tuple(tensor.shape) for name, tensor in tensors.items()
    }


def test_a_file_of_empty_tensors_alone(run, tmp_path, out):
    tensors = {"a": torch.zeros(0, 3), "b": torch.randn(20_000), "c": torch.zeros(0)}
    run("convert", write_model(tmp_path / "in", tensors), out, *SMALL)
    assert len(list(out.glob("*.safetensors"))) == 3
    assert_same_bits(out, tensors)


def test_six_bit_floats(run, tmp_path, out):
    entry = {"dtype": "F6_E3M2", "shape": [2, 8], "data_offsets": [0, 12]}
    run("convert", write_header(tmp_path / "in", {"w": entry}, bytes(range(12))), out, *SMALL)
    with safe_open(out / "model.safetensors", "pt") as file:
        assert (file.get_slice("w").get_dtype(), file.get_slice("w").get_shape()) == (
            "F6_E3M2",
            [2, 8],
        )
    assert (out / "model.safetensors").read_bytes().endswith(bytes(range(12)))


def test_inspect_says_what_was_not_checked(run, plain):
    printed = run("inspect", plain).stdout
    assert "carried" in printed and "not checked" in printed and "novel" in printed
    facts = json.loads(run("inspect", plain, "--json").stdout)
    assert facts["carried"] is True and facts["family"] == "novel" and facts["not_checked"]
    assert (facts["parameters"], facts["tensors"]) == (12 * 64 * 64, 12)
    edit_config(plain, remove=["model_type"])
    assert "no model_type" in run("inspect", plain).stdout


def test_the_config_and_other_files_travel_as_they_are(run, plain, out):
    nested = {"dtype": "float32", "limit": [0.0, float("inf")], "inner_config": {"depth": 2}}
    edit_config(plain, dtype="float32", text_config=nested, labels={"dtype": "a label"})
    files = ["preprocessor_config.json", "spiece.model", "processing_novel.py", "heads/a.json"]
    for name in files:
        (plain / name).parent.mkdir(exist_ok=True)
        (plain / name).write_text("{}")
    run("convert", plain, out, *SMALL)
    assert read_config(out) == read_config(plain)
    assert all((out / name).read_text() == "{}" for name in files)
    # Layers are in the order of their numbers.
    homes = json.loads((out / INDEX).read_text())["weight_map"]
    assert homes["layers.9.weight"] < homes["layers.10.weight"]

    run("convert", plain, out, *SMALL, "--dtype", "f16", "--overwrite")
    assert read_config(out) == read_config(plain) | {
        "dtype": "float16",
        "torch_dtype": "float16",
        "text_config": nested | {"dtype": "float16"},
    }
    assert_same_bits(out, {name: t.half() for name, t in read_tensors(plain).items()})


@pytest.mark.parametrize("layout", ["megatron", "slime", "megatron-bridge", "openai", "hooked"])
def test_layouts_that_need_a_family(refuses, plain, layout):
    refuses(plain, "--to", layout, naming=["family", "carried", "novel"])


@pytest.mark.parametrize("layout", ["vllm", "sglang"])
def test_an_engines_layout_needs_one_too(refuses, plain, layout):
    refuses(plain, "--to", layout, naming=["save as hf"])
    with pytest.raises(reloom.Error, match=r"family.*novel|novel.*family"):
        dict(reloom.open(plain).tensors(layout))


def test_other_things_that_need_a_family(run, refuses, fixtures, plain):
    refuses(plain, "--quant", "fp8-block", naming=["family", "carried"])
    refuses(plain, "--layer-keys", "stacked", naming=["Megatron"])
    assert "family" in run("inspect", plain, "--megatron-args", code=2).stderr
    with pytest.raises(reloom.Error, match="family"):
        reloom.open(plain).logits(torch.zeros(1, 2, dtype=torch.long))
    for layout in ("megatron", "openai", "hooked"):
        saved = plain.parent / layout
        run("convert", fixtures / "hf/gpt-oss-mxfp4", saved, "--to", layout, "--no-fsync")
        refuses(saved, "--carry", naming=["family"])
    refuses(plain.parent / "megatron", "--config", plain, "--prefer", "config", naming=["family"])


@pytest.mark.parametrize("nothing", [None, {}])
def test_a_family_refuses_a_stray_tensor_unless_it_is_carried(run, refuses, tmp_path, out, nothing):
    run("sample", tmp_path / "in", "--model", "tiny-llama", "--no-fsync")
    edit_config(tmp_path / "in", quantization_config=nothing)
    folders.edit_tensors(tmp_path / "in", {"score.weight": torch.randn(2, 8).bfloat16()})
    refuses(tmp_path / "in", naming=["score.weight"])
    run("convert", tmp_path / "in", out, *SMALL, "--carry")
    assert_same_bits(out, tmp_path / "in")
    printed = run("inspect", out, "--carry", "--fingerprint").stdout
    assert "model.embed_tokens.weight" in printed


def test_what_a_cast_leaves_alone(run, tmp_path):
    kept = {
        "mixer.A_log": torch.randn(8),
        "bound": torch.tensor(-torch.inf),
        "table": torch.arange(70_000),
        "attn.bias": torch.ones(4, 4, dtype=torch.uint8),
        "mask": torch.ones(4, dtype=torch.bool),
        "exact": torch.randn(3, dtype=torch.float64),
    }
    cast = {
        "a.weight": torch.randn(9, 40, 3).bfloat16(),
        "floor": torch.tensor(-torch.inf).bfloat16(),
    }
    source = write_model(tmp_path / "in", kept | cast)
    for name, dtype in [("f16", torch.half), ("bf16", torch.bfloat16), ("f32", torch.float)]:
        run("convert", source, tmp_path / name, *SMALL, "--dtype", name)
        assert_same_bits(tmp_path / name, kept | {key: t.to(dtype) for key, t in cast.items()})


def test_a_finite_value_may_not_overflow(refuses, tmp_path):
    source = write_model(tmp_path / "in", {"large": torch.tensor(1e9)})
    refuses(source, "--dtype", "f16", naming=["large", "too large for f16"])


@pytest.mark.parametrize(
    ("model_type", "name", "dtype"),
    [
        ("glm4_moe_lite", "bf16", torch.bfloat16),
        ("deepseek_v4", "bf16", torch.bfloat16),
        ("deepseek_v32", "f16", torch.half),
        ("gemma3", "bf16", torch.bfloat16),
    ],
)
def test_casting_on_disk_equals_casting_on_loading(run, tmp_path, out, model_type, name, dtype):
    source = any_model.build(model_type, tmp_path / "in")
    run("convert", source, out, *SMALL, "--dtype", name, "--carry")
    load = any_model.auto_class(model_type).from_pretrained
    expected = load(source, dtype=dtype).state_dict()
    assert_same_bits(load(out).state_dict(), expected)
    # Nor is more kept than need be.
    sizes = [sum(t.nbytes for t in each.values()) for each in (read_tensors(out), expected)]
    assert sizes[0] <= sizes[1]


QUANTIZED = {
    "gptq": lambda: {
        "q.qweight": noise((8, 64), torch.int32),
        "q.scales": torch.rand(1, 64).half(),
        "q.bias": torch.randn(64).half(),
    },
    "bitsandbytes": lambda: {
        "q.weight": noise((1024, 1), torch.bfloat16),  # Packed codes, stored as floats.
        "q.weight.absmax": torch.rand(64),
        "q.weight.quant_state.bitsandbytes__nf4": noise((70,), torch.uint8),
    },
    "compressed-tensors": lambda: {
        "q.weight": noise((64, 64), torch.float8_e4m3fn),
        "q.weight_scale": torch.rand(64, 1).half(),
        "q.input_scale": torch.tensor(0.1),
        "attention.k_scale": torch.tensor(0.3).half(),
    },
    "smooth": lambda: {"q.weight": noise((64, 64), torch.int8), "q.SCB": torch.rand(64).half()},
}


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("method", QUANTIZED)
def test_an_unknown_quantization_moves_as_bytes(run, refuses, tmp_path, out, method, declared):
    coded = QUANTIZED[method]()
    embedding = torch.randn(300, 64).half()
    config = {"quantization_config": {"quant_method": method}} if declared else {}
    source = write_model(tmp_path / "in", coded | {"embed.weight": embedding}, **config)
    refuses(source, "--quant", "none", naming=["cannot decode"])
    for name, dtype in [("f32", torch.float), ("bf16", torch.bfloat16)]:
        done = run("convert", source, out, *SMALL, "--dtype", name, "--overwrite")
        assert "still quantized" in done.stderr
        assert_same_bits(out, coded | {"embed.weight": embedding.to(dtype)})
        assert read_config(out).get("quantization_config") == config.get("quantization_config")


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "awq", "bits": 4, "version": "gemv"},
        {"quant_method": "fp8", "fmt": "e5m2"},
        {"quant_method": "mxfp4"},
        None,
    ],
)
def test_a_family_in_a_quantization_that_cannot_be_decoded(run, refuses, tmp_path, out, settings):
    source = tmp_path / "in"
    run("sample", source, "--model", "tiny-llama", "--no-fsync")
    module = "model.layers.0.mlp.up_proj."
    coded = {module + name[2:]: tensor for name, tensor in QUANTIZED["gptq"]().items()}
    folders.edit_tensors(source, coded | {module + "weight": None})
    if settings:
        edit_config(source, quantization_config=settings)
    else:
        (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    assert "cannot decode" in run("inspect", source).stdout
    refuses(source, "--to", "megatron", naming=["carried"])
    run("convert", source, out, *SMALL)
    assert_same_bits(out, source)
    assert read_config(out) == read_config(source)
    assert (out / "hf_quant_config.json").exists() == (settings is None)


@pytest.mark.parametrize("lost", [1, 3, 6])
def test_a_missing_shard(run, refuses, plain, tmp_path, out, lost):
    source = tmp_path / "shards"
    run("convert", plain, source, *SMALL)
    index = json.loads((source / INDEX).read_text())
    (source / INDEX).unlink()
    run("inspect", source)  # The numbers are evidence enough.
    name = f"model-0000{lost}-of-00006.safetensors"
    (source / name).unlink()
    refuses(source, naming=[f"file {lost} of 6 is missing"])
    (source / INDEX).write_text(json.dumps(index))
    refuses(source, naming=[name, "missing"])
    index["weight_map"] = {key: file for key, file in index["weight_map"].items() if file != name}
    (source / INDEX).write_text(json.dumps(index))
    refuses(source, naming=[f"file {lost} of 6 is missing", "total_size"])
    index["metadata"]["total_size"] -= 2 * 64 * 64 * 4
    (source / INDEX).write_text(json.dumps(index))
    run("convert", source, out, *SMALL)
    assert len(read_tensors(out)) == 10


def test_shards_that_count_from_zero_or_are_empty(run, refuses, plain, out):
    tensors = read_tensors(plain)
    folders.write_shards(plain, tensors, {})
    run("convert", plain, out, *SMALL)
    (plain / "model-00002-of-00002.safetensors").unlink()
    refuses(plain, "--overwrite", naming=["file 2 of 2 is missing"])
    folders.write_shards(plain, tensors)
    (plain / "model-00001-of-00001.safetensors").rename(plain / "model-00000-of-00001.safetensors")
    index = json.loads((plain / INDEX).read_text().replace("00001-of", "00000-of"))
    total = sum(tensor.nbytes for tensor in tensors.values())
    # As if a file 1 had gone from the folder and from the index.
    (plain / INDEX).write_text(json.dumps(index | {"metadata": {"total_size": total + 64}}))
    refuses(plain, "--overwrite", naming=["file 1 of 1 is missing", "total_size"])
    (plain / INDEX).write_text(json.dumps(index | {"metadata": {"total_size": total}}))
    run("convert", plain, out, *SMALL, "--overwrite")
    assert_same_bits(out, tensors)
    (plain / INDEX).unlink()
    refuses(plain, "--overwrite", naming=["file 1 of 1 is missing"])


def test_files_that_may_not_be_the_whole_model(refuses, plain):
    save_file({"head.weight": torch.randn(2, 2)}, plain / "head.safetensors")
    refuses(plain, naming=["head.safetensors", "holds weights"])
    save_file({"mixer.A_log": torch.randn(2)}, plain / "head.safetensors")
    (plain / "head.safetensors").rename(plain / "model_rest.safetensors")
    refuses(plain, naming=["model_rest.safetensors", "holds weights"])
    (plain / "model_rest.safetensors").unlink()
    (plain / "model.safetensors").rename(plain / "model_a.safetensors")
    refuses(plain, naming=["model_a.safetensors", "no other file is missing"])


def test_wrappers_names(run, refuses, tmp_path, out):
    own = {"encoder.module.weight": torch.randn(3, 3), "norm.weight": torch.randn(3)}
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in own.items()}
    run("convert", write_model(tmp_path / "in", wrapped), out, *SMALL)
    assert_same_bits(out, own)
    in_peft = {f"base_model.model.{name}": tensor for name, tensor in own.items()}
    refuses(write_model(tmp_path / "peft", in_peft), naming=["PEFT", "--lora"])


def test_what_training_leaves_in_place_of_weights(run, refuses, tmp_path):
    def lora(name):
        parts = ["base_layer", f"lora_A{name}", f"lora_B{name}"]
        return {f"model.q_proj.{part}.weight": torch.randn(2, 2) for part in parts}

    refuses(write_model(tmp_path / "bare", lora("")), naming=["not merged", "--lora"])
    refuses(write_model(tmp_path / "code", lora(".default"), auto_map={}), naming=["not merged"])
    run("inspect", write_model(tmp_path / "own", lora(".speech"), auto_map={}))
    empty = {"model.embed_tokens.weight": torch.zeros(0), "model.norm.weight": torch.randn(4)}
    refuses(write_model(tmp_path / "zero", empty, vocab_size=9), naming=["ZeRO-3", "gathered"])


def test_a_supplied_config(run, refuses, plain, tmp_path, out):
    def supplied(config):
        (tmp_path / "other.json").write_text(json.dumps(config))
        return ["--config", tmp_path / "other.json"]

    def converted(*options):
        run("convert", plain, out, *SMALL, "--overwrite", *options)
        return read_config(out)

    edit_config(plain, limit=[0.0, float("inf")])
    own = read_config(plain)
    respelled = {"model_type": "novel", "hidden_size": 64, "use_cache": False, "dtype": "bfloat16"}
    respelled["rope_parameters"] = {"rope_theta": 1000000, "rope_type": "default"}
    respelled["limit"] = [0, {"__float__": "Infinity"}]
    assert converted(*supplied(respelled)) == own
    for other in (own | {"rope_theta": 5.0}, {"rope_theta": 5.0}):
        refuses(plain, *supplied(other), naming=["rope_theta", "--prefer"])
        assert converted(*supplied(other), "--prefer", "checkpoint") == own
        assert converted(*supplied(other), "--prefer", "config") == own | {"rope_theta": 5.0}
    (plain / "config.json").unlink()
    refuses(plain, naming=["--config"])
    assert converted(*supplied(own)) == own


def test_parts_and_resuming_give_the_same_bytes(run, command, tmp_path, out):
    tensors = {f"{n}.w": noise((50, 3, 400), torch.int16) for n in range(20)}
    tensors |= {"5.empty": torch.zeros(0), "7.scalar": torch.tensor(2.0)}
    source = write_model(tmp_path / "in", tensors)
    options = ["--to", "hf", "--max-shard-size", "300kB", "--max-memory", "1MB", "--dtype", "f16"]
    run("convert", source, tmp_path / "whole", *options)
    for part in (2, 0, 1):
        run("convert", source, tmp_path / "parts", *options, "--part", f"{part}/3")
    arguments = ["convert", source, out, *options, "--threads", 1]
    file_faults.run(command, arguments, tmp_path, on="pwrite", kind="kill", at=20)
    assert not out.exists()
    assert "resumed" in run(*arguments, "--resume").stderr
    expected = folders.snapshot(tmp_path / "whole")
    assert folders.snapshot(out) == folders.snapshot(tmp_path / "parts") == expected


def test_too_many_matrices_are_refused_at_once(run, tmp_path):
    size = 1024 * 256
    header = {
        f"w{n}": {
            "dtype": "U8",
            "shape": [1024, 16, 16],
            "data_offsets": [n * size, (n + 1) * size],
        }
        for n in range(2049)
    }
    source = write_header(tmp_path / "in", header, size=2049 * size)
    assert "over the limit" in run("inspect", source, code=2).stderr


def test_a_huge_first_axis_costs_no_memory(command, tmp_path, out):
    shape = [1_000_000, 16, 16]
    entry = {"dtype": "U8", "shape": shape, "data_offsets": [0, 256_000_000]}
    source = write_header(tmp_path / "in", {"w": entry}, size=256_000_000)
    options = ["--to", "hf", "--no-fsync", "--max-memory", "16MB"]
    assert peak_rss(command, "convert", source, out, *options) < 100e6
    (out / "model.safetensors").unlink()

"""The ways in which converters have gone wrong, each with the smallest values that show it."""

import io
import json

import pytest
import torch
import transformers

from judges import dcp, folders, mxfp4
from judges.hf_models import MODELS, assert_transformers_agrees, make_reference, random_model
from judges.megatron import Parallel, iteration_folder, save_with_megatron
from judges.memory import peak_rss
from judges.tensors import assert_same_bits, edit_config, read_config, read_tensors

EXPERTS = "model.layers.0.mlp.experts"
FC1 = "decoder.layers.mlp.experts.experts.linear_fc1"
FC2 = "decoder.layers.mlp.experts.experts.linear_fc2"
ONE_EXPERT = {"num_hidden_layers": 1, "num_experts_per_tok": 1}
ONE_GPT_OSS_EXPERT = ONE_EXPERT | {"num_local_experts": 1}


def bf16(values):
    return torch.tensor(values, dtype=torch.bfloat16)


@pytest.fixture
def convert(run, tmp_path):
    """Converts into a new folder, and returns it."""

    def convert(source, layout, *options):
        out = tmp_path / f"{layout}-{len(list(tmp_path.iterdir()))}"
        run("convert", source, out, "--to", layout, *options)
        return out

    return convert


@pytest.fixture
def megatron_tensors(convert):
    return lambda source: dcp.read_dcp(convert(source, "megatron") / "release")


@pytest.fixture
def export(convert, tmp_path):
    """The Hugging Face folder that Reloom makes of a real Megatron save of `reference`."""

    def export(reference, parallel, **options):
        saved = save_with_megatron(tmp_path / "saved", reference, parallel, **options)
        return convert(saved, "hf", "--config", reference.folder)

    return export


@pytest.fixture
def one_block(tmp_path):
    """An MXFP4 model whose down projection is zero but for the first bytes of its first rows."""

    def make(rows, scale=127):
        sizes = {"hidden_size": 32, "intermediate_size": 32, "rms_norm_eps": 1e-5}
        folder = mxfp4.save_mxfp4(tmp_path / "packed", "gpt-oss", **sizes, **ONE_GPT_OSS_EXPERT)
        blocks = torch.zeros(1, 32, 1, 16, dtype=torch.uint8)
        blocks[0, : len(rows), 0, 0] = torch.tensor(rows)
        scales = torch.full((1, 32, 1), scale, dtype=torch.uint8)
        changes = {f"{EXPERTS}.down_proj_blocks": blocks, f"{EXPERTS}.down_proj_scales": scales}
        folders.edit_tensors(folder, changes)
        return folder

    return make


def two_by_two(folder, changes):
    sizes = {"hidden_size": 2, "intermediate_size": 2}
    random_model(MODELS["gpt-oss"] | sizes | ONE_GPT_OSS_EXPERT).save_pretrained(folder)
    folders.edit_tensors(folder, {f"{EXPERTS}.{name}": bf16([v]) for name, v in changes.items()})
    return folder


# Layout


def test_square_transpose(convert, megatron_tensors, tmp_path):
    source = two_by_two(tmp_path / "source", {"down_proj": [[1, 3], [2, 4]]})
    state = megatron_tensors(source)
    assert state[f"{FC2}.weight"].tolist() == [[[[1, 2], [3, 4]]]]
    state[f"{FC2}.weight"] = bf16([[[[5, 6], [7, 8]]]])
    out = convert(dcp.write_dcp(tmp_path / "trained", state), "hf", "--config", source)
    assert read_tensors(out)[f"{EXPERTS}.down_proj"].tolist() == [[[5, 7], [6, 8]]]


def test_square_transpose_from_mxfp4(convert, megatron_tensors, one_block):
    source = one_block([0x42, 0x65])
    assert megatron_tensors(source)[f"{FC2}.weight"][0, 0, :2, :2].tolist() == [[1, 2], [3, 4]]
    decoded = read_tensors(convert(source, "hf", "--quant", "none"))
    assert decoded[f"{EXPERTS}.down_proj"][0, :2, :2].tolist() == [[1, 3], [2, 4]]


@pytest.mark.parametrize("width", [32, 16])
def test_square_transpose_when_hidden_is_twice_the_width_or_more(export, tmp_path, width):
    reference = make_reference(tmp_path / "source", "gpt-oss", intermediate_size=width)
    assert_same_bits(export(reference, Parallel()), reference.folder)


def test_gate_up_order(megatron_tensors, tmp_path):
    g0, g1, u0, u1 = 10, 11, 20, 21
    interleaved = {"gate_up_proj": [[g0, u0, g1, u1], [-g0, -u0, -g1, -u1]]}
    interleaved["gate_up_proj_bias"] = [g0, u0, g1, u1]
    state = megatron_tensors(two_by_two(tmp_path / "source", interleaved))
    assert state[f"{FC1}.weight"][0, 0].tolist() == [[n, -n] for n in (g0, g1, u0, u1)]
    assert state[f"{FC1}.bias"][0, 0].tolist() == [g0, g1, u0, u1]


def test_gate_up_order_moves_scales_with_their_rows(megatron_tensors, one_block):
    source = one_block([0])
    ones = torch.full((1, 64, 1, 16), 0x22, dtype=torch.uint8)
    scales = torch.arange(127, 127 + 64, dtype=torch.uint8).view(1, 64, 1)
    name = f"{EXPERTS}.gate_up_proj"
    folders.edit_tensors(source, {f"{name}_blocks": ones, f"{name}_scales": scales})
    column = megatron_tensors(source)[f"{FC1}.weight"][0, 0, :, 0]
    assert column.log2().tolist() == [*range(0, 64, 2), *range(1, 64, 2)]


def test_gate_up_order_of_fused_qwen(convert, tmp_path):
    sizes = {"hidden_size": 4, "moe_intermediate_size": 2, "num_experts": 1}
    source = make_reference(tmp_path / "source", "qwen3-moe", fused=True, **sizes, **ONE_EXPERT)
    rows = bf16([[[10], [11], [20], [21]]]).expand(1, 4, 4)
    folders.edit_tensors(source.folder, {f"{EXPERTS}.gate_up_proj": rows})
    tensors = read_tensors(convert(source.folder, "hf"))
    assert tensors[f"{EXPERTS}.0.gate_proj.weight"].tolist() == [[10] * 4, [11] * 4]
    assert tensors[f"{EXPERTS}.0.up_proj.weight"].tolist() == [[20] * 4, [21] * 4]


def test_fused_or_per_expert_names(run, megatron_tensors, tmp_path):
    two = {"num_experts": 2, "num_experts_per_tok": 1}
    fused = make_reference(tmp_path / "fused", "qwen3-moe", fused=True, **two).folder
    apart = make_reference(tmp_path / "apart", "qwen3-moe", **two).folder
    assert_same_bits(megatron_tensors(fused), megatron_tensors(apart))
    name = f"{EXPERTS}.1.up_proj.weight"
    folders.edit_tensors(fused, {name: read_tensors(apart)[name]})
    convert = ["convert", fused, tmp_path / "out", "--to", "megatron"]
    folders.assert_refused(run, tmp_path, *convert, naming=[EXPERTS])


def test_grouped_qkv(megatron_tensors, tmp_path):
    sizes = {"num_attention_heads": 4, "head_dim": 2, "hidden_size": 12, "num_hidden_layers": 1}
    source = make_reference(tmp_path / "source", "qwen3-tied", **sizes).folder
    q, k, v = [10, 11, 12, 13], [20, 21], [30, 31]
    for part, heads in {"q": q, "k": k, "v": v}.items():
        rows = bf16(heads).repeat_interleave(2)[:, None].expand(-1, 12)
        folders.edit_tensors(source, {f"model.layers.0.self_attn.{part}_proj.weight": rows})
    qkv = megatron_tensors(source)["decoder.layers.self_attention.linear_qkv.weight"]
    assert qkv[0, ::2, 0].tolist() == [q[0], q[1], k[0], v[0], q[2], q[3], k[1], v[1]]


def test_strided_input(convert, fixtures, tmp_path):
    home = fixtures / "megatron/gptoss_square_ep2"
    state = dcp.read_dcp(iteration_folder(home / "megatron"))
    views = {key: t.mT.contiguous().mT if t.dim() > 1 else t for key, t in state.items()}
    source = dcp.write_dcp(tmp_path / "source", views)
    assert not torch.load(io.BytesIO(dict(dcp.records(source))[f"{FC2}.weight"])).is_contiguous()
    assert_same_bits(convert(source, "hf", "--config", home / "hf"), home / "hf")


# Sharding


@pytest.mark.parametrize("experts", [4, 12])
@pytest.mark.parametrize("singleton", [False, True])
def test_local_expert_ids(export, tmp_path, experts, singleton):
    reference = make_reference(tmp_path / "source", "qwen3-moe", num_experts=experts)
    assert_same_bits(export(reference, Parallel(ep=2), singleton_keys=singleton), reference.folder)


@pytest.mark.parametrize(("tp", "etp"), [(2, 2), (2, 1), (1, 2)])
def test_gate_up_under_tp(export, tmp_path, tp, etp):
    sizes = {"moe_intermediate_size": 2, "intermediate_size": 2, "num_hidden_layers": 2}
    reference = make_reference(tmp_path / "source", "qwen3-moe-mixed", **sizes)
    out = export(reference, Parallel(tp=tp, etp=etp), per_layer_keys=True)
    assert_same_bits(out, reference.folder)


def test_pipeline_offsets(export, tmp_path):
    reference = make_reference(tmp_path / "source", "qwen3-moe", num_hidden_layers=3)
    assert_same_bits(export(reference, Parallel(pp=2, first_stage_layers=1)), reference.folder)


@pytest.mark.parametrize("tied", [False, True])
def test_vocabulary_padding(export, tmp_path, tied):
    reference = make_reference(tmp_path / "source", "llama", vocab_size=5, tie_word_embeddings=tied)
    out = export(reference, Parallel(tp=2), vocab_multiple=128)
    saved = dcp.read_dcp(iteration_folder(tmp_path / "saved"))
    assert len(saved["embedding.word_embeddings.weight"]) == 256
    assert read_config(out)["vocab_size"] == 5
    assert_same_bits(out, reference.folder)


# Quantization


@pytest.mark.parametrize("scale", [0, 127, 254])
def test_zero_block(megatron_tensors, one_block, scale):
    assert (megatron_tensors(one_block([0], scale))[f"{FC2}.weight"] == 0).all()


def test_lost_scale(run, megatron_tensors, one_block, tmp_path):
    source, name = one_block([0x04], scale=125), f"{EXPERTS}.down_proj_scales"
    tensors = read_tensors(source)
    scales = {name: tensors.pop(name)}
    folders.write_shards(source, tensors, scales)
    assert megatron_tensors(source)[f"{FC2}.weight"][0, 0, 0, 0] == 2 * 0.25
    folders.write_shards(source, tensors)
    convert = ["convert", source, tmp_path / "out", "--to", "megatron"]
    folders.assert_refused(run, tmp_path, *convert, naming=[name])


def test_nibble_order(megatron_tensors, one_block):
    assert megatron_tensors(one_block([0x21]))[f"{FC2}.weight"][0, 0, 0, :2].tolist() == [0.5, 1]


def test_re_encoding_never_touches_a_pure_move(convert, one_block):
    source = one_block([0x05])  # Its largest value is 3, which an encoder would store as 6 * 0.5.
    moved = read_tensors(convert(source, "openai"))
    assert moved["block.0.mlp.mlp2_weight.blocks"][0, 0, 0, 0] == 0x05
    assert moved["block.0.mlp.mlp2_weight.scales"][0, 0, 0] == 127
    assert_same_bits(convert(source, "hf"), source)


def test_exempt_tensors(convert, fixtures):
    out = convert(fixtures / "hf/gpt-oss-original", "hf")
    assert read_config(out)["quantization_config"] == mxfp4.QUANTIZATION_CONFIG
    for name, tensor in read_tensors(out).items():
        assert (tensor.dtype == torch.uint8) == (".experts." in name and "bias" not in name)


# Completeness and config


def test_absent_optional_layer(convert, fixtures, tmp_path):
    home = fixtures / "megatron/qwen3moe_mcore015_singleton"
    base = folders.copy(home / "hf", tmp_path / "base")
    tensors = read_tensors(base)
    last = {"lm_head.weight": tensors.pop("lm_head.weight")}
    last["model.layers.4.eh_proj.weight"] = bf16([[1, 2]])
    folders.write_shards(base, tensors, last)
    out = convert(home / "megatron", "hf", "--config", base, "--max-shard-size", "200000")
    assert (out / "model.safetensors.index.json").exists()
    assert_same_bits(out, home / "hf")


def test_damaged_input(run, fixtures, tmp_path):
    source = folders.copy(fixtures / "hf/qwen3-moe", tmp_path / "source")
    convert = ["convert", source, tmp_path / "out", "--to", "megatron"]
    expert = f"{EXPERTS}.7."
    tensors = read_tensors(source)
    folders.write_shards(source, {n: t for n, t in tensors.items() if not n.startswith(expert)})
    folders.assert_refused(run, tmp_path, *convert, naming=[expert])
    folders.write_shards(source, tensors)
    [shard] = source.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1])
    folders.assert_refused(run, tmp_path, *convert, naming=[shard.name])


def test_repeated_write(run, convert, fixtures):
    """A failed write is in test_destination.py."""
    out = convert(fixtures / "hf/gpt-oss-mxfp4", "hf", "--max-shard-size", "50000")
    source = fixtures / "hf/qwen3-moe"
    run("convert", source, out, "--to", "hf", "--max-shard-size", "300000", "--overwrite")
    assert_same_bits(out, source)


def test_stale_config(convert, fixtures):
    source = fixtures / "hf/gpt-oss-mxfp4"
    for out, packed in [
        (convert(source, "hf"), True),
        (convert(source, "hf", "--quant", "none"), False),
        (convert(convert(source, "megatron"), "hf"), False),
        (convert(convert(source, "megatron"), "hf", "--config", source), False),
    ]:
        assert ("quantization_config" in read_config(out)) == packed
        assert any(name.endswith("_scales") for name in read_tensors(out)) == packed


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-moe", "qwen3-moe-square", "llama"])
def test_lost_settings(convert, tmp_path, name, spelling):
    """The tokenizer and chat template are in test_hugging_face.py."""
    reference = make_reference(tmp_path / "source", name)
    expected = transformers.AutoConfig.from_pretrained(reference.folder)
    if spelling == "rope_scaling":
        rope = {key: MODELS[name].get(key) for key in ("rope_theta", "rope_scaling")}
        edit_config(reference.folder, remove=["rope_parameters"], **rope)
    out = convert(convert(reference.folder, "megatron"), "hf")
    found = transformers.AutoConfig.from_pretrained(out)
    for setting in MODELS[name].keys() - {"rope_theta", "rope_scaling"} | {"rope_parameters"}:
        assert getattr(found, setting) == getattr(expected, setting), setting
    assert_transformers_agrees(out, reference)


def test_blanket_cast(convert, tmp_path):
    source = make_reference(tmp_path / "source", "gpt-oss", num_local_experts=2).folder
    bias = torch.tensor([7.0, 7.01])
    folders.edit_tensors(
        source, {f"model.layers.{n}.mlp.router.bias": bias.clone() for n in range(4)}
    )
    saved = convert(source, "megatron")
    assert torch.equal(dcp.read_dcp(saved / "release")["decoder.layers.mlp.router.bias"][3], bias)
    assert_same_bits(convert(saved, "hf"), source)


class MakesAFileIfUnpickled:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_plain_megatron_checkpoint(convert, fixtures, tmp_path):
    home, marker = fixtures / "megatron/qwen3moe_optimizer_ep2", tmp_path / "marker"
    state = dcp.read_dcp(iteration_folder(home / "megatron"))
    assert any("optimizer." in key for key in state)
    state[f"optimizer.state.exp_avg.{FC2}.weight"] = torch.ones(state[f"{FC2}.weight"].shape)
    state[f"{FC2}._extra_state/shard_0.0_2.4"] = MakesAFileIfUnpickled(marker)
    source = dcp.write_dcp(tmp_path / "source", state)
    index = dcp.read_index(source)
    index.planner_data = MakesAFileIfUnpickled(marker)
    dcp.write_index(source, index)
    assert_same_bits(convert(source, "hf", "--config", home / "hf"), home / "hf")
    assert not marker.exists()


# Scale


def test_memory(run, command, tmp_path):
    cap, peaks = 16 * 2**20, {}
    for experts in (16, 32):  # The fused gate and up tensor is 64 MiB, then 128.
        sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_local_experts": experts}
        config = MODELS["gpt-oss"] | sizes | {"quantization_config": mxfp4.QUANTIZATION_CONFIG}
        (tmp_path / "config.json").write_text(json.dumps(config))
        source = tmp_path / f"sample{experts}"
        run("sample", source, "--model", tmp_path / "config.json", "--layers", 1)
        for layout in ("megatron", "hf"):
            out = tmp_path / f"{layout}{experts}"
            options = ["--to", layout, "--max-memory", cap, "--threads", 2, "--no-fsync"]
            peaks[layout, experts] = peak_rss(command, "convert", source, out, *options)
            source = out
    for layout in ("megatron", "hf"):
        assert peaks[layout, 32] < peaks[layout, 16] + cap / 2, peaks
        assert peaks[layout, 32] < 64 * 2**20, peaks


def test_quadratic_bookkeeping(convert, tmp_path):
    """40,000 tiny tensors all arrive. How the time grows with them is a row of the benchmarks."""
    experts = 40_000 // 3
    sizes = {"hidden_size": 2, "moe_intermediate_size": 1, "num_experts": experts}
    model = random_model(MODELS["qwen3-moe"] | sizes | ONE_EXPERT)
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    apart = convert(tmp_path / "fused", "hf")
    tensors = read_tensors(convert(convert(apart, "megatron"), "hf"))
    down = torch.stack([tensors[f"{EXPERTS}.{n}.down_proj.weight"] for n in range(experts)])
    assert torch.equal(down, model.get_parameter(f"{EXPERTS}.down_proj"))

"""--like gives a release's own bytes back, from every kind of source."""

import shutil

import pytest
import torch
from torch.distributed.tensor import Shard
from transformers import Llama4TextConfig
from transformers.models.llama4 import modeling_llama4

import reloom
from judges import file_faults, folders, hf_models, lora, quantizers, rank_files, releases
from judges.tensors import assert_same_bits, bits, edit_config, read_config, read_tensors
from judges.tokenizer import save_tokenizer

SCHEMES = [
    "fp8-block",
    "fp8-block:block=64x32,e8m0",
    "fp8-block:compressed-tensors",
    "fp8-block:modelopt",
    "fp8-channel",
    "fp8-channel:modelopt",
    "fp8-tensor:fp8",
    "fp8-tensor:compressed-tensors",
    "int4",
    "int4:group=32,asymmetric",
    "int8",
    "int8:activations",
    "int8:group=128,asymmetric",
    "nvfp4",
    "nvfp4:modelopt",
    "mxfp4",
    "mxfp8",
    "mxfp8:modelopt",
]
Q = "model.layers.1.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def plain(run, tmp_path_factory):
    return releases.sampled(run, tmp_path_factory.mktemp("like"))


@pytest.fixture(scope="module")
def release(plain):
    folder = releases.quantized(plain, plain.parent / "release", "fp8-block")
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def start(release):
    return releases.decoded(release, release.parent / "start")


@pytest.fixture
def like(tmp_path):
    def like(source, release, name="out", **options):
        return reloom.convert(source, tmp_path / name, "hf", like=release, fsync=False, **options)

    return like


def assert_is_release(folder, release):
    assert_same_bits(folder, release)
    assert read_config(folder).get("quantization_config") == read_config(release).get(
        "quantization_config"
    )
    name = "hf_quant_config.json"
    assert folders.snapshot(folder).get(name) == folders.snapshot(release).get(name)


def assert_returns_through_megatron(release, tmp_path):
    start = releases.decoded(release, tmp_path / "start")
    reloom.convert(start, tmp_path / "megatron", "megatron", fsync=False)
    report = reloom.convert(tmp_path / "megatron", tmp_path / "out", "hf", like=release)
    assert_is_release(tmp_path / "out", release)
    return report


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_encoding_returns_byte_for_byte(plain, like, tmp_path, scheme):
    release = releases.quantized(plain, tmp_path / "release", scheme)
    report = assert_returns_through_megatron(release, tmp_path)
    assert report.quantization and all(entry.kept == 1 for entry in report.quantization)
    assert not [note for note in report.notes if "warning" in note and "tokenizer" not in note]

    afresh = dict(reloom.open(tmp_path / "start").tensors(quant=scheme))
    stored = read_tensors(release)
    assert not all(torch.equal(bits(afresh[name]), bits(stored[name])) for name in stored)

    for folder in (release, tmp_path / "start"):
        edit_config(folder, model_type="unheard_of")
    assert_is_release(like(tmp_path / "start", release, "carried").path, release)


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "gpt-oss-mxfp4-square"])
def test_gpt_oss_returns_byte_for_byte(fixtures, like, tmp_path, name):
    release = folders.copy(fixtures / "hf" / name, tmp_path / "release")
    releases.scramble(release, releases.decoded(release, tmp_path / "plain"))
    assert_returns_through_megatron(release, tmp_path)
    # Only the release's family knows that packing turns the experts.
    assert_is_release(like(tmp_path / "start", release, "carried", carry=True).path, release)


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
def test_in_any_dtype_and_in_memory(release, tmp_path, dtype):
    source = releases.decoded(release, tmp_path / "source", dtype)
    assert_same_bits(dict(reloom.open(source).tensors(like=release)), release)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_unquantized_values_that_were_only_rounded_are_the_releases(release, like, tmp_path, dtype):
    generator = torch.Generator().manual_seed(0)
    names = ["model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"]
    stored = read_tensors(release)
    shapes = {name: (400, 128) if stored[name].ndim == 2 else (128,) for name in names}
    fine = {name: torch.randn(shapes[name], generator=generator).to(dtype) for name in names}
    release = releases.changed(release, tmp_path / "release", fine, vocab_size=400)
    start = releases.decoded(release, tmp_path / "start")
    head = read_tensors(start)["lm_head.weight"]
    assert head.dtype == torch.bfloat16
    head[300] += 1
    tuned = releases.changed(start, tmp_path / "tuned", {"lm_head.weight": head})

    expected = read_tensors(release)
    expected["lm_head.weight"][300] = head[300]
    assert_same_bits(like(tuned, release).path, expected)
    assert_same_bits(dict(reloom.open(tuned).tensors(like=release, max_memory="1MB")), expected)


@pytest.mark.parametrize("how", ["like", "quant"])
def test_float_scales_are_not_copied_where_powers_of_two_are_promised(release, tmp_path, how):
    settings = read_config(release)["quantization_config"] | {"scale_fmt": "ue8m0"}
    scales = {n: t.log2().ceil().exp2() for n, t in read_tensors(release).items() if "scale" in n}
    powers = releases.changed(release, tmp_path / "powers", scales, quantization_config=settings)
    options = {"like": powers} if how == "like" else {"quant": "fp8-block:e8m0"}
    out = reloom.convert(release, tmp_path / "out", "hf", fsync=False, **options).path
    assert read_config(out)["quantization_config"]["scale_fmt"] == "ue8m0"
    found = {name: tensor.float() for name, tensor in read_tensors(out).items()}
    assert all((found[name].frexp().mantissa == 0.5).all() for name in scales)
    ours, theirs = (dict(reloom.open(each).tensors(dtype="f32"))[Q] for each in (out, release))
    assert (ours - theirs).norm() < 0.04 * theirs.norm()


def test_either_side_may_be_carried(release, start, like):
    assert_is_release(like(start, release, "source", carry=True).path, release)
    assert_is_release(like(start, reloom.open(release, carry=True), "release").path, release)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "unheard_of"])
def test_from_ranks_with_fused_experts_and_no_config(release, start, run, tmp_path, model_type):
    release = releases.changed(release, tmp_path / "release", model_type=model_type)
    state = dict(reloom.open(start).tensors("transformers", dtype="f32"))
    assert "model.layers.1.mlp.experts.gate_up_proj" in state
    ranks = rank_files.save_ranks(tmp_path / "run/actor", state, (2,), lambda *_: [Shard(0)])
    run("convert", ranks, tmp_path / "out", "--to", "hf", "--like", release, "--no-fsync")
    assert_is_release(tmp_path / "out", release)
    assert (tmp_path / "out/tokenizer.json").read_text() == (release / "tokenizer.json").read_text()
    assert read_config(tmp_path / "out")["dtype"] == "bfloat16"


@pytest.mark.parametrize("scheme", ["int4:asymmetric", "nvfp4", "fp8-block:deepseek-v4"])
def test_a_carried_save_lacks_no_plane_of_the_release(plain, like, tmp_path, scheme):
    release = releases.quantized(plain, tmp_path / "release", scheme)
    state = dict(reloom.open(release).tensors("transformers", dtype="bf16"))
    edit_config(release, model_type="unheard_of")
    torch.save(state, tmp_path / "state.pt")
    assert_is_release(like(tmp_path / "state.pt", release).path, release)
    del state[Q]
    torch.save(state, tmp_path / "state.pt")
    with pytest.raises(reloom.Error, match=f"it lacks {Q}, which"):
        like(tmp_path / "state.pt", release, "part")


@pytest.mark.parametrize("width", [16, 32, 48])
def test_llama4s_experts_are_stacked_the_other_way_round(like, tmp_path, width):
    config = Llama4TextConfig(hidden_size=32, intermediate_size=width, num_local_experts=2)
    stacked = modeling_llama4.Llama4TextExperts(config)
    apart = torch.nn.ModuleList(modeling_llama4.Llama4TextMLP(config) for _ in range(2))
    torch.manual_seed(0)
    for parameter in stacked.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    prefix, settings = "model.layers.0.feed_forward.experts.", {"model_type": "llama4_text"}
    source = releases.write(tmp_path / "source", stacked.state_dict(prefix=prefix), settings)
    plain = releases.write(tmp_path / "plain", apart.state_dict(prefix=prefix), settings)
    release = releases.quantized(plain, tmp_path / "release", "int8:channel", quant_only="experts")

    found = reloom.open(like(source, release).path).tensors(dtype="f32")
    apart.load_state_dict({name.removeprefix(prefix): tensor for name, tensor in found})
    tokens = torch.randn(2, 5, 32)
    outputs = torch.cat([expert(own) for expert, own in zip(apart, tokens, strict=True)])
    expected = stacked(tokens.flatten(0, 1))
    assert (outputs - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("name", ["qwen3moe_tp2_pp2_ep2", "gptoss_tp2_pp2_ep2"])
def test_from_megatrons_own_save(fixtures, like, tmp_path, name):
    save = fixtures / "megatron" / name
    halves = {key: tensor.half() for key, tensor in read_tensors(save / "hf").items()}
    zeros = {key: torch.zeros_like(tensor) for key, tensor in halves.items()}
    release = releases.write(tmp_path / "release", zeros, read_config(save / "hf"))
    assert_same_bits(like(save / "megatron", release).path, halves)


def test_from_zero(fixtures, like, tmp_path):
    shutil.unpack_archive(fixtures / "deepspeed.tar.xz", tmp_path, filter="data")
    masters = read_tensors(tmp_path / "zero3/expected")
    halves = {name: torch.zeros_like(t).half() for name, t in masters.items()}
    release = releases.changed(tmp_path / "zero3/expected", tmp_path / "release", halves)
    out = like(tmp_path / "zero3/run", release).path
    assert_same_bits(out, {name: tensor.half() for name, tensor in masters.items()})


def test_from_a_model_in_memory(release, start, like):
    model = hf_models.load_model(start).bfloat16()
    report = like(model, release)
    assert_is_release(report.path, release)
    assert (report.path / "tokenizer.json").exists()


def test_a_fine_tune_keeps_what_it_did_not_change(release, start, like, tmp_path):
    before = read_tensors(start)[Q]
    after = before.clone()
    after[128:] += torch.randn(128, 128, generator=torch.Generator().manual_seed(0)) * before.std()
    report = like(releases.changed(start, tmp_path / "tuned", {Q: after}), release)

    found, stored = read_tensors(report.path), read_tensors(release)
    ours, theirs = (quantizers.decoded(tensors)[Q] for tensors in (found, stored))
    assert (ours - after).norm() / after.float().norm() < 0.04
    for name, kept in ((Q, 128), (f"{Q}_scale_inv", 1)):
        found[name], stored[name] = found[name][:kept], stored[name][:kept]
    assert_same_bits(found, stored)

    update = (after.float() - before.float()).flatten()
    survived = ((ours - theirs).flatten() @ update / (update @ update)).item()
    shares = {entry.parameter: entry.survived for entry in report.quantization}
    assert shares.pop("attention.q") == pytest.approx(survived, abs=1e-3)
    assert set(shares.values()) == {None}


def test_an_update_that_rounds_away_is_a_warning(release, like, tmp_path):
    masters = releases.decoded(release, tmp_path / "masters", "f32")
    nudged = read_tensors(masters)[Q]
    nudged[:, ::2] *= 1.001
    report = like(releases.changed(masters, tmp_path / "tuned", {Q: nudged}), release)
    assert [note for note in report.notes if note.startswith("warning: attention.q")]


def test_an_adapter_on_the_release_itself(release, start, like, tmp_path):
    adapter = tmp_path / "adapter"
    merged = lora.train(hf_models.load_model(start), adapter, target_modules=["q_proj"])
    wanted = merged.merge_and_unload().state_dict()[Q]
    report = like(release, release, lora=adapter)
    found, stored = read_tensors(report.path), read_tensors(release)
    assert (quantizers.decoded(found)[Q] - wanted).norm() / wanted.norm() < 0.04
    assert_same_bits(*({n: t for n, t in x.items() if "q_proj" not in n} for x in (found, stored)))
    [entry] = [entry for entry in report.quantization if entry.parameter == "attention.q"]
    assert entry.survived == pytest.approx(1, abs=0.02)


def test_an_adapter_that_the_releases_dtype_loses(release, start, like, tmp_path):
    adapter = tmp_path / "adapter"
    lora.train(hf_models.load_model(start), adapter, target_modules=["lm_head"], lora_alpha=1e-4)
    notes = like(release, release, lora=adapter).notes
    assert [note for note in notes if note.startswith("warning") and "adapter's update" in note]


def test_from_another_encoding(release, start, like, tmp_path):
    source = reloom.convert(start, tmp_path / "source", "hf", quant="nvfp4:modelopt").path
    out = like(source, release).path
    assert not (out / "hf_quant_config.json").exists()
    assert read_config(out)["quantization_config"] == read_config(release)["quantization_config"]
    wanted = dict(reloom.open(source).tensors(dtype="f32"))
    for name, tensor in quantizers.decoded(read_tensors(out)).items():
        assert (tensor - wanted[name]).norm() <= 0.04 * wanted[name].norm(), name


def test_parts_resuming_and_dry_runs(run, command, release, start, tmp_path):
    release = folders.copy(release, tmp_path / "release")
    out = tmp_path / "work/out"
    out.parent.mkdir()
    without = ["convert", start, out, "--to", "hf", "--max-shard-size", "300kB", "--no-fsync"]
    args = [*without, "--like", release]
    assert "Would write" in run(*args, "--dry-run").stdout
    assert not list(out.parent.iterdir())
    for part in ("1/2", "0/2"):
        run(*args, "--part", part)
    assert_is_release(out, release)

    def kill():
        shutil.rmtree(out)
        assert file_faults.run(
            command, args, out.parent, on="pwrite", kind="kill", at=12
        ).returncode

    kill()
    assert f"--like was '{release}'" in run(*without, "--resume", code=2).stderr
    run(*args, "--resume")
    assert_is_release(out, release)
    kill()
    releases.write(release, read_tensors(release))
    assert "has changed, in" in run(*args, "--resume", code=2).stderr


def test_patterns_reach_the_plan_and_its_recipe(run, start, tmp_path):
    out = tmp_path / "out"
    args = ["convert", start, out, "--to", "hf", "--quant", "int8", "--max-shard-size", "300kB"]
    args += ["--quant-only", "o_proj", "--quant-only", "experts", "--no-fsync"]
    run(*args, "--quant-except", "layers.0", "--part", "0/2")
    refusal = run(*args, "--part", "1/2", code=2).stderr
    assert "--quant-except was 'layers.0' and is now ''" in refusal
    run(*args, "--quant-except", "layers.0", "--part", "1/2")
    packed = {name for name in read_tensors(out) if name.endswith("_packed")}
    assert len(packed) == 7 and all(name.startswith("model.layers.1.") for name in packed)
    patterns = {"quant_only": ("o_proj", "experts"), "quant_except": "layers.0"}
    assert_same_bits(dict(reloom.open(start).tensors(quant="int8", **patterns)), out)
    with pytest.raises(reloom.Error, match="quant_only is empty"):
        reloom.open(start).tensors(quant="int8", quant_only=[])

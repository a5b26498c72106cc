"""What a fine-tune does to a release's global scales, and where calibrated scales go."""

import json

import pytest
import torch
from safetensors.torch import save_file

import reloom
from judges import faults, folders, releases
from judges.tensors import assert_same_bits, read_config, read_tensors

ATTENTION = "model.layers.1.self_attn"
Q, K, V = (f"{ATTENTION}.{letter}_proj.weight" for letter in "qkv")
GLOBAL = {"nvfp4": "_global_scale", "nvfp4:modelopt": "_scale_2"}


@pytest.fixture(scope="module")
def plain(run, tmp_path_factory):
    return releases.sampled(run, tmp_path_factory.mktemp("keeping"))


def convert(source, folder, **options):
    return reloom.convert(source, folder, "hf", fsync=False, **options)


def values(folder):
    return dict(reloom.open(folder).tensors(dtype="f32"))


def with_outlier(release, tmp_path):
    """One key is three times the largest of all queries, keys and values."""
    start = releases.decoded(release, tmp_path / "start")
    tensors = read_tensors(start)
    keys = tensors[K].clone()
    keys[5, 7] = 3 * max(tensors[name].abs().max() for name in (Q, K, V))
    return releases.changed(start, tmp_path / "tuned", {K: keys}), keys


@pytest.mark.parametrize("carry", [False, True])
@pytest.mark.parametrize("scheme", GLOBAL)
def test_fused_matrices_grow_together(plain, tmp_path, scheme, carry):
    release = convert(plain, tmp_path / "release", quant=scheme).path
    tuned, keys = with_outlier(release, tmp_path)
    report = convert(tuned, tmp_path / "out", like=release, carry=carry)

    found, stored = read_tensors(report.path), read_tensors(release)
    for name in (Q, K, V):
        ratio = found[name + GLOBAL[scheme]] / stored[name + GLOBAL[scheme]]
        assert ratio == (0.25 if scheme == "nvfp4" else 4)
    assert_same_bits(
        *({n: t for n, t in x.items() if not n.startswith((Q, K, V))} for x in (found, stored))
    )
    after, before = values(report.path), values(release)
    assert after[K][5, 7] == pytest.approx(keys[5, 7].item(), rel=0.07)
    assert (after[Q] == before[Q]).float().mean() > 0.99
    assert sum(entry.rescaled for entry in report.quantization) == 3
    assert sum("1 matrix has a larger global scale" in note for note in report.notes) == 3


def test_experts_that_are_parted_are_each_counted(plain, tmp_path):
    release = convert(plain, tmp_path / "release", quant="nvfp4").path
    state = dict(reloom.open(release).tensors("transformers", dtype="bf16"))
    state["model.layers.1.mlp.experts.gate_up_proj"][1, -1, -1] = 9
    report = convert(
        releases.write(tmp_path / "tuned", state), tmp_path / "out", like=release, carry=True
    )
    assert sum(entry.rescaled for entry in report.quantization) == 2
    assert values(report.path)["model.layers.1.mlp.experts.1.up_proj.weight"][-1, -1] > 7.5


def test_unequal_scales_of_fused_matrices_are_each_their_own(plain, tmp_path):
    release = convert(plain, tmp_path / "release", quant="nvfp4").path
    scale = read_tensors(release)[f"{Q}_global_scale"]
    folders.edit_tensors(release, {f"{Q}_global_scale": scale * 1.1})
    out = convert(with_outlier(release, tmp_path)[0], tmp_path / "out", like=release).path
    found = read_tensors(out)
    assert [found[f"{name}_global_scale"] for name in (Q, K, V)] == [
        scale * 1.1,
        scale / 4,
        scale / 4,
    ]


def test_parts_threads_and_memory_change_neither_bytes_nor_notes(run, plain, tmp_path):
    release = convert(plain, tmp_path / "release", quant="nvfp4").path
    tuned, _ = with_outlier(release, tmp_path)
    name = "model.layers.1.mlp.experts.1.up_proj.weight"
    up = read_tensors(tuned)[name]
    up[:64] = up[:64].roll(16, 1)
    folders.edit_tensors(tuned, {name: up})
    whole = convert(tuned, tmp_path / "whole", like=release, threads=1)
    [entry] = [entry for entry in whole.quantization if entry.parameter == "experts.up"]
    assert entry.kept == 7 / 8

    # Queries, keys and values each get a file, and not all in one part.
    args = ["--to", "hf", "--like", release, "--max-shard-size", "1kB", "--max-memory", "64MiB"]
    for part in range(7):
        last = run("convert", tuned, tmp_path / "parts", *args, "--part", f"{part}/7")
    assert_same_bits(tmp_path / "parts", whole.path)
    notes = [note for note in whole.notes if "the release's bytes" in note]
    assert any("87.5% of the blocks kept" in note for note in notes)
    assert [note for note in notes if note not in last.stdout + last.stderr] == []


def test_a_value_that_is_no_number_leaves_nothing(plain, tmp_path):
    release = convert(plain, tmp_path / "release", quant="int4").path
    start = releases.decoded(release, tmp_path / "start")
    keys = read_tensors(start)[K]
    keys[-1, -1] = torch.inf
    folders.edit_tensors(start, {K: keys})
    with pytest.raises(reloom.Error, match=r"layers\.1\.attention\.k holds NaN"):
        convert(start, tmp_path / "out", like=release)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["release", "start"]


def test_an_adapter_on_one_of_them_leaves_fused_matrices_one_scale(plain, tmp_path):
    release = convert(plain, tmp_path / "release", quant="nvfp4").path
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    factors = {"A": torch.ones(1, 128), "B": torch.eye(256, 1)}
    save_file(
        {f"base_model.model.{ATTENTION}.q_proj.lora_{x}.weight": t for x, t in factors.items()},
        adapter / "adapter_model.safetensors",
    )
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "target_modules": [Q[:-7]]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    for name, options in {"keep": {"quant": "keep"}, "like": {"like": release}}.items():
        found = read_tensors(convert(release, tmp_path / name, lora=adapter, **options).path)
        [scale] = {found[f"{name}_global_scale"].item() for name in (Q, K, V)}
        assert scale < read_tensors(release)[f"{Q}_global_scale"]


@pytest.fixture(scope="module")
def calibrated(plain):
    release = convert(plain, plain.parent / "calibrated", quant="fp8-tensor:fp8").path
    tensors, config = read_tensors(release), read_config(release)
    modules = [name.rpartition(".")[0] for name in tensors if "weight_scale" in name]
    scales = {f"{module}.input_scale": torch.rand(()) for module in modules}
    scales[f"{ATTENTION}.k_scale"] = torch.rand(1)
    config["quantization_config"]["activation_scheme"] = "static"
    return releases.write(release, tensors | scales, config), scales


@pytest.mark.parametrize("carry", [False, True])
def test_calibrated_scales_travel_with_their_encoding(calibrated, tmp_path, carry):
    release, _ = calibrated
    out = convert(release, tmp_path / "out", carry=carry, max_shard_size="50kB").path
    assert_same_bits(out, release)
    assert read_config(out)["quantization_config"] == read_config(release)["quantization_config"]
    assert_same_bits(dict(reloom.open(release, carry=carry).tensors()), release)


def test_calibrated_scales_are_counted_and_are_no_weights(run, calibrated, tmp_path):
    release, scales = calibrated
    assert f"{len(scales)} scales of activations" in run("inspect", release).stdout
    other = releases.changed(release, tmp_path / "other", {n: t * 2 for n, t in scales.items()})
    assert reloom.open(release).fingerprint() == reloom.open(other).fingerprint()


@pytest.mark.parametrize("options", [{"logits": True}, {"carry": True}], ids=str)
def test_verify_holds_calibrated_scales_to_account(calibrated, tmp_path, options):
    release, scales = calibrated
    assert reloom.verify(release) and reloom.verify(release, release, **options)
    assert reloom.verify(release, convert(release, tmp_path / "wide", dtype="f32").path, **options)
    doubled, lost, zero, nan = list(scales)[:4]
    other = folders.copy(release, tmp_path / "other")
    folders.edit_tensors(other, {doubled: scales[doubled] * 2})
    assert not reloom.verify(release, other, **options)
    folders.edit_tensors(other, {lost: None, zero: torch.zeros(()), nan: torch.tensor(torch.nan)})
    bad = {(zero, "bad_scale"), (nan, "bad_scale")}
    assert faults.named(reloom.verify(other).findings) == bad
    assert faults.named(reloom.verify(release, other, **options).findings) == bad | {
        (lost, "missing"),
        *((name, "changed") for name in (doubled, zero, nan)),
    }


@pytest.mark.parametrize("options", [{"dtype": "bf16"}, {"quant": "fp8-tensor:fp8"}])
def test_no_config_promises_scales_that_are_left_behind(calibrated, tmp_path, options):
    release, scales = calibrated
    report = convert(release, tmp_path / "out", **options)
    assert not scales.keys() & read_tensors(report.path).keys()
    assert "static" not in json.dumps(read_config(report.path))
    assert any(note.startswith(f"left behind: {len(scales)} scales") for note in report.notes)


def test_calibrated_scales_from_a_torch_save(calibrated, tmp_path):
    release, _ = calibrated
    saved = folders.copy(release, tmp_path / "saved")
    (saved / "model.safetensors").unlink()
    marked = {f"{ATTENTION}.k_scale": torch.tensor([0.123456])}
    tensors = {name: tensor.clone() for name, tensor in read_tensors(release).items()} | marked
    torch.save(tensors, saved / "pytorch_model.bin")
    assert_same_bits(convert(saved, tmp_path / "out").path, tensors)

    data = (saved / "pytorch_model.bin").read_bytes()
    mark = torch.tensor([0.123456]).numpy().tobytes()
    (saved / "pytorch_model.bin").write_bytes(data.replace(mark, bytes(4)))
    with pytest.raises(reloom.Error, match=r"k_scale.*CRC"):
        convert(saved, tmp_path / "damaged")

"""Patches in vLLM's form, applied by torch. vLLM itself reads them in tests/peers/sparse_disk."""

import json

import pytest
import torch
from safetensors import safe_open

import reloom
from judges import folders, hf_models, releases
from judges.sparse_steps import patch_file, stepped
from judges.tensors import assert_same_bits, read_tensors

Q = "model.layers.1.self_attn.q_proj.weight"
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor):
    return tensor.reshape(-1).view(INTEGERS[tensor.element_size()])


def apply(patch, tensors):
    """Returns the number of changes, each of which must change something."""
    with safe_open(patch, "pt") as file:
        assert file.metadata()["format"] == "sparse_disk/1"
        taken = {}
        for entry in json.loads(file.metadata()["patches"]):
            group, tensor = entry["group"], tensors[entry["name"]]
            own = slice(taken.get(group, 0), taken.get(group, 0) + entry["count"])
            taken[group] = own.stop
            indices, values = (file.get_tensor(f"{group}.{k}")[own] for k in ("indices", "values"))
            assert (entry["shape"], values.dtype) == (list(tensor.shape), tensor.dtype)
            assert indices.dtype == torch.int32 and (indices.diff() > 0).all()
            assert (as_integers(tensor)[indices] != as_integers(values)).all()
            as_integers(tensor)[indices] = as_integers(values)
        assert all(len(file.get_tensor(f"{g}.values")) == count for g, count in taken.items())
    return sum(taken.values())


def diff(old, new, patch, **options):
    return reloom.diff(old, new, patch, form="sparse_disk", fsync=False, **options)


@pytest.fixture(scope="module")
def steps(run, tmp_path_factory):
    home = tmp_path_factory.mktemp("sparse")
    first = stepped(start := releases.sampled(run, home), home / "1", 1)
    return start, first, stepped(first, home / "2", 2)


@pytest.fixture(scope="module")
def tall(tmp_path_factory):
    """Under the least memory, its larger matrices take several bands in any encoding."""
    sizes = {"hidden_size": 128, "intermediate_size": 1152, "head_dim": 16, "num_hidden_layers": 1}
    folder = tmp_path_factory.mktemp("tall")
    hf_models.random_model(hf_models.MODELS["llama"] | sizes).save_pretrained(folder)
    return folder


def test_the_command_writes_what_changed(run, steps, tmp_path):
    run("diff", *steps[:2], patch_file(tmp_path, 1), "--form", "sparse_disk", "--no-fsync")
    tensors = read_tensors(steps[0])
    changed = apply(patch_file(tmp_path, 1), tensors)
    assert_same_bits(tensors, steps[1])
    report = diff(*steps[:2], patch_file(tmp_path / "dry", 1), dry_run=True)
    assert (report.changed, report.notes) == (changed, [])
    assert report.values == sum(tensor.numel() for tensor in tensors.values())
    assert report.bytes == patch_file(tmp_path, 1).stat().st_size
    assert list(tmp_path.iterdir()) == [patch_file(tmp_path, 1)]


@pytest.mark.parametrize(("name", "fused"), [("gpt-oss", False), ("qwen3-moe-square", True)])
def test_it_is_in_the_served_checkpoints_coordinates(name, fused, tmp_path):
    served = hf_models.make_reference(tmp_path / "0", name, fused=fused).folder
    tensors, old, new = read_tensors(served), served, served
    for version in (1, 2):
        new = stepped(new, tmp_path / str(version), version)
        saved = reloom.convert(new, tmp_path / f"m{version}", "megatron", fsync=False).path
        diff(old, saved, patch_file(tmp_path, version), like=served)
        apply(patch_file(tmp_path, version), tensors)
        assert_same_bits(tensors, new)
        old = saved


@pytest.mark.parametrize(
    "scheme", ["fp8-block", "fp8-tensor", "int4:group=32,asymmetric", "nvfp4", "mxfp4"]
)
def test_a_quantized_server_gets_the_bytes_of_like(tall, scheme, tmp_path):
    served = releases.quantized(tall, tmp_path / "served", scheme)
    tensors, old, new = read_tensors(served), served, releases.decoded(served, tmp_path / "0")
    # Each side is copied or encoded, in turn.
    for version, encoded in enumerate([False, False, True, True], 1):
        new = stepped(new, tmp_path / str(version), version, share=0.001)
        expected = reloom.convert(
            new, tmp_path / f"q{version}", "hf", like=served, fsync=False
        ).path
        given = expected if encoded else new
        diff(old, given, patch_file(tmp_path, version), like=served, max_memory="1MB")
        assert apply(patch_file(tmp_path, version), tensors) > 0
        assert_same_bits(tensors, expected)
        old = given


def test_every_bit_pattern_counts(steps, tmp_path):
    weight = read_tensors(steps[0])[Q]
    patterns = torch.arange(weight.numel()).mul(2).to(torch.int16).view(weight.dtype)
    old = releases.changed(steps[0], tmp_path / "old", {Q: patterns.view_as(weight)})
    new = releases.changed(
        old,
        tmp_path / "new",
        {Q: (as_integers(patterns) ^ -0x8000).view(weight.dtype).view_as(weight)},
    )
    assert diff(old, new, patch_file(tmp_path, 1)).changed == weight.numel()
    apply(patch_file(tmp_path, 1), tensors := read_tensors(old))
    assert_same_bits(tensors, new)


def test_packed_experts_follow_too(tmp_path):
    plain = hf_models.make_reference(tmp_path / "plain", "gpt-oss").folder
    served = reloom.convert(plain, tmp_path / "served", "hf", quant="mxfp4").path
    new = stepped(releases.decoded(served, tmp_path / "0"), tmp_path / "1", 1)
    expected = reloom.convert(new, tmp_path / "expected", "hf", like=served).path
    diff(served, new, patch_file(tmp_path, 1))
    apply(patch_file(tmp_path, 1), tensors := read_tensors(served))
    assert_same_bits(tensors, expected)


def test_what_training_only_rounded_stays_as_it_is_served(steps, tmp_path):
    fine = read_tensors(steps[0])[Q].float() * (1 + 2**-12)
    served = releases.changed(steps[0], tmp_path / "served", {Q: fine})
    assert diff(served, steps[0], patch_file(tmp_path, 1)).changed == 0


def test_carrying_applies_to_the_served_checkpoint_too(run, steps, tmp_path):
    start, first, second = steps
    options = ["--form", "sparse_disk", "--like", start, "--carry", "--no-fsync"]
    run("diff", start, first, patch_file(tmp_path, 1), *options)
    diff(first, second, patch_file(tmp_path, 2), like=start, carry=True)
    tensors = read_tensors(start)
    for version in (1, 2):
        apply(patch_file(tmp_path, version), tensors)
    assert_same_bits(tensors, second)


def test_threads_and_memory_change_no_byte(steps, tmp_path):
    new = stepped(steps[0], tmp_path / "new", 1, share=1)
    report = diff(steps[0], new, tmp_path / "a", threads=1, max_memory="1MB")
    diff(steps[0], new, tmp_path / "b", threads=3)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert "the whole model" in report.notes[0] and "patch-000000000001" in report.notes[1]


def test_a_break_in_the_chain_is_refused(steps, tmp_path):
    start, first, second = steps
    with pytest.raises(reloom.Error, match="before its first patch the server holds"):
        diff(first, second, patch_file(tmp_path, 1), like=start)
    assert diff(start, start, patch_file(tmp_path, 1), like=start).changed == 0
    assert apply(patch_file(tmp_path, 1), {}) == 0
    with pytest.raises(reloom.Error, match="leaves the server with other weights"):
        diff(first, second, patch_file(tmp_path, 2))
    assert diff(start, first, patch_file(tmp_path, 2)).notes == []
    with pytest.raises(reloom.Error, match="exists"):
        diff(start, first, patch_file(tmp_path, 1))
    with pytest.raises(reloom.Error, match="remove the later versions"):
        diff(start, first, patch_file(tmp_path, 1), overwrite=True)
    [note] = diff(first, second, patch_file(tmp_path, 4)).notes
    assert "nothing shows that the server holds" in note
    assert sorted(tmp_path.iterdir()) == [patch_file(tmp_path, n) for n in (1, 2, 4)]


def test_what_a_patch_cannot_say_is_refused(run, steps, tmp_path):
    def refused(old, new, *naming, patch=tmp_path / "out"):
        args = ["diff", old, new, patch, "--form", "sparse_disk", "--overwrite"]
        folders.assert_refused(run, tmp_path, *args, naming=list(naming))

    start, first, _ = steps
    refused(start, releases.changed(first, tmp_path / "eps", rms_norm_eps=1e-3), "same settings")
    megatron = reloom.convert(start, tmp_path / "megatron", "megatron", fsync=False).path
    refused(megatron, first, "--like")
    other = folders.copy(first, tmp_path / "other")
    refused(start, first, "no sparse_disk patch", patch=other / "model.safetensors")
    refused(start, first, "not replaced", patch=other / "config.json")
    more = releases.changed(first, tmp_path / "more", {"extra.weight": torch.ones(3)})
    with pytest.raises(reloom.Error, match=r"has extra\.weight .* cannot add"):
        diff(start, more, tmp_path / "out", carry=True)

"""Whatever reads a checkpoint sees the same values in every encoding as in its f32 decoding."""

import shutil

import pytest
import torch

import reloom
import reloom.torch
from judges import encodings, file_faults, folders, lora
from judges.encodings import decode, encode, encoded, original  # noqa: F401
from judges.hf_models import load_model
from judges.tensors import assert_same_bits, read_tensors
from reloom.distributed import LiveModel

# ruff: noqa: F811

PROMPT = torch.arange(12)[None]


@pytest.mark.parametrize("encoding", encodings.ALL)
def test_it_is_read_as_its_decoding(encoded, encoding, tmp_path):
    folder = encoded(encoding)
    wide = decode(folder, tmp_path / "wide")
    weights = reloom.open(folder)
    assert weights.fingerprint(max_memory="1MB") == reloom.open(wide).fingerprint()
    assert (
        reloom.open(folder, carry=True).fingerprint() == reloom.open(wide, carry=True).fingerprint()
    )
    assert any(encoding.split(":")[0] in name for name in weights.describe()["encodings"])
    verdict = reloom.verify(folder, wide, logits=True, max_memory="1MB")
    assert verdict and verdict.logits.max_abs == 0

    reference = load_model(wide)
    expected = reference(PROMPT).logits
    for options in ({"experts": "packed"}, {"experts": "decoded"}):
        model = reloom.torch.load(folder, dtype="f32", **options)
        torch.testing.assert_close(model(PROMPT).logits, expected, atol=1e-4, rtol=0)
    carried = reloom.torch.load(reloom.open(folder, carry=True), dtype="f32")
    assert_same_bits(carried.state_dict(), reference.state_dict())
    for tensor in model.state_dict().values():
        tensor.zero_()
    LiveModel(model).load(folder)
    assert_same_bits(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("encoding", encodings.READ_ONLY)
def test_nothing_is_written_like_what_is_only_read(run, original, encoded, encoding, tmp_path):
    args = ["convert", original, tmp_path / "out", "--to", "hf", "--like", encoded(encoding)]
    folders.assert_refused(run, tmp_path, *args, naming=[encoding, "cannot write", "--quant"])


@pytest.fixture(scope="module")
def adapter(original, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    lora.train(load_model(original), folder, target_modules=["q_proj", "o_proj"])
    return folder


@pytest.mark.parametrize("carry", [False, True])
@pytest.mark.parametrize("encoding", encodings.ALL)
def test_an_adapter_is_merged_into_it(encoded, adapter, encoding, carry, tmp_path):
    folder, options = encoded(encoding), {"lora": adapter, "carry": carry, "fsync": False}
    expected, factors = encodings.decoded_in_memory(folder).tensors, read_tensors(adapter)
    adapted = [f"model.layers.0.self_attn.{part}_proj" for part in "qo"]
    for name in adapted:
        down, up = (factors[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
        expected[f"{name}.weight"] = expected[f"{name}.weight"] + up @ down * 5 / 3
    reloom.convert(folder, tmp_path / "wide", "hf", dtype="f32", **options)
    torch.testing.assert_close(read_tensors(tmp_path / "wide"), expected, atol=1e-6, rtol=0)

    if encoding in encodings.READ_ONLY:
        with pytest.raises(reloom.Error, match=r"--dtype|--quant"):
            reloom.convert(folder, tmp_path / "kept", "hf", quant="keep", **options)
        return
    report = reloom.convert(folder, tmp_path / "kept", "hf", quant="keep", **options)
    assert any("surviv" in note for note in report.notes)
    before, after = read_tensors(folder), read_tensors(tmp_path / "kept")
    assert {n: (t.dtype, t.shape) for n, t in after.items()} == {
        n: (t.dtype, t.shape) for n, t in before.items()
    }
    experts = [name for name in before if ".experts." in name]
    assert_same_bits({n: after[n] for n in experts}, {n: before[n] for n in experts})
    assert reloom.verify(tmp_path / "kept")
    findings = reloom.verify(tmp_path / "kept", tmp_path / "wide").findings
    assert {finding.cause for finding in findings} == {"rounded"}


@pytest.mark.parametrize("encoding", [*encodings.WRITTEN, "like nvfp4", "from gptq", "from nf4"])
def test_a_kill_or_parts_give_the_bytes_of_one_run(
    command, run, original, encoded, encoding, tmp_path
):
    how, _, name = encoding.rpartition(" ")
    source = encoded(name) if how == "from" else original
    target = {"": ["--quant", name], "like": ["--like", encoded(name)], "from": ["--dtype", "bf16"]}
    out = tmp_path / "out"
    args = ["convert", source, out, "--to", "hf", *target[how], "--max-shard-size", "10kB"]
    whole = file_faults.run(command, [*args, "--threads", 1], tmp_path, on="pwrite")
    assert whole.returncode == 0, whole.stderr
    right = folders.snapshot(out)
    shutil.rmtree(out)
    kill = {"on": "pwrite", "kind": "kill", "at": whole.calls * 9 // 10}
    assert file_faults.run(command, [*args, "--threads", 1], tmp_path, **kill).returncode < 0
    assert "resumed" in run(*args, "--resume").stderr
    assert folders.snapshot(out) == right
    shutil.rmtree(out)
    for part in range(3):
        run(*args, "--part", f"{part}/3", "--no-fsync")
    assert folders.snapshot(out) == right

"""Weights that are in use while their process forks, their files change or their model trains."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import reloom
import reloom.torch
from judges.hf_models import load_model
from judges.tensors import assert_same_bits, read_config

IDS = torch.arange(16)[None]

FORK_DURING_READS = """
import os, signal, sys, threading, zlib, numpy, reloom
from reloom import _core

source, adapter = sys.argv[1:]
merged = reloom.open(source, lora=adapter)
store = _core.ExpertStore(merged._core)
rows, columns = store.size(0, "down")

def digest(weights):
    return [zlib.crc32(t) for _, t in weights.tensors(framework="numpy", dtype="f32", threads=1)]

def product():
    out = numpy.empty((1, 4096, rows), "f4")
    vectors = numpy.ones((4096, columns), "f4")
    store.apply(0, "down", [(1, 4096)], False, vectors, out, _core.Resources(1, 0))
    return zlib.crc32(out)

jobs = [lambda: reloom.open(source).config, lambda: digest(merged), product]
right, done = [job() for job in jobs], threading.Event()

def repeat(job, result):
    while not done.is_set():
        if job() != result:
            os._exit(3)

for job, result in zip(jobs, right):
    threading.Thread(target=repeat, args=(job, result)).start()
try:
    for _ in range(20):
        if (child := os.fork()) == 0:
            signal.alarm(30)
            os._exit([job() for job in jobs] != right)
        assert os.waitpid(child, 0)[1] == 0
finally:
    done.set()
"""


def test_a_child_forked_during_reads_can_open_and_use_what_it_inherits(fixtures, tmp_path):
    source = fixtures / "hf/gpt-oss-mxfp4"
    width, stem = read_config(source)["hidden_size"], "model.layers.0.mlp.router.lora_"
    experts = read_config(source)["num_local_experts"]
    factors = {f"{stem}A.weight": torch.ones(1, width), f"{stem}B.weight": torch.ones(experts, 1)}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    script = [sys.executable, "-c", FORK_DURING_READS, source, tmp_path]
    done = subprocess.run(script, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def overwrite(file, keep_times):
    """In place and to the same size, as `rsync --inplace` does."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(8 + int.from_bytes(stream.read(8), "little"))
        stream.write(b"\x11" * (before.st_size - stream.tell()))
    if keep_times:
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def stay(file):
    return file


def move_folder(file):
    moved = file.parent.with_name("moved")
    return (moved if moved.exists() else file.parent.rename(moved)) / file.name


def rename(file):
    return file.rename(file.with_suffix(".old"))


def link_and_delete(file):
    os.link(file, file.with_suffix(".link"))
    file.unlink()
    return file.with_suffix(".link")


def change_rights(file):
    file.chmod(0o600)
    return file


@pytest.mark.parametrize("keep_times", [False, True])
@pytest.mark.parametrize("harmless", [stay, move_folder, rename, link_and_delete, change_rights])
def test_a_packed_model_never_runs_on_an_overwritten_file(harmless, keep_times, fixtures, tmp_path):
    folder = reloom.convert(fixtures / "hf/gpt-oss-mxfp4", tmp_path / "model", "hf").path
    model = reloom.torch.load(folder)
    expected = model(IDS).logits
    file = harmless(folder / "model.safetensors")
    assert torch.equal(model(IDS).logits, expected)
    overwrite(file, keep_times)
    for use in [lambda: model(IDS), lambda: model.model.layers[0].mlp.experts.down_proj[0]]:
        with pytest.raises(reloom.Error, match="overwritten"):
            use()


def test_a_write_does_not_hide_behind_a_new_link(fixtures, tmp_path):
    folder = reloom.convert(fixtures / "hf/gpt-oss-mxfp4", tmp_path / "model", "hf").path
    model = reloom.torch.load(folder)
    overwrite(link_and_delete(folder / "model.safetensors"), keep_times=True)
    with pytest.raises(reloom.Error, match="overwritten"):
        model(IDS)


def test_fp8_files_are_watched_whether_mapped_or_read(fixtures, tmp_path):
    folder = reloom.convert(fixtures / "hf/qwen3-moe", tmp_path / "a", "hf", quant="fp8-block").path
    weights = reloom.open(folder)
    model = reloom.torch.load(weights, experts="packed")
    overwrite(folder / "model.safetensors", keep_times=True)
    with pytest.raises(reloom.Error, match="overwritten"):
        model(IDS)
    with pytest.raises(reloom.Error, match="changed after it was opened"):
        weights.save(tmp_path / "out", "hf")
    assert not (tmp_path / "out").exists()


def test_an_opened_model_gives_its_current_values(fixtures, tmp_path):
    model = load_model(fixtures / "hf/qwen3-moe")
    head = model.lm_head.weight
    head.data = head.data.T.contiguous().T  # Opening copies this one, as it does a GPU's tensors.
    weights = reloom.open(model)
    uses = [
        lambda: assert_same_bits(dict(weights.tensors("transformers")), model.state_dict()),
        lambda: assert_same_bits(
            load_model(weights.save(tmp_path / "out", "hf").path).state_dict(), model.state_dict()
        ),
        lambda: torch.testing.assert_close(weights.logits(IDS), model(IDS).logits),
        lambda: assert_same_bits(reloom.torch.load(weights).state_dict(), model.state_dict()),
    ]
    for use in uses:
        head.data *= -1
        use()

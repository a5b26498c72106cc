"""The Python package's own behaviour."""

import ast
import dataclasses
import gc
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import reloom


@pytest.fixture
def source(fixtures):
    return fixtures / "hf/gpt-oss-mxfp4"


def load(folder):
    return {k: v for path in folder.glob("model*.safetensors") for k, v in load_file(path).items()}


def assert_equal(found, expected):
    assert expected
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def python(*args):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True)


def test_weights_say_what_the_command_says(run, source):
    weights = reloom.open(source)
    facts = json.loads(run("inspect", source, "--json", "--megatron-args").stdout)
    assert weights.megatron_args() == facts.pop("megatron_args")
    assert weights.describe() == facts
    assert weights.notes == facts["notes"]
    assert weights.config["model_type"] == "gpt_oss"
    assert str(source) in repr(weights)
    assert run("--version").stdout == f"reloom {reloom.__version__}\n"


def test_tensors_are_kept_or_decoded_and_outlive_their_source(source):
    kept = dict(reloom.open(source).tensors())
    decoded = dict(reloom.open(source).tensors("hf", quant="none"))
    gc.collect()
    assert_equal(kept, load(source))
    assert_equal(decoded, load(source / "expected"))


@pytest.mark.parametrize(
    ("dtype", "kind"), [("bf16", torch.bfloat16), ("f16", torch.float16), ("f32", torch.float32)]
)
def test_numpy_arrays(source, dtype, kind):
    expected = load(source / "expected")
    arrays = dict(reloom.open(source).tensors(framework="numpy", dtype=dtype))
    assert arrays.keys() == expected.keys()
    for name, array in arrays.items():
        assert f"torch.{array.dtype}" == str(kind)
        assert array.flags.writeable
        assert not array.flags.owndata
        np.testing.assert_array_equal(array.astype(np.float32), expected[name].to(kind).float())


def test_bf16_in_numpy_without_ml_dtypes_says_what_to_do(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(reloom.Error, match="dtype='f32'"):
        dict(reloom.open(source).tensors(framework="numpy"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "onnx"}, "onnx"),
        ({"framework": "jax"}, "torch or numpy"),
        ({"dtype": "int3"}, "int3"),
        ({"threads": 0}, "threads"),
        ({"max_memory": -1}, "not a size"),
    ],
)
def test_a_bad_option_raises_before_the_first_tensor(source, options, message):
    with pytest.raises(reloom.Error, match=message):
        reloom.open(source).tensors(**options)


def test_convert_and_verify(source, tmp_path):
    out = tmp_path / "out"
    planned = reloom.convert(source, out, to="megatron", dry_run=True)
    assert not out.exists()
    report = reloom.convert(str(source), out, "megatron", threads=1, max_memory="64MiB")
    assert (report.path, report.tensors) == (out, planned.tensors)
    assert "--num-layers" in report.megatron_args
    assert reloom.verify(source, reloom.open(out)) == reloom.Verdict(True, [])

    with pytest.raises(reloom.Error, match="exists"):
        reloom.convert(source, out, to="hf")
    reloom.open(source).save(out, to="hf", dtype="bf16", max_shard_size=50_000, overwrite=True)
    assert len(list(out.glob("*.safetensors"))) > 1
    assert_equal(load(out), load(source / "expected"))


def test_a_verdict_with_findings_is_false(run, tmp_path):
    for seed in "12":
        run("sample", tmp_path / seed, "--model", "tiny-llama", "--seed", seed)
    verdict = reloom.verify(tmp_path / "1", tmp_path / "2")
    assert not verdict
    assert ("embedding", "unrelated") in [(f.parameter, f.cause) for f in verdict.findings]


def test_verify_and_fingerprint_say_what_the_command_says(run, source):
    recorded = source / "logits.safetensors"
    verdict = reloom.verify(source, against=recorded, max_kl=1e-5)
    printed = run("verify", source, "--against", recorded, "--max-kl", 1e-5, "--json").stdout
    assert verdict
    assert verdict.logits.max_kl_allowed == 1e-5
    assert dataclasses.asdict(verdict) == json.loads(printed)
    assert reloom.verify(source, source / "expected", logits=True).logits.top1_agreement == 1
    facts = json.loads(run("inspect", source, "--fingerprint", "--json").stdout)
    assert reloom.open(source).fingerprint() == facts["fingerprint"]


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize(
    ("form", "kind"),
    [
        (torch.Tensor.int, torch.Tensor),
        (torch.Tensor.numpy, np.ndarray),
        (torch.Tensor.tolist, np.ndarray),
        (lambda ids: tuple(ids.numpy()), np.ndarray),
    ],
)
def test_logits_follow_the_form_of_the_ids(source, form, kind, batched):
    recorded = load_file(source / "logits.safetensors")
    ids, expected = (recorded[key] if batched else recorded[key][0] for key in sorted(recorded))
    logits = reloom.open(source).logits(form(ids))
    assert type(logits) is kind
    torch.testing.assert_close(torch.as_tensor(logits), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "ids", [[], [[]], 3, "text", [1.0], [True], [[1, 2], [3]], [1, [2]], [[[1]]], [-1], [2**64]]
)
def test_bad_ids_are_an_error(source, ids):
    with pytest.raises(reloom.Error):
        reloom.open(source).logits(ids)


def test_logits_of_a_list_do_not_import_torch(source):
    code = "import reloom, sys; reloom.open(sys.argv[1]).logits([1, 2]); print(*sys.modules)"
    assert {"torch", "numpy"} & set(python("-c", code, source).stdout.split()) == {"numpy"}


def test_paths_need_not_be_utf8(source, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(reloom.Error, match=r"caf\\xe9"):
        reloom.open(folder)
    assert reloom.convert(source, folder, to="megatron").path == folder
    assert os.listdir(os.fsencode(tmp_path)) == [b"caf\xe9"]
    assert reloom.open(folder).describe()["layout"] == "megatron"
    assert python("-m", "reloom", "verify", source, folder).returncode == 0


def test_errors_cross_processes():
    assert type(pickle.loads(pickle.dumps(reloom.Error("x")))) is reloom.Error


def test_other_threads_run_during_a_save(slow_source, tmp_path):
    saw_it_unfinished = False
    with ThreadPoolExecutor() as pool:
        job = pool.submit(reloom.convert, slow_source, tmp_path / "out", "hf", threads=1)
        while not job.done():
            saw_it_unfinished |= os.listdir(tmp_path) not in ([], ["out"])
            time.sleep(0.001)
    assert job.result().tensors > 0
    assert saw_it_unfinished


def test_ctrl_c_stops_a_save_and_leaves_no_output(interrupt, slow_source, tmp_path):
    code = "import reloom, sys; reloom.convert(*sys.argv[1:], to='hf', dtype='f32', threads=1)"
    args = [sys.executable, "-c", code, slow_source, tmp_path / "out"]
    _, errors = interrupt(args, tmp_path, signal.SIGINT)
    assert errors.splitlines()[-1] == "KeyboardInterrupt"
    assert not (tmp_path / "out").exists()


def test_import_loads_no_heavy_package():
    loaded = python("-c", "import reloom, sys; print(*sys.modules)").stdout.split()
    assert "reloom._core" in loaded
    assert not {"torch", "numpy", "huggingface_hub"} & set(loaded)


def test_the_module_is_the_command(run, source):
    for args, code in [(["inspect", source], 0), (["inspect", source / "none"], 2), ([], 2)]:
        ours, theirs = python("-m", "reloom", *args), run(*args, code=code)
        assert (ours.returncode, ours.stdout, ours.stderr) == (code, theirs.stdout, theirs.stderr)


def test_the_stub_is_current(tmp_path):
    python("-m", "nanobind.stubgen", "-m", "reloom._core", "-o", tmp_path / "new.pyi")
    ours = Path(reloom.__file__).with_name("_core.pyi")
    new, old = (ast.dump(ast.parse(path.read_text())) for path in [tmp_path / "new.pyi", ours])
    assert new == old, "run `make stub`"


STREAM_ACROSS_A_FORK = """
import os, signal, sys, zlib, reloom

def stream(threads):
    tensors = reloom.open(sys.argv[1]).tensors(framework="numpy", dtype="f32", threads=threads)
    return (zlib.crc32(tensor) for _, tensor in tensors)

def threads():
    return set(os.listdir("/proc/self/task"))

right, before = list(stream(1)), threads()
running, first = stream(2), []
while not (kept := threads() - before):
    first.append(next(running))
for finishes in (True, False):
    if (child := os.fork()) == 0:
        signal.alarm(30)
        is_right = not finishes or first + list(running) == right
        del running
        os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0
while len(first) < len(right):
    assert kept <= threads()
    first.append(next(running))
assert first == right
signal.alarm(30)
while kept & threads():  # A thread is listed for a moment after it has been joined.
    os.sched_yield()
"""


def test_a_stream_keeps_its_threads_until_it_ends_and_survives_a_fork(run, source, tmp_path):
    config = json.loads((source / "config.json").read_text()) | {"vocab_size": 16384}
    (tmp_path / "config.json").write_text(json.dumps(config))
    run("sample", tmp_path / "model", "--model", tmp_path / "config.json")
    done = python("-c", STREAM_ACROSS_A_FORK, tmp_path / "model")
    assert done.returncode == 0, done.stderr

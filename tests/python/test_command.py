"""The command's own behaviour: arguments, streams, exit status and signals."""

import json
import math
import os
import pty
import re
import resource
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from safetensors import safe_open

from judges import faults


@pytest.fixture
def source(fixtures):
    return fixtures / "hf/gpt-oss-mxfp4"


@pytest.mark.parametrize("subcommand", ["inspect", "convert", "verify", "repair", "sample"])
def test_help_lists_each_subcommand_and_the_common_options(run, subcommand):
    assert subcommand in run("--help").stdout
    text = run(subcommand, "--help").stdout
    for option in ["--config", "--prefer", "--threads", "--max-memory", "--quiet"]:
        assert option in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "subcommand is required"),
        ("frobnicate", "frobnicate"),
        ("inspect", "PATH is required; see 'reloom inspect --help'"),
        ("inspect ''", "PATH is empty"),
        ("inspect SRC --bogus", "--bogus"),
        ("inspect SRC --threads 0", "--threads: '0'"),
        ("inspect SRC --threads 99999999999", "--threads: '99999999999'"),
        ("inspect SRC --max-memory lots", "--max-memory: 'lots' is not a size"),
        ("inspect SRC --prefer neither", "neither"),
        ("convert SRC out", "--to is required"),
        ("convert SRC out --to onnx", "megatron-bridge"),
        ("convert SRC out --to hf --to megatron", "--to"),
        ("convert SRC out --to hf --dtype int3", "bf16"),
        ("convert SRC out --to hf --max-shard-size 0", "--max-shard-size"),
        ("verify", "A is required"),
        ("verify SRC ''", "B is empty"),
        ("verify SRC --logits", "--against"),
        ("verify SRC SRC --against file", "--against"),
        ("verify SRC SRC --max-kl 1", "--logits"),
        ("verify SRC SRC --logits --max-kl 1,5", "--max-kl: '1,5'"),
        ("verify SRC SRC --logits --max-kl nan", "--max-kl"),
        ("verify SRC SRC --logits --max-kl=-1", "--max-kl"),
        ("repair SRC out", "--like is required"),
        ("repair SRC out --like SRC --to onnx", "megatron-bridge"),
        ("sample out --model tiny-llama --seed=-1", "--seed: '-1'"),
        ("sample out --model tiny-llama --config SRC", "--model"),
    ],
)
def test_a_usage_error_exits_2_and_writes_nothing(run, source, tmp_path, line, message):
    args = [source if word == "SRC" else word for word in shlex.split(line)]
    result = run(*args, code=2, cwd=tmp_path)
    assert message in result.stderr
    assert result.stdout == ""
    assert not any(tmp_path.iterdir())


def test_a_path_may_be_named_like_a_subcommand(run, source, tmp_path):
    run("convert", source, "sample", "--to", "hf", cwd=tmp_path)
    run("verify", "sample", source, cwd=tmp_path)


def test_inspect_lists_what_safetensors_sees(run, source):
    expected = {}
    for path in source.glob("model*.safetensors"):
        with safe_open(path, "np") as file:
            for name in list(file.keys()):
                tensor = file.get_slice(name)
                expected[name] = (tensor.get_dtype().lower(), tensor.get_shape())

    facts = json.loads(run("inspect", source, "--json", "--tensors").stdout)
    assert {t["name"]: (t["dtype"], t["shape"]) for t in facts["stored_tensors"]} == expected
    rows = [line.split(None, 2) for line in run("inspect", source, "--tensors").stdout.splitlines()]
    assert {name: (dtype, json.loads(shape)) for name, dtype, shape in rows} == expected
    summary = run("inspect", source).stdout
    assert f"{len(expected)} tensors" in summary
    assert f"{facts['parameters']:,}" in summary


def test_a_shell_reads_the_launch_flags_back(run, source):
    flags = json.loads(run("inspect", source, "--megatron-args", "--json").stdout)["megatron_args"]
    line = run("inspect", source, "--megatron-args").stdout
    echoed = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True)
    assert "--num-layers" in flags
    assert echoed.splitlines() == flags


def test_convert_prints_results_to_stdout_and_notes_to_stderr(run, source, tmp_path):
    result = run("convert", source, tmp_path / "a", "--to", "megatron")
    assert result.stdout.startswith("Wrote ")
    assert "--num-layers" in shlex.split(result.stdout.splitlines()[-1])
    assert {line.split(":")[0] for line in result.stderr.splitlines()} == {"note", "warning"}
    assert run("convert", source, tmp_path / "b", "--to", "megatron", "--quiet").stderr == ""


def test_dry_run_overwrite_and_shard_size(run, source, tmp_path):
    convert = ["convert", source, tmp_path / "out", "--to", "hf"]
    assert run(*convert, "--dry-run").stdout.startswith("Would write ")
    assert not any(tmp_path.iterdir())
    run(*convert)
    assert len(list(tmp_path.glob("out/*.safetensors"))) == 1
    assert "--overwrite" in run(*convert, code=2).stderr
    run(*convert, "--overwrite", "--max-shard-size", "20kB", "--no-fsync", "--threads", 1)
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1


def test_verify_gives_a_fine_tune_one_line_and_exits_1(run, tmp_path):
    base = faults.base("gpt-oss")
    pair = [faults.fine_tuned(base).write(tmp_path / "tuned"), base.write(tmp_path / "base")]
    same = run("verify", pair[0], pair[0], "--json").stdout
    assert json.loads(same) == {"same": True, "findings": [], "logits": None}

    verdict = json.loads(run("verify", *pair, "--json", code=1).stdout)
    assert verdict["same"] is False
    count = len(verdict["findings"])
    headline, line = run("verify", *pair, code=1).stdout.splitlines()
    assert headline == f"Different: {count} findings"
    assert line.startswith(f"  {count} parameters: changed (embedding, ")


def test_verify_puts_faults_first_and_its_advice_works(run, tmp_path):
    base = faults.base("gpt-oss-square")
    model, _ = faults.broken(faults.fine_tuned(base), "down-transposed")
    pair = [model.write(tmp_path / "it's broken"), base.write(tmp_path / "base")]
    _, fault, rest, _, advice = run("verify", *pair, code=1).stdout.splitlines()
    assert fault.startswith("  experts.down, layers 0-1: transposed (")
    assert "parameters: changed" in rest

    repair = shlex.split(advice)[1:]
    assert "Would undo 2 faults" in run(*repair, "--dry-run", cwd=tmp_path).stdout
    assert not (tmp_path / "DST").exists()
    assert run(*repair, cwd=tmp_path).stdout.splitlines()[1:] == ["Undid 2 faults:", fault]
    again = run("repair", "DST", "copy", "--like", "base", cwd=tmp_path).stdout
    assert "no fault of arrangement" in again
    run("verify", "DST", "copy", cwd=tmp_path)


def test_a_matrix_that_fits_nothing_is_not_lost_in_a_fine_tune(run, tmp_path):
    base = faults.base("gpt-oss")
    model = faults.fine_tuned(base)
    model.tensors["lm_head.weight"] = model.tensors["lm_head.weight"].roll(1, 0)
    pair = [model.write(tmp_path / "tuned"), base.write(tmp_path / "base")]
    _, odd, _ = run("verify", *pair, code=1).stdout.splitlines()
    assert odd.startswith("  head: unrelated (")


def test_logits_decide_on_a_fine_tune(run, tmp_path):
    base = faults.base("llama")
    pair = [faults.fine_tuned(base).write(tmp_path / "tuned"), base.write(tmp_path / "base")]
    verify = ["verify", *pair, "--logits", "--max-kl"]
    logits = json.loads(run(*verify, "1e3", "--json").stdout)["logits"]
    assert 0 < logits["mean_kl"] < logits["max_kl"] < logits["max_kl_allowed"] == 1000
    assert logits["first_difference"] == "embedding"
    assert run(*verify, logits["max_kl"] * 1.01).stdout.startswith("Close")
    assert "tokens: fail" in run(*verify, logits["max_kl"] * 0.99, code=1).stdout


def test_an_infinite_kl_is_valid_json_and_passes_no_gate(run, tmp_path):
    base = faults.base("llama")
    model = base.map(lambda name, x: x * math.nan if name == "model.norm.weight" else x)
    pair = [model.write(tmp_path / "nan"), base.write(tmp_path / "base")]
    text = run("verify", *pair, "--logits", "--json", code=1).stdout
    logits = json.loads(text, parse_constant=pytest.fail)["logits"]
    assert logits["max_kl"] == logits["mean_kl"] == sys.float_info.max


def test_verify_says_when_it_could_not_run_the_models(run, tmp_path):
    model = faults.base("llama")
    whole = model.write(tmp_path / "whole")
    del model.tensors["model.norm.weight"]
    text = run("verify", whole, model.write(tmp_path / "part"), "--logits", code=1).stdout
    assert "final_norm: missing" in text
    assert "Logits: not compared" in text


def test_inspect_lists_the_fingerprint(run, source):
    found = json.loads(run("inspect", source, "--fingerprint", "--json").stdout)["fingerprint"]
    version, *rows = run("inspect", source, "--fingerprint").stdout.splitlines()
    assert version == f"version {found['version']}"
    assert {name: digest for digest, name in map(str.split, rows)} == found["parameters"]
    assert "layers.3.experts.down" in found["parameters"]
    assert all(re.fullmatch("[0-9a-f]{16}", digest) for digest in found["parameters"].values())


def test_verify_gives_the_config_to_the_megatron_side(run, fixtures):
    pair = fixtures / "megatron/gptoss_h2i_tp2"
    run("verify", pair / "megatron", pair / "hf", "--config", pair / "hf")
    run("verify", pair / "hf", pair / "megatron", "--config", pair / "hf")


def test_verify_does_not_let_the_config_hide_a_difference(run, source, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    (other / "config.json").write_text(json.dumps({**config, "rms_norm_eps": 0.5}))
    result = run("verify", source, other, "--config", source, "--prefer", "config", code=1)
    assert ": config" in result.stdout


def test_foreign_text_cannot_drive_the_terminal(run, source, tmp_path):
    folder = tmp_path / os.fsdecode(b"red\x1b[31m\xff")
    outputs = [
        run("inspect", folder, code=2).stderr,
        run("inspect", source, folder, code=2).stderr,
        run("convert", source, folder, "--to", "hf").stdout,
        run("inspect", folder).stdout,
    ]
    for text in outputs:
        assert r"red\x1b[31m" in text
        assert "\x1b" not in text


@pytest.mark.parametrize(("flags", "shown"), [([], True), (["--quiet"], False)])
def test_progress_is_drawn_on_a_terminal(run, source, tmp_path, flags, shown):
    screen, terminal = pty.openpty()

    def watch():
        text = b""
        with suppress(OSError):  # The end of a terminal's output.
            while chunk := os.read(screen, 4096):
                text += chunk
        os.close(screen)
        return text

    with ThreadPoolExecutor() as pool, open(terminal, "wb") as stderr:
        seen = pool.submit(watch)
        env = {**os.environ, "TERM": "xterm"}
        run("convert", source, tmp_path / "out", "--to", "hf", *flags, stderr=stderr, env=env)
    assert (b"%" in seen.result()) == shown


def test_a_failed_write_to_stdout_is_an_error(run, source):
    with open("/dev/full", "wb") as full:
        assert "No space left" in run("inspect", source, code=2, stdout=full).stderr


def test_a_closed_pipe_ends_the_command_without_a_message(run, source):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert run("inspect", source, "--quiet", code=2, stdout=pipe).stderr == ""


def test_a_file_size_limit_is_an_error_that_leaves_nothing(run, source, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    result = run("convert", source, tmp_path / "out", "--to", "hf", code=2, preexec_fn=limit)
    assert "too large" in result.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_output(command, interrupt, slow_source, tmp_path, number):
    args = [command, "convert", slow_source, tmp_path / "out", "--to=hf", "--dtype=f32"]
    status, errors = interrupt([*args, "--threads=1"], tmp_path, number)
    assert status == 2
    assert "error: interrupted" in errors
    assert all(f"kept in {path}; --resume" in errors for path in tmp_path.iterdir())

"""The command's own behaviour: arguments, streams, exit status and signals."""

import json
import os
import pty
import resource
import shlex
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from safetensors import safe_open


@pytest.fixture
def source(fixtures):
    return fixtures / "hf/gpt-oss-mxfp4"


@pytest.mark.parametrize("subcommand", ["inspect", "convert", "verify", "sample"])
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
        ("verify SRC", "B is required"),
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


def test_verify_groups_its_findings_and_exits_1(run, tmp_path):
    for name, seed in [("a", 1), ("twin", 1), ("b", 2)]:
        run("sample", tmp_path / name, "--model", "tiny-gpt-oss", "--layers", 4, "--seed", seed)
    same = run("verify", "a", "twin", "--json", cwd=tmp_path).stdout
    assert json.loads(same) == {"same": True, "findings": []}

    verdict = json.loads(run("verify", "a", "b", "--json", code=1, cwd=tmp_path).stdout)
    assert verdict["same"] is False
    causes = {finding["parameter"]: finding["cause"] for finding in verdict["findings"]}
    assert causes["layers.3.experts.down"] == "changed"
    text = run("verify", "a", "b", code=1, cwd=tmp_path).stdout
    assert "experts.down, layers 0-3: changed" in text
    assert len(text.splitlines()) < len(causes) / 2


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
def test_a_signal_removes_the_partial_output(command, interrupt, slow_source, tmp_path, number):
    args = [command, "convert", slow_source, tmp_path / "out", "--to=hf", "--dtype=f32"]
    status, errors = interrupt([*args, "--threads=1"], tmp_path, number)
    assert status == 2
    assert "error: interrupted" in errors
    assert not any(tmp_path.iterdir())

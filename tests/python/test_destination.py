"""Output appears whole or not at all, and nothing else is ever lost."""

import resource
import signal
import subprocess

import pytest

from judges import folders
from judges.tensors import assert_same_bits


@pytest.fixture
def source(fixtures, tmp_path):
    return folders.copy(fixtures / "hf/qwen3-moe", tmp_path / "source")


@pytest.fixture
def old(run, fixtures, tmp_path):
    """A destination that holds another model."""
    run("convert", fixtures / "hf/gpt-oss-mxfp4", tmp_path / "out", "--to", "hf")
    return tmp_path / "out"


@pytest.fixture
def mount(tmp_path):
    """Mounts an empty file system of a given size."""
    point = tmp_path / "disk"
    point.mkdir()

    def mount(size):
        command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", point]
        if subprocess.run(command, capture_output=True, check=False).returncode:
            pytest.skip("mounting a tmpfs is not allowed here")
        return point

    yield mount
    if point.is_mount():
        subprocess.run(["umount", point], check=True)


@pytest.fixture
def run_with_small_files(run):
    """As `run`, but a write beyond 50 kB fails, after any check of free space has passed."""

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    return lambda *args, **options: run(*args, preexec_fn=limit, **options)


def test_an_existing_destination_is_refused(run, source, old, tmp_path):
    convert = ["convert", source, old, "--to", "hf"]
    folders.assert_refused(run, tmp_path, *convert, naming=["/out", "--overwrite"])


def test_an_empty_folder_is_filled(run, source, tmp_path):
    (tmp_path / "out").mkdir()
    run("convert", source, tmp_path / "out", "--to", "hf")
    assert_same_bits(tmp_path / "out", source)


def test_a_mount_point_is_filled_and_overwritten(run, source, mount, tmp_path):
    disk = mount("8m")
    for layout, options in [("megatron", []), ("hf", ["--overwrite"])]:
        run("convert", source, disk, "--to", layout, *options)
        run("convert", source, tmp_path / layout, "--to", layout)
        assert folders.snapshot(disk) == folders.snapshot(tmp_path / layout)


def test_a_dry_run_writes_nothing(run, source, tmp_path):
    before = folders.snapshot(tmp_path)
    run("convert", source, tmp_path / "new/out", "--to", "megatron", "--dry-run")
    assert folders.snapshot(tmp_path) == before


@pytest.mark.parametrize("layout", ["hf", "megatron"])
def test_a_full_disk(run, source, mount, tmp_path, layout):
    convert = ["convert", source, mount("256k") / "out", "--to", layout]
    folders.assert_refused(run, tmp_path, *convert, naming=["space"])


@pytest.mark.parametrize("layout", ["hf", "megatron"])
def test_a_write_that_fails(run_with_small_files, source, tmp_path, layout):
    convert = ["convert", source, tmp_path / "out", "--to", layout]
    folders.assert_refused(run_with_small_files, tmp_path, *convert, naming=["too large"])


@pytest.mark.parametrize("before", ["hf", "megatron", "megatron-bridge"])
def test_overwrite_leaves_exactly_the_new_checkpoint(run, fixtures, source, tmp_path, before):
    run("convert", fixtures / "hf/gpt-oss-mxfp4", tmp_path / "out", "--to", before)
    run("convert", source, tmp_path / "out", "--to", "hf", "--overwrite")
    run("convert", source, tmp_path / "fresh", "--to", "hf")
    assert folders.snapshot(tmp_path / "out") == folders.snapshot(tmp_path / "fresh")
    assert {path.name for path in tmp_path.iterdir()} == {"source", "out", "fresh"}


def test_overwrite_keeps_the_old_one_if_writing_fails(run_with_small_files, source, old, tmp_path):
    convert = ["convert", source, old, "--to", "hf", "--overwrite"]
    folders.assert_refused(run_with_small_files, tmp_path, *convert, naming=["too large"])


@pytest.mark.parametrize("destination", ["source", "source/", "link", "."])
def test_overwrite_refuses_a_folder_that_holds_the_source(run, source, tmp_path, destination):
    source = source.rename(tmp_path / "weights")
    (tmp_path / "link").symlink_to(source)
    target = f"{tmp_path}/{destination.replace('source', 'weights')}"
    convert = ["convert", source, target, "--to", "megatron", "--overwrite"]
    folders.assert_refused(run, tmp_path, *convert, naming=["source"])


def test_overwrite_refuses_the_folder_given_as_config(run, fixtures, tmp_path):
    home = fixtures / "megatron/gptoss_mcore015"
    base = folders.copy(home / "hf", tmp_path / "base")
    convert = ["convert", home / "megatron", base, "--to", "hf", "--config", base, "--overwrite"]
    folders.assert_refused(run, tmp_path, *convert, naming=["base"])


def test_overwrite_refuses_a_folder_that_the_source_links_into(run, source, tmp_path):
    linked = tmp_path / "linked"
    linked.mkdir()
    for file in source.iterdir():
        (linked / file.name).symlink_to(file)
    convert = ["convert", linked, source, "--to", "megatron", "--overwrite"]
    folders.assert_refused(run, tmp_path, *convert, naming=["source"])


def test_overwrite_refuses_a_folder_with_other_things_in_it(run, source, old, tmp_path):
    (old / "thesis.tex").write_text("the only copy")
    convert = ["convert", source, old, "--to", "hf", "--overwrite"]
    folders.assert_refused(run, tmp_path, *convert, naming=["thesis.tex"])


def test_overwrite_refuses_a_training_run(run, fixtures, source, tmp_path):
    root = folders.copy(fixtures / "megatron/gptoss_h2i_tp2/megatron", tmp_path / "run")
    folders.copy(root / "iter_0000007", root / "iter_0000003")
    convert = ["convert", source, root, "--to", "megatron", "--overwrite"]
    folders.assert_refused(run, tmp_path, *convert, naming=["iter_000000"])


def test_overwrite_refuses_a_plain_file(run, source, tmp_path):
    (tmp_path / "notes").write_text("the only copy")
    convert = ["convert", source, tmp_path / "notes", "--to", "hf", "--overwrite"]
    folders.assert_refused(run, tmp_path, *convert, naming=["notes"])


@pytest.mark.parametrize(
    "name",
    ["model-backup.safetensors", "modeling_mine.py", "additional_chat_templates_old/a.jinja"],
)
def test_overwrite_refuses_files_that_only_look_like_a_checkpoints(run, source, old, name):
    (old / name).parent.mkdir(exist_ok=True)
    (old / name).write_text("mine")
    assert name in run("convert", source, old, "--to", "hf", "--overwrite", code=2).stderr
    assert (old / name).read_text() == "mine"


def test_overwrite_refuses_a_folder_on_the_way_to_the_source(run, source, old, tmp_path):
    (source / "config.json").rename(tmp_path / "config.json")
    (source / "tokenizer.json").symlink_to(old / "tokenizer.json")
    (old / "tokenizer.json").symlink_to(tmp_path / "tokenizer.json")
    (tmp_path / "tokenizer.json").write_text("{}")
    arguments = "--to", "hf", "--overwrite", "--config", tmp_path / "config.json"
    assert "holds the source" in run("convert", source, old, *arguments, code=2).stderr


def test_another_machines_leftovers_stay(run, source, old):
    kept = old / ".reloom-partial-00000000-1-abcdef/replaced/model.safetensors"
    kept.parent.mkdir(parents=True)
    kept.write_text("the only copy")
    run("convert", source, old, "--to", "hf", "--overwrite")
    assert kept.read_text() == "the only copy"
    assert_same_bits(old, source)


def test_a_killed_runs_output_is_cleared_by_the_next(
    run, command, interrupt, slow_source, source, tmp_path
):
    home = tmp_path / "home"
    home.mkdir()
    arguments = ["convert", slow_source, home / "out", "--to", "hf", "--dtype", "f32"]
    interrupt([command, *arguments, "--threads", "1"], home, signal.SIGKILL)
    assert [path.name[:16] for path in home.iterdir()] == [".reloom-partial-"]
    run("convert", source, home / "out", "--to", "hf")
    assert [path.name for path in home.iterdir()] == ["out"]


def test_a_private_destination_stays_private(run, source, old):
    old.chmod(0o2750)
    run("convert", source, old, "--to", "hf", "--overwrite")
    assert old.stat().st_mode & 0o7777 == 0o2750

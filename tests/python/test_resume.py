"""Kills, faults, parts and rival runs all lead to the same bytes, or to no output."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import time

import pytest
import torch

import reloom
from judges import file_faults, folders
from judges.tensors import bits, read_tensors

TIGHT = ["--max-memory", "1MB"]  # Many small tasks.
FORMS = {
    "hf": ["--to", "hf", "--dtype", "f32", "--max-shard-size", "2MB"],
    "megatron": ["--to", "megatron", "--dtype", "f32", "--max-shard-size", "1500kB"],
    "mxfp4": ["--to", "hf", "--quant", "mxfp4", "--max-shard-size", "1500kB"],
}


@pytest.fixture(scope="module")
def home(run, fixtures, tmp_path_factory):
    """A source whose records have CRCs, an earlier checkpoint, and each form's right bytes."""
    home = tmp_path_factory.mktemp("resume")
    config = json.loads((fixtures / "hf/gpt-oss-mxfp4/config.json").read_text())
    config.update(hidden_size=256, intermediate_size=192, num_local_experts=4, vocab_size=2048)
    (home / "config.json").write_text(json.dumps(config))
    run("sample", home / "old", "--model", home / "config.json", "--layers", 2)
    run("convert", home / "old", home / "source", "--to", "megatron")
    for form, options in FORMS.items():
        run("convert", home / "source", home / form, *options, "--threads", 1)
    return home


@pytest.fixture(scope="module")
def right(home):
    return {name: folders.snapshot(home / name) for name in [*FORMS, "old"]}


@pytest.fixture
def convert(home, tmp_path):
    return lambda form, *more, source=home / "source": [
        *("convert", source, tmp_path / "out", *FORMS[form], *more)
    ]


@pytest.fixture
def kill(command, tmp_path):
    """Kills a run when it has made this share of its writes."""

    def kill(args, share=0.7, **faults):
        whole = file_faults.run(command, args, tmp_path, on="pwrite")
        shutil.rmtree(tmp_path / "out")
        faults = {"on": "pwrite", "kind": "kill", "at": int(share * whole.calls)} | faults
        whole.killed = file_faults.run(command, args, tmp_path, **faults)
        assert whole.killed.returncode != 0
        assert not (tmp_path / "out").exists()
        return whole

    return kill


def visible(folder):
    return {n: data for n, data in folders.snapshot(folder).items() if ".reloom-" not in n}


def assert_only(tmp_path, expected):
    assert folders.snapshot(tmp_path / "out") == expected
    assert not list(tmp_path.glob(".reloom-*"))


class Trial:
    """One conversion into a new folder, or over a checkpoint, perhaps in place."""

    def __init__(self, command, home, right, root, form, overwrite, in_place, options):
        self.command, self.home, self.root, self.out = command, home, root, root / "out"
        self.new, self.old = right[form], right["old"] if overwrite else None
        self.cwd = self.out if in_place else None
        self.args = ["convert", home / "source", self.out, *FORMS[form], *options]
        self.args += ["--overwrite"] * overwrite

    def reset(self):
        shutil.rmtree(self.root, ignore_errors=True)
        (self.cwd or self.root).mkdir(parents=True)
        if self.old:
            shutil.copytree(self.home / "old", self.out, dirs_exist_ok=True)

    def run(self, *more, **faults):
        # Both the source and the output are under this root.
        root = os.path.commonpath([self.home, self.root])
        return file_faults.run(self.command, [*self.args, *more], root, self.cwd, **faults)

    def state(self):
        found = visible(self.out)
        if found == self.new:
            return "new"
        marked = {"config.json", "latest_checkpointed_iteration.txt"} & set(found)
        assert found == self.old or not (marked if self.cwd else self.out.exists())
        if self.old and found != self.old:
            kept = [path.read_bytes() for path in self.root.rglob("*") if path.is_file()]
            assert all(data in kept for data in self.old.values()), "the earlier one is lost"
        return "not yet"

    def fail_and_resume(self, *faults):
        """Gives whether a fault had any effect."""
        self.reset()
        for number, fault in enumerate(faults):
            done = self.run(*["--resume"] * (number > 0), **fault)
            assert done.returncode in (0, 2, -signal.SIGKILL), done.stderr
            assert "another run" not in done.stderr
            if self.state() == "new":
                break
            assert done.returncode != 0 and fault["kind"] != "short", done.stderr
        if self.state() != "new" or done.returncode != 0:
            last = self.run("--resume")
            assert last.returncode == 0 or "already exists" in last.stderr, last.stderr
            assert self.state() == "new"
            assert not list(self.root.rglob(".reloom-*"))
        return done.returncode != 0


@pytest.mark.parametrize("runs", [25, pytest.param(200, marks=pytest.mark.slow)])
def test_runs_that_seeded_faults_stop(command, home, right, tmp_path, runs):
    calls, stopped = {}, 0
    for seed in range(400):
        if stopped == runs:
            break
        draw = random.Random(seed)
        memory = draw.choice(["1MB", "1MB", "16MB"])
        shape = (draw.choice(list(FORMS)), draw.random() < 0.3, draw.random() < 0.3)
        trial = Trial(command, home, right, tmp_path / "t", *shape, ["--max-memory", memory])
        faults = []
        for _ in range(draw.choice([1, 1, 2])):
            kind = draw.choice(
                ["kill", "kill", "power", "power", "enospc", "eio", "eio-on", "short"]
            )
            on = draw.choice(["", "", "pwrite", "fsync"])
            if (key := (shape[0], memory, on)) not in calls:
                trial.reset()
                calls[key] = trial.run(on=on).calls
            faults.append({"kind": kind, "on": on, "at": draw.randint(1, calls[key])})
        try:
            stopped += trial.fail_and_resume(*faults)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {shape} {memory} {faults}") from error
    assert stopped == runs


@pytest.mark.parametrize("kind", ["kill", "eio", "eio-on"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_fault_at_each_step_of_replacing_a_checkpoint(
    command, home, right, tmp_path, kind, in_place
):
    trial = Trial(command, home, right, tmp_path / "t", "megatron", True, in_place, [])
    for on in ("rename", "rmdir"):
        trial.reset()
        steps = trial.run(on=on).calls
        assert steps >= 3
        for at in range(1, steps + 1):
            trial.fail_and_resume({"kind": kind, "on": on, "at": at})


def killed_while_publishing(command, home, right, tmp_path, in_place):
    """Gives the trial after a kill at each step."""
    trial = Trial(command, home, right, tmp_path / "t", "hf", True, in_place, [])
    for on in ("rename", "rmdir"):
        trial.reset()
        for at in range(1, trial.run(on=on).calls + 1):
            trial.reset()
            trial.run(kind="kill", on=on, at=at)
            yield trial


@pytest.mark.parametrize("in_place", [False, True])
def test_files_deleted_after_a_kill_are_missed(command, home, right, tmp_path, in_place):
    for trial in killed_while_publishing(command, home, right, tmp_path, in_place):
        for file in trial.out.glob("[!.]*"):
            file.unlink()
        done = trial.run("--resume")
        # What is left of the earlier checkpoint may no longer pass for one.
        assert trial.state() == "new" if done.returncode == 0 else "move them" in done.stderr


@pytest.mark.parametrize("in_place", [False, True])
def test_files_put_there_after_a_kill_are_safe(command, run, home, right, tmp_path, in_place):
    mine = dict.fromkeys([*right["hf"], *right["old"]], b"mine")
    for trial in killed_while_publishing(command, home, right, tmp_path, in_place):
        trial.out.mkdir(exist_ok=True)
        for name, data in mine.items():
            (trial.out / name).write_bytes(data)
        message = run(*trial.args[:-1], "--resume", code=2, cwd=trial.cwd).stderr
        assert "already exists" in message or "keep what you need" in message
        assert visible(trial.out) == mine


def test_an_earlier_checkpoint_is_not_put_back_beside_new_weights(command, run, home, tmp_path):
    out = tmp_path / "out"
    run("convert", home / "old", out, "--to", "hf", "--max-shard-size", "500kB")
    (out / "lost+found").mkdir()
    args = ["convert", home / "source", out, "--to", "hf", "--overwrite"]
    # Four renames come first, and the config's would be the next.
    at = 4 + len(visible(out)) - 1 + 2
    file_faults.run(command, args, tmp_path, kind="kill", on="rename", at=at)
    assert set(visible(out)) == {"lost+found", "model.safetensors"}
    os.utime(out / "model.safetensors", (0, 0))
    assert "keep what you need" in run(*args, code=2).stderr
    assert not (out / "config.json").exists()


@pytest.mark.parametrize("emptied", [False, True])
def test_an_earlier_checkpoint_comes_back_behind_a_link(
    command, run, home, right, tmp_path, emptied
):
    folders.copy(home / "old", tmp_path / "out")
    (tmp_path / "link").symlink_to("out")
    args = ["convert", home / "source", tmp_path / "link", "--to", "hf"]
    file_faults.run(command, [*args, "--overwrite"], tmp_path, kind="kill", on="rename", at=5)
    assert not (tmp_path / "out").exists()
    for file in tmp_path.glob("*/claimed.*/new/*") if emptied else []:
        file.unlink()
    assert "already exists" in run(*args, code=2).stderr
    assert folders.snapshot(tmp_path / "out") == right["old"]


def test_output_that_was_not_flushed_is_not_vouched_for(command, run, convert, tmp_path):
    run(*convert("hf", "--no-fsync"))
    assert "already exists" in run(*convert("hf", "--resume"), code=2).stderr
    shutil.rmtree(tmp_path / "out")
    file_faults.run(command, convert("hf", "--no-fsync"), tmp_path, kind="kill", on="rename", at=5)
    assert "already exists" in run(*convert("hf", "--resume"), code=2).stderr


def test_a_refusal_at_the_end_keeps_the_work(command, run, convert, right, tmp_path):
    with file_faults.suspend(command, convert("hf"), tmp_path, on="pwrite", at=3) as first:
        (tmp_path / "out").mkdir()
        (tmp_path / "out/log.txt").write_text("mine")
        first.send_signal(signal.SIGCONT)
        assert "is kept in" in first.stderr.read()
    (tmp_path / "out/log.txt").unlink()
    assert "resumed" in run(*convert("hf", "--resume")).stderr
    assert_only(tmp_path, right["hf"])


def test_a_requeued_job_finds_its_output_complete(run, convert, right, tmp_path):
    try:
        os.setxattr(tmp_path, "user.test", b"")
    except OSError:
        pytest.skip("this file system has no extended attributes")
    for index in range(2):
        run(*convert("hf", "--part", f"{index}/2"))
    for more in (["--part", "0/2"], ["--part", "0/2", "--overwrite"], ["--resume"]):
        assert "had completed" in run(*convert("hf", *more)).stderr
        assert_only(tmp_path, right["hf"])
    assert "already exists" in run(*convert("mxfp4", "--resume"), code=2).stderr
    os.truncate(next(tmp_path.glob("out/*.safetensors")), 100)
    assert "already exists" in run(*convert("hf", "--resume"), code=2).stderr


def test_another_machines_claim_holds_for_a_minute(run, convert, kill, right, tmp_path):
    kill(convert("hf"), on="rename", at=3)
    [stage] = tmp_path.glob("*/claimed.*")
    stage.rename(stage.with_name("claimed.00000000-1-1-0"))
    folders.assert_refused(run, tmp_path, *convert("hf", "--resume"), naming=["another machine"])
    pass_for_another_machines(tmp_path, age=100)
    run(*convert("hf", "--resume"))
    assert_only(tmp_path, right["hf"])


@pytest.mark.parametrize("form", ["hf", "megatron"])
def test_resuming_redoes_only_unfinished_work(command, convert, kill, right, tmp_path, form):
    whole = kill(convert(form, *TIGHT), share=0.9)
    resumed = file_faults.run(command, convert(form, *TIGHT, "--resume"), tmp_path)
    assert "note: resumed:" in resumed.stderr
    assert 0 < resumed.written < 0.5 * whole.written
    assert_only(tmp_path, right[form])


def test_work_is_journalled_in_the_middle_of_a_large_record(command, tmp_path):
    source, out = tmp_path / "source", tmp_path / "work/out"
    source.mkdir()
    out.parent.mkdir()
    (source / "config.json").write_text('{"model_type": "unknown"}')
    torch.save({"table.weight": torch.zeros(1024, 24 * 1024)}, source / "pytorch_model.bin")
    args = ["convert", source, out, "--to", "hf", "--threads", 1, "--no-fsync", *TIGHT]
    faults = {"on": "pwrite", "kind": "kill", "at": 85, "delay": 50_000}  # After over 4 s.
    assert file_faults.run(command, args, out.parent, **faults).returncode == -signal.SIGKILL
    assert "note: resumed:" in file_faults.run(command, [*args, "--resume"], out.parent).stderr


def test_resuming_with_other_resources(run, convert, kill, right, tmp_path):
    kill(convert("hf", *TIGHT, "--threads", 1), share=0.9)
    assert "resumed" in run(*convert("hf", "--resume")).stderr
    assert_only(tmp_path, right["hf"])


def test_the_errors_of_quantizing_are_reported_in_full(run, convert, kill):
    def errors(result):
        return re.findall("note: .*quantized with.*", result.stderr)

    source = convert("mxfp4")[2].with_name("random")
    run("sample", source, "--model", convert("hf")[1].with_name("hf"))
    whole = kill(convert("mxfp4", *TIGHT, source=source), share=0.9)
    resumed = run(*convert("mxfp4", *TIGHT, "--resume", source=source))
    assert "resumed" in resumed.stderr
    assert errors(resumed) == errors(whole) != []
    shutil.rmtree(convert("mxfp4")[2])
    parts = [run(*convert("mxfp4", "--part", f"{i}/3", source=source)) for i in range(3)]
    assert errors(parts[-1]) == errors(whole)


def test_with_nothing_to_resume_it_starts_afresh(run, convert, right, tmp_path):
    run(*convert("hf", "--resume"))
    assert_only(tmp_path, right["hf"])


def test_without_resume_it_starts_afresh(run, convert, kill, right, tmp_path):
    kill(convert("hf", *TIGHT))
    assert "starting afresh" in run(*convert("megatron")).stderr
    assert_only(tmp_path, right["megatron"])


def test_a_full_disk_says_where_the_work_is_kept(convert, kill, tmp_path):
    message = kill(convert("hf", *TIGHT), kind="enospc").killed.stderr
    [kept] = tmp_path.iterdir()
    assert "No space" in message and f"kept in {kept}; --resume" in message


@pytest.mark.parametrize(
    "change", [["--dtype", "f16"], ["--max-shard-size", "3MB"], ["--to", "automodel"]]
)
def test_other_options_are_refused(run, convert, kill, tmp_path, change):
    args = convert("hf", *TIGHT)
    kill(args)
    args[args.index(change[0]) + 1] = change[1]
    folders.assert_refused(run, tmp_path, *args, "--resume", naming=[f"{change[0]} was", "remove"])
    folders.assert_refused(run, tmp_path, *args, "--part", "1/2", naming=[f"{change[0]} was"])


@pytest.mark.parametrize("name", ["*.distcp", ".metadata", "config.json"])
def test_a_changed_source_is_refused(run, home, convert, kill, tmp_path, name):
    source = folders.copy(home / "source", tmp_path / "source")
    kill(convert("hf", *TIGHT, source=source))
    file = next(source.rglob(name))
    before = file.stat()
    file.write_bytes(file.read_bytes())
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    args = convert("hf", "--resume", source=source)
    folders.assert_refused(run, tmp_path, *args, naming=["source has changed", file.name])


def test_a_source_replaced_after_opening_is_not_mixed_in(run, home, convert, tmp_path):
    source = folders.copy(home / "old", tmp_path / "source")
    opened = reloom.open(source)
    shutil.rmtree(source)
    run("sample", source, "--model", home / "old", "--seed", 1)
    opened.save(tmp_path / "out", "hf", dtype="f32", max_shard_size="2MB", part=(0, 2))
    assert "has changed" in run(*convert("hf", "--part", "1/2", source=source), code=2).stderr


def test_damage_that_shows_only_at_the_end_is_not_hidden(run, fixtures, tmp_path):
    """No task reads the padding in this record, so no task's read completes its CRC."""
    home = fixtures / "megatron/qwen3moe_localspec_tp2_ep2"
    source = folders.copy(home / "megatron/iter_0000007", tmp_path / "source")
    row = bits(read_tensors(home / "hf")["lm_head.weight"][-1]).numpy().tobytes()
    [shard] = [file for file in source.glob("*.distcp") if row in file.read_bytes()]
    shard.write_bytes(shard.read_bytes().replace(row, bytes([row[0] ^ 1]) + row[1:]))
    args = ["convert", source, tmp_path / "out", "--to", "hf", "--config", home / "hf"]
    for _ in range(2):
        assert "CRC" in run(*args, "--part", "0/1", code=2).stderr


def test_a_deleted_file_is_written_again(run, convert, kill, right, tmp_path):
    kill(convert("hf", *TIGHT), share=0.9)
    next(tmp_path.rglob("model-00001-*")).unlink()
    run(*convert("hf", *TIGHT, "--resume"))
    assert_only(tmp_path, right["hf"])


@pytest.mark.parametrize("form", FORMS)
def test_threads_and_shuffled_parts_give_the_same_bytes(run, convert, right, tmp_path, form):
    run(*convert(form))
    assert_only(tmp_path, right[form])
    shutil.rmtree(tmp_path / "out")
    for index in random.Random(form).sample(range(5), 5):
        assert not (tmp_path / "out").exists()
        run(*convert(form, "--part", f"{index}/5", "--threads", 1 + index))
    assert_only(tmp_path, right[form])


@pytest.mark.parametrize("count", [2, 12])
def test_of_parts_that_run_at_once_one_publishes(command, convert, right, tmp_path, count):
    for _ in range(5):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        parts = [
            subprocess.Popen(
                [command, *convert("megatron", "--part", f"{index}/{count}")],
                stdout=subprocess.PIPE,
                text=True,
            )
            for index in range(count)
        ]
        said = [part.communicate()[0] for part in parts]
        assert [part.returncode for part in parts] == [0] * count
        assert sum(not text.startswith("Wrote part") for text in said) == 1
        assert_only(tmp_path, right["megatron"])


def test_a_killed_part_is_run_again_or_finished_by_resume(command, run, convert, right, tmp_path):
    for finish in (["--part", "0/2"], ["--resume"]):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        part = convert("hf", *TIGHT, "--part", "0/2")
        assert file_faults.run(command, part, tmp_path, on="pwrite", at=25, kind="kill").returncode
        assert "appears when" in run(*convert("hf", "--part", "1/2")).stdout
        run(*convert("hf", *finish))
        assert_only(tmp_path, right["hf"])


def test_parts_in_python(home, right, tmp_path):
    options = {"to": "hf", "dtype": "f32", "max_shard_size": "2MB"}
    reports = [
        reloom.convert(home / "source", tmp_path / "out", part=(i, 2), **options) for i in (1, 0)
    ]
    assert [report.published for report in reports] == [False, True]
    assert_only(tmp_path, right["hf"])
    for part in [(2, 2), (-1, 2), (0, 0), "0/2", 3]:
        with pytest.raises(reloom.Error, match="part"):
            reloom.convert(home / "source", tmp_path / "other", part=part, **options)


@pytest.mark.parametrize("part", ["2/2", "1", "-1/2", "0/0", "a/b", "0/99999999999"])
def test_a_part_that_is_none(run, convert, tmp_path, part):
    folders.assert_refused(run, tmp_path, *convert("hf", f"--part={part}"), naming=["I/N"])


@pytest.mark.parametrize("more", [[], ["--resume"], ["--part", "0/2"]])
def test_a_second_run_on_this_machine_is_refused(command, run, convert, right, tmp_path, more):
    with file_faults.suspend(command, convert("hf", *TIGHT), tmp_path, on="pwrite", at=30) as first:
        try:
            folders.assert_refused(run, tmp_path, *convert("hf", *more), naming=["another run"])
        finally:
            first.send_signal(signal.SIGCONT)
    assert first.returncode == 0
    assert_only(tmp_path, right["hf"])


def pass_for_another_machines(tmp_path, age):
    for mark in list(tmp_path.rglob("running.*")):
        mark.rename(mark.with_name("running.all.00000000-1-1-0"))
    for path in tmp_path.rglob("*"):
        os.utime(path, (time.time() - age,) * 2)


def test_work_that_another_machine_is_at_is_not_discarded(run, convert, kill, tmp_path):
    kill(convert("hf", *TIGHT))
    pass_for_another_machines(tmp_path, age=5)
    folders.assert_refused(run, tmp_path, *convert("hf"), naming=["another machine", "--resume"])


@pytest.mark.parametrize(("form", "more"), [("megatron", ["--resume"]), ("hf", [])])
def test_a_run_that_was_given_up_for_dead_does_no_harm(
    command, run, convert, right, tmp_path, form, more
):
    for at in range(2, 100, 7):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        args = convert("megatron", *TIGHT)
        with file_faults.suspend(command, args, tmp_path, on="pwrite", at=at) as first:
            try:
                pass_for_another_machines(tmp_path, age=100)
                run(*convert(form, *more))
            finally:
                first.send_signal(signal.SIGCONT)
            assert "another run" in first.stderr.read()
        assert_only(tmp_path, right[form])


def test_a_signal_does_not_wait_for_a_tasks_reads(command, home, convert, tmp_path):
    """The whole model is one task, which is held at its third read."""
    args = [*convert("hf")[:3], "--to", "hf", "--threads", "1"]
    root, log = home / "source", tmp_path / "log"
    opening = file_faults.run(command, [*args, "--dry-run"], root, on="pread").calls
    faults = {"on": "pread", "at": opening + 3, "delay": 10_000, "log": log}
    with file_faults.suspend(command, args, root, **faults) as process:
        process.send_signal(signal.SIGTERM)
        process.send_signal(signal.SIGCONT)
        assert "interrupted" in process.stderr.read()
    whole = file_faults.run(command, args, root, on="pread").calls
    assert int(log.read_text().split()[0]) < (opening + whole) / 2


def test_a_link_in_place_of_the_work_folder_is_refused(run, convert, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / ".reloom-partial-for-out").symlink_to("elsewhere")
    folders.assert_refused(run, tmp_path, *convert("hf"), naming=["no folder"])


def test_a_later_versions_work_is_refused(run, convert, kill, tmp_path):
    kill(convert("hf", *TIGHT))
    recipe = next(tmp_path.rglob("recipe.json"))
    recipe.write_text(json.dumps(json.loads(recipe.read_text()) | {"format": 2}))
    folders.assert_refused(run, tmp_path, *convert("hf", "--resume"), naming=["later version"])


def test_work_stored_in_format_1_is_resumed(run, fixtures, tmp_path):
    def convert(name, *more):
        options = ["--to", "megatron", "--dtype", "f32", "--max-shard-size", "1100kB", *TIGHT]
        source = fixtures / "hf/gpt-oss-mxfp4-square"
        return run("convert", source, tmp_path / name, *options, *more)

    convert("right", "--part", "0/2")
    here = json.loads(next(tmp_path.rglob("recipe.json")).read_text())
    convert("right", "--part", "1/2")
    shutil.unpack_archive(fixtures / "resume-format-1.tar.xz", tmp_path, filter="data")
    recipe = next(tmp_path.rglob("recipe.json"))
    stored = json.loads(recipe.read_text()) | {"files": here["files"]}
    stored["settings"]["the source"] = here["settings"]["the source"]
    recipe.write_text(json.dumps(stored))
    assert "resumed" in convert("out", "--part", "0/2").stderr
    assert_only(tmp_path, folders.snapshot(tmp_path / "right"))

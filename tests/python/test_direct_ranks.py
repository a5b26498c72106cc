"""The direct route from several ranks, and what kills do to it."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import reloom
from judges import plain_ranks
from judges.direct_worker import Shape, StandInEngine
from judges.marks import slow
from judges.tensors import read_config
from reloom._form import Form
from reloom.distributed import LiveModel
from reloom.distributed._outbox import Outbox
from reloom.sync._direct.sender import Direct

PARALLEL = reloom.MegatronParallel(pp=2, ep=2)
RANKS = 4
CONFIG = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "moe_intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "vocab_size": 128,
}


@pytest.fixture(scope="module")
def model(run, tmp_path_factory):
    home = tmp_path_factory.mktemp("direct")
    (home / "config.json").write_text(json.dumps(CONFIG))
    run("sample", home / "model", "--model", home / "config.json")
    return home / "model"


def follow(rank, config):
    """Rank 0 also runs the engines. Gives each update's outcome, and whether they were right."""
    state = plain_ranks.random_state(config, PARALLEL, rank, RANKS)
    model, direct = LiveModel(state, config, parallel=PARALLEL), Direct(timeout=300)
    shapes = [Shape(tp=2, pp=2), Shape(tp=2, ep=True), Shape(tp=2, pp=2)] if rank == 0 else []
    engines = [StandInEngine(f"engine{n}", shape) for n, shape in enumerate(shapes)]
    seen = []
    for step in range(5):
        for tensor in state.values():
            tensor.view(torch.int16).view(-1)[step::50] += 1
        if rank == 0:
            engines[1].workers[1].before_load = (lambda _: 1 / 0) if step == 2 else None
        if (rank, step) == (3, 4):
            direct.close()
        outbox = Outbox(model, Form("vllm"), bucket_size="16KiB")
        direct.prepare(outbox, [engine.peer for engine in engines], "127.0.0.1")
        try:
            outcome = direct.deliver(outbox)
        except reloom.Error as error:
            outcome = str(error)
        tensors = dict(model.tensors("vllm"))
        seen.append((outcome, all(engine.holds(tensors) for engine in engines)))
    return seen


def test_all_ranks_send_their_part_and_end_alike(model):
    first, *others = plain_ranks.launch(f"{__name__}:follow", RANKS, config=read_config(model))
    outcomes, right = zip(*first, strict=True)
    assert all(tuple(outcome for outcome, _ in seen) == outcomes for seen in others)
    assert right == (True, True, False, True, True)
    whole, changes, failure, healed, forgotten = outcomes
    assert changes.bytes_sent < whole.bytes_sent / 4
    assert (changes.whole, changes.drifted) == ({}, [])
    assert "worker 1 of engine1: ZeroDivisionError" in failure
    # One rank without its snapshot is enough.
    assert healed == forgotten == whole


def prepare_on_two_hosts(rank, config):
    socket.gethostname = lambda: f"host{rank // 2}"
    state = plain_ranks.random_state(config, PARALLEL, rank, RANKS)
    outbox = Outbox(LiveModel(state, config, parallel=PARALLEL), Form("vllm"))
    with pytest.raises(reloom.Error) as caught:
        Direct(timeout=300).prepare(outbox, [StandInEngine("engine", Shape()).peer], "127.0.0.1")
    return str(caught.value)


def test_ranks_on_other_hosts_are_not_told_to_dial_their_own(model):
    job = f"{__name__}:prepare_on_two_hosts"
    [error] = set(plain_ranks.launch(job, RANKS, config=read_config(model)))
    assert "could not reach the workers at 127.0.0.1; set master_address" in error


@pytest.mark.parametrize(("kills", "timeout"), [(4, 20), *slow((200, 5))])
def test_no_kill_leaves_a_wrong_engine_serving(model, kills, timeout):
    command = [sys.executable, "-m", "judges.kill_trial", model, 17, kills, timeout]
    done = subprocess.run(
        list(map(str, command)),
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    counts = json.loads(done.stdout)
    assert counts["healed"] == kills
    # Or the kills would have come too early or too late to do harm.
    assert counts["left mixed"] >= kills // 10

"""reloom.ray on real Ray clusters, whose nodes are processes on this machine."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
from ray.cluster_utils import Cluster

import reloom
import reloom.ray
from reloom._ray_cluster import kept_local

OPTIONS = {"to": "megatron", "dtype": "f32", "max_shard_size": "50MB"}


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    # A short path, since Ray's sockets lie under it.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("RAY_TMPDIR", folder)
        yield Path(folder)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("ray")
    config = json.loads(
        (Path(__file__).parents[2] / "fixtures/hf/gpt-oss-mxfp4/config.json").read_text()
    )
    config.update(hidden_size=512, intermediate_size=512, num_local_experts=64)
    (home / "config.json").write_text(json.dumps(config))
    sample = ["sample", home / "source", "--model", home / "config.json", "--layers", "2"]
    subprocess.run([sys.executable, "-m", "reloom", *sample], check=True)
    reloom.convert(home / "source", home / "right", threads=1, **OPTIONS)
    return home


@pytest.fixture
def cluster(no_other_cluster):
    """Two nodes, and the settings that make file operations slow enough to be interrupted."""
    node = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
    faults = Path(os.environ["RELOOM_COMMAND"]).with_name("libfile_faults.so")
    with kept_local(no_other_cluster):
        cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
        try:
            cluster.add_node(**node)
            cluster.wait_for_nodes()
            yield cluster, {"LD_PRELOAD": str(faults), "FAULTS_DELAY": "10000"}
        finally:
            ray.shutdown()
            cluster.shutdown()


def assert_right(home, tmp_path):
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    subprocess.run(["diff", "-r", home / "right", tmp_path / "out"], check=True)


def busy_workers(tmp_path, future):
    """The process ids of both parts, once some of their work is journalled."""
    while not future.done():
        marks = list(tmp_path.glob(".reloom-partial-for-out/*/running.*.of-2.*"))
        if len(marks) == 2 and any(tmp_path.glob(".reloom-partial-for-out/*/journal/*")):
            return [int(mark.suffix.split("-")[1]) for mark in marks]
        time.sleep(0.01)
    pytest.fail(f"it ended too early: {future.result()}")


def parent_of(process):
    return int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])


@pytest.mark.parametrize("lost", ["worker", "node"])
def test_two_nodes_give_the_same_bytes_after_a_loss(home, cluster, tmp_path, lost):
    cluster, slow = cluster
    environment = {"env_vars": slow | {"FAULTS_ROOT": str(tmp_path)}}
    ray.init(address=cluster.address, runtime_env=environment)
    with ThreadPoolExecutor() as pool:
        options = OPTIONS | {"max_memory": "16MB"}
        future = pool.submit(reloom.ray.convert, home / "source", tmp_path / "out", **options)
        workers = busy_workers(tmp_path, future)
        assert len({parent_of(worker) for worker in workers}) == 2, "each node has one"
        if lost == "worker":
            os.kill(workers[0], signal.SIGKILL)
        else:
            cluster.remove_node(next(iter(cluster.worker_nodes)), allow_graceful=False)
        assert not future.done()
        assert future.result().published
    assert not any("did not finish" in note for note in future.result().notes)
    assert ray.is_initialized()
    assert_right(home, tmp_path)


def test_with_no_cluster_it_starts_one(home, tmp_path, monkeypatch):
    monkeypatch.chdir(home)
    addresses, nodes = [], ray.nodes
    monkeypatch.setattr(ray, "nodes", lambda: addresses.extend(nodes()) or nodes())
    assert not reloom.ray.convert("source", tmp_path / "out", dry_run=True, **OPTIONS).published
    reloom.convert("source", tmp_path / "out", part=(1, 3), **OPTIONS)
    report = reloom.ray.convert("source", tmp_path / "out", resume=True, parts=3, **OPTIONS)
    assert report.megatron_args
    assert [node["NodeManagerAddress"] for node in addresses] == ["127.0.0.1"]
    assert not ray.is_initialized()
    assert_right(home, tmp_path)


def test_workers_apply_patches(home, cluster, tmp_path, monkeypatch):
    ray.init(address=cluster[0].address)
    monkeypatch.chdir(home)
    sample = ["sample", "other", "--model", "config.json", "--layers", "2", "--seed", "1"]
    subprocess.run([sys.executable, "-m", "reloom", *sample], check=True)
    reloom.diff("other", "source", "patch")
    reloom.ray.convert("other", tmp_path / "out", patch="patch", **OPTIONS)
    assert_right(home, tmp_path)


def test_errors_are_reloom_errors(home, cluster, tmp_path):
    ray.init(address=cluster[0].address)
    with pytest.raises(reloom.Error, match="already exists"):
        reloom.ray.convert(home / "source", home / "right", **OPTIONS)
    with pytest.raises(reloom.Error, match="no node has more than 1"):
        reloom.ray.convert(home / "source", tmp_path / "out", threads=2, **OPTIONS)
    damaged = Path(shutil.copytree(home / "right", tmp_path / "damaged"))
    with sorted(damaged.rglob("*.distcp"))[2].open("r+b") as file:
        file.seek(100_000)
        file.write(b"damage")
    with pytest.raises(reloom.Error, match="CRC") as caught:
        reloom.ray.convert(damaged, tmp_path / "out", "hf")
    assert "Traceback" not in str(caught.value)
    assert not (tmp_path / "out").exists()

"""Real vLLM takes changes shard by shard, and each fault planted in a worker is caught."""

import dataclasses
import itertools
import json
import re

import pytest
import torch
import vllm_server
from vllm_encoded import SIZES

import reloom
import reloom.sync
from judges import folders, hf_models
from judges.tensors import read_tensors

TP2, BF16, F32 = "--tensor-parallel-size=2", "--dtype=bfloat16", "--dtype=float32"
EP = "--enable-expert-parallel"
ATTENTION = {"quant_except": ["*.experts.*"]}
# A model, how it is quantized, and the launch.
LAUNCHES = {
    "bf16-tied": ("qwen3-moe-half", {}, [BF16, TP2]),
    "fp32": ("gpt-oss", {}, [F32, TP2]),
    "fp8-ep": ("qwen3-moe", {"quant": "fp8-channel"} | ATTENTION, [BF16, TP2, EP]),
    "int8": ("llama-biased-tied", {"quant": "int8:activations"}, [BF16, TP2]),
    "fp32-tied-pp": ("qwen3-moe-half", {}, [F32, "--pipeline-parallel-size=2"]),
}
SMALL = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 128, "rms_norm_eps": 1e-5}
PROMPTS = [list(range(3, 40))]


@dataclasses.dataclass
class Running:
    server: object
    engine: reloom.sync.VLLM
    steps: list
    """Two models a small step apart. The server starts on the first."""
    fresh: tuple = ()
    step: int = 0

    def call(self, method, **arguments):
        return self.server.post("/collective_rpc", {"method": method, "kwargs": arguments})

    def state(self):
        return self.call("faults_hashes"), self.engine._log_probs(self.server, PROMPTS)

    def inject(self, **fault):
        self.call("faults_inject", fault=json.dumps({"seed": 0} | fault))

    def advance(self):
        self.step = 1 - self.step
        try:
            return self.engine.update(self.steps[self.step])
        finally:
            self.call("faults_disarm")

    def assert_returns_to_fresh(self):
        if self.step == 0:
            self.advance()
        assert self.state() != self.fresh
        report = self.advance()
        assert not report.drifted and not report.whole
        assert self.state() == self.fresh

    def stages(self):
        """Each rank's tensors, but for those that a later layer of its repeats."""
        for rank, stages in enumerate(self.call("faults_list")["results"]):
            for name in {re.sub(r"\.\d+\.", "", name): name for name in sorted(stages)}.values():
                yield rank, name, stages[name]


@pytest.fixture(scope="module", params=LAUNCHES)
def running(request, tmp_path_factory):
    name, options, flags = LAUNCHES[request.param]
    home = tmp_path_factory.mktemp(request.param)
    sizes = {k: size for k, size in (SIZES | SMALL).items() if "moe" in name or "expert" not in k}
    model = hf_models.random_model(hf_models.MODELS[name] | sizes)
    model.to(torch.bfloat16 if BF16 in flags else torch.float32).save_pretrained(home / "0")
    generator = torch.Generator().manual_seed(0)
    moved = {
        key: torch.where(torch.rand(each.shape, generator=generator) < 0.02, each * 0.98, each)
        for key, each in read_tensors(home / "0").items()
    }
    folders.edit_tensors(folders.copy(home / "0", home / "1"), moved)
    served = reloom.convert(home / "0", home / "served", "hf", **options).path
    with (
        vllm_server.serve(served, home, [*flags, "--no-enable-prefix-caching"]) as server,
        reloom.sync.VLLM(server.url, api_key=vllm_server.API_KEY, timeout=120) as engine,
    ):
        running = Running(server, engine, [reloom.open(home / step) for step in "01"])
        running.fresh = running.state()
        yield running


def test_a_fresh_server_is_verified_and_left_as_it_was(running):
    [report] = running.engine.check(running.steps[0])
    assert report.verified and report.proved.keys() == {"held"}
    with pytest.raises(reloom.Error, match=r"the weights are not these.*model\."):
        running.engine.check(running.steps[1])
    assert running.state() == running.fresh


def test_changes_end_bit_for_bit_as_a_fresh_load(running):
    whole, changes = running.advance(), running.advance()
    assert whole.route == "direct" and whole.whole and not changes.whole
    assert changes.proved.keys() == {"held"} and not changes.drifted
    assert 0 < changes.changed < 0.1 and changes.bytes_sent < whole.bytes_sent / 4
    assert running.state() == running.fresh


def test_a_flipped_bit_is_caught_in_any_tensor_at_any_time(running):
    running.advance()
    seeds = itertools.count()
    for rank, name, stages in running.stages():
        for stage in stages:
            running.inject(
                kind="flip", rank=rank, name=name, stage=stage, seed=next(seeds), once=True
            )
            drifted = running.advance().drifted
            assert len(drifted) == 1 and f"worker {rank}" in drifted[0], (rank, name, stage)
            layer = re.search(r"layers\.\d+\.", name)
            assert not layer or layer[0] in drifted[0], (name, stage, drifted)
    print(next(seeds), "flips")
    running.assert_returns_to_fresh()


def test_check_names_a_flipped_tensor(running):
    running.advance()
    running.inject(kind="flip", rank=1, name="model.norm.weight", stage="resting")
    with pytest.raises(reloom.Error, match=r"worker 1.*model\.norm\.weight"):
        running.engine.check(running.steps[running.step])
    assert running.advance().drifted
    running.assert_returns_to_fresh()


def test_a_lasting_fault_keeps_the_engine_paused(running):
    last = [name for rank, name, _ in running.stages() if rank == 1]
    faults = [{"kind": "skip"}, {"kind": "flip", "name": "model.norm.weight", "stage": "placed"}]
    faults += [
        {"kind": "transpose", "name": name, "stage": stage}
        for name in last
        for stage in ("loaded", "packed")
        if name.endswith("w2_weight")
    ]
    for fault in faults:
        running.advance()
        running.inject(rank=1, **fault)
        named = r"experts\..*down_proj" if fault["kind"] == "transpose" else r"(model|lm_head)\."
        with pytest.raises(reloom.Error, match=rf"proof failed.*worker 1.*{named}"):
            running.advance()
        assert running.server.get("/is_paused")["is_paused"]
    running.advance()
    running.assert_returns_to_fresh()


def test_a_folder_is_proved_too(running, tmp_path):
    served = running.server.get("/v1/models")["data"][0]["root"]
    folder = running.steps[1].save(tmp_path / "next", "hf", like=served).path
    assert running.engine.update_from_disk(folder).proved.keys() == {"held"}
    assert running.state() != running.fresh
    running.inject(kind="flip", rank=1, name="model.norm.weight", stage="placed")
    with pytest.raises(reloom.Error, match=r"worker 1.*model\.norm\.weight"):
        running.engine.update_from_disk(folder)
    running.call("faults_disarm")
    running.engine.update_from_disk(served)
    assert running.state() == running.fresh

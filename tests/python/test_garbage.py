"""Garbage fails `verify` whatever the logits say, `repair` refuses it, and honest changes pass."""

import json
import random

import pytest
import torch

import reloom
from judges import faults
from judges.faults import DOWN, EXPERTS, fine_tuned, named
from judges.memory import peak_rss
from judges.tensors import assert_same_bits

EMBEDDING = "model.embed_tokens.weight"
MTP = "multi-token prediction"


@pytest.fixture(scope="module")
def sample(run, tmp_path_factory):
    """A preset in memory, with settings changed."""
    made = {}

    def sample(preset, seed=0, **settings):
        key = json.dumps([preset, seed, settings])
        if key not in made:
            home = tmp_path_factory.mktemp("sample")
            run("sample", home / "preset", "--model", preset, "--no-fsync")
            config = json.loads((home / "preset/config.json").read_text())
            (home / "config.json").write_text(json.dumps(config | settings))
            options = ["--model", home / "config.json", "--seed", seed, "--no-fsync"]
            run("sample", home / "model", *options)
            made[key] = faults.Stored.read(home / "model")
        return made[key].copy()

    return sample


@pytest.fixture
def many(sample):
    return lambda experts=128, seed=0: sample(
        "tiny-qwen3-moe",
        seed,
        num_experts=experts,
        num_local_experts=experts,
        num_hidden_layers=1,
        hidden_size=64,
        moe_intermediate_size=32,
    )


@pytest.fixture
def write(tmp_path):
    folders = (tmp_path / str(number) for number in range(1000))
    return lambda *models: [model.write(next(folders)) for model in models]


@pytest.fixture
def faults_in(write):
    """What is found besides `changed`, in either order, when any KL would pass."""

    def faults_in(model, base):
        pair = write(model, base)
        verdict = reloom.verify(*pair, logits=True, max_kl=1e30)
        found = named(verdict.findings, ["changed"])
        assert named(reloom.verify(*pair[::-1]).findings, ["changed"]) == found
        assert verdict.same == all(cause in ("experts_alike", "set_aside") for _, cause in found)
        return found

    return faults_in


def matrix(model, expert, part="down", layer=0):
    return model.tensors[f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"]


def scramble(tensor):
    order = torch.randperm(tensor.numel(), generator=torch.Generator().manual_seed(0))
    tensor.copy_(tensor.flatten()[order].view(tensor.shape))


def repair_refuses(write, tmp_path, model, base, reason):
    broken, like = write(model, base)
    with pytest.raises(reloom.Error, match=reason):
        reloom.repair(broken, tmp_path / "mended", like)
    assert not (tmp_path / "mended").exists()


SPOILERS = {
    "scrambled": scramble,
    "rows-rolled": lambda w: w.copy_(w.roll(1, 0)),
    "constant": lambda w: w.fill_(0.01),
    "half-scrambled": lambda w: scramble(w[: len(w) // 2]),
    "one-ranks-rows": lambda w: scramble(w[8:16]),
    "one-ranks-columns": lambda w: scramble(w[:, 4:8]),
    "one-ranks-fresh-start": lambda w: scramble(w[8:16].div_(10)),
    "one-ranks-zeros": lambda w: w[:, 4:8].zero_(),
}


@pytest.mark.parametrize("noise", [0, 0.1])
def test_each_spoiled_expert_among_128_is_named(many, write, noise):
    base = many()
    model = fine_tuned(base, noise)
    for number, spoil in enumerate(SPOILERS.values()):
        spoil(matrix(model, 100 + number))
    verdict = reloom.verify(*write(model, base), logits=True, max_kl=1e30)
    assert not verdict
    [finding] = [finding for finding in verdict.findings if finding.cause != "changed"]
    assert (finding.parameter, finding.cause) == ("layers.0.experts.down", "unrelated")
    assert finding.detail.startswith("experts 100-107;")


@pytest.mark.parametrize("spoiler", ["scrambled", "one-ranks-rows", "one-ranks-columns"])
@pytest.mark.parametrize("layout", ["hf", "megatron"])
def test_a_spoiled_expert_that_is_stored_transposed(write, tmp_path, spoiler, layout):
    base = faults.base("gpt-oss")
    model = fine_tuned(base)
    SPOILERS[spoiler](model.views(EXPERTS[:2], 1, 2)[1]["weight"])
    spoiled, like = write(model, base)
    like = reloom.convert(like, tmp_path / "like", layout, fsync=False).path
    found = named(reloom.verify(spoiled, like).findings, ["changed"])
    assert found == {("layers.1.experts.up", "unrelated")}


@pytest.mark.parametrize("also_moved", [False, True])
def test_repair_refuses_a_matrix_that_is_garbage_in_part(write, tmp_path, also_moved):
    base = faults.base("qwen3-moe-square")
    model = fine_tuned(base)
    scramble(matrix(model, 2)[:8])
    if also_moved:
        model, _ = faults.broken(model, "down-transposed")
    repair_refuses(
        write, tmp_path, model, base, r"experts\.down: unrelated \(expert 2; in \d+ of 64"
    )


def test_one_spoiled_head_among_64(sample, faults_in):
    base = sample("tiny-llama", num_hidden_layers=1, num_attention_heads=64, head_dim=8)
    model = base.copy()
    scramble(model.tensors["model.layers.0.self_attn.o_proj.weight"][:, 8:16])
    assert faults_in(model, base) == {("layers.0.attention.out", "unrelated")}


def test_a_router_row_and_a_norm(many, faults_in):
    base = many()
    model = fine_tuned(base)
    scramble(model.tensors["model.layers.0.mlp.gate.weight"][77])
    scramble(model.tensors["model.norm.weight"])
    assert faults_in(model, base) == {("layers.0.router", "unrelated"), ("final_norm", "unrelated")}


def test_rows_with_much_in_common_are_unrelated_in_another_order(faults_in):
    base = faults.base("llama")
    base.tensors[EMBEDDING] += 2 * base.tensors[EMBEDDING][0].clone()
    model = base.copy()
    model.tensors[EMBEDDING] = base.tensors[EMBEDDING].roll(1, 0)
    assert faults_in(model, base) == {("embedding", "unrelated")}


def test_a_scrambled_mtp_layer(sample, faults_in):
    base = sample("tiny-deepseek-v3")
    model, layer = base.copy(), base.config["num_hidden_layers"]
    scramble(model.tensors[f"model.layers.{layer}.eh_proj.weight"])
    assert faults_in(model, base) == {(f"layers.{layer}.mtp.merge", "unrelated")}


@pytest.mark.parametrize("value", [3e38, -1e9, 1e3])
def test_huge_values(faults_in, write, tmp_path, value):
    base = faults.base("qwen3-moe")
    model = fine_tuned(base)
    model.tensors[EMBEDDING][50] = value
    model.tensors["model.layers.1.self_attn.k_norm.weight"][3] = value
    matrix(model, 7)[5, 5] = value
    spoiled = {"embedding", "layers.1.attention.k_norm", "layers.0.experts.down"}
    found = faults_in(model, base)
    assert {parameter for parameter, _ in found} == spoiled
    assert {cause for _, cause in found} <= {"out_of_range", "unrelated"}
    repair_refuses(write, tmp_path, model, base, "nothing was written")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("noise", [0, 0.1])
@pytest.mark.parametrize(
    ("value", "cause"),
    [(torch.nan, "non_finite"), (-torch.inf, "non_finite"), (3e38, "out_of_range")],
)
def test_the_same_bad_value_on_both_sides(write, tmp_path, value, cause, noise, dtype):
    base = faults.base("gpt-oss").map(lambda _, tensor: tensor.to(dtype))
    pair = [fine_tuned(base, noise), base]
    for model in pair:
        model.views(EXPERTS[:2], 1, 3)[1]["weight"][5, 7] = value
    folders = write(*pair)
    for verdict in (reloom.verify(*folders), reloom.verify(folders[0])):
        assert not verdict
        assert named(verdict.findings, ["changed"]) == {("layers.1.experts.up", cause)}
    repair_refuses(write, tmp_path, *pair, cause)


@pytest.mark.parametrize(("scale", "cause"), [(255, "non_finite"), (200, "out_of_range")])
def test_the_same_bad_mxfp4_scale_on_both_sides(write, scale, cause):
    model = faults.quantized(faults.base("gpt-oss"))
    model.views((DOWN,), 0, 1)[0]["scales"][7, 1] = scale
    assert named(reloom.verify(*write(model, model)).findings) == {("layers.0.experts.down", cause)}


def with_local_ids(model, local, rank=0):
    """Every rank's experts are those of one."""
    copied = model.copy()
    for expert in model.experts:
        for part in ("gate", "up", "down"):
            matrix(copied, expert, part).copy_(matrix(model, rank * local + expert % local, part))
    return copied


def in_experts(cause):
    return {(f"layers.0.{name}", cause) for name in EXPERTS}


@pytest.mark.parametrize(("local", "rank"), [(1, 0), (3, 0), (6, 1)])
def test_local_ids_under_expert_parallelism(faults_in, write, tmp_path, local, rank):
    base = faults.base("qwen3-moe")
    model = with_local_ids(fine_tuned(base), local, rank)
    assert faults_in(model, base) == in_experts("experts_copied")
    assert faults_in(model, model) == in_experts("experts_alike")
    repair_refuses(write, tmp_path, model, base, "experts")
    alone = reloom.verify(*write(model))
    assert not alone
    assert named(alone.findings) == in_experts("experts_copied")
    assert alone.findings[0].detail.startswith(f"experts {local}-11 are copies of expert")
    assert "local ids" in alone.findings[0].detail


def test_one_copy_is_named_but_not_experts_that_only_begin_alike(write):
    model = faults.base("qwen3-moe")
    matrix(model, 9).copy_(matrix(model, 4))
    matrix(model, 2)[:-1] = matrix(model, 1)[:-1]
    [finding] = reloom.verify(*write(model)).findings
    assert (finding.cause, finding.detail) == ("experts_copied", "expert 9 is a copy of expert 4")


@pytest.mark.parametrize("shards", [1, 4])
def test_upcycling_is_no_fault_but_local_ids_after_it_are(faults_in, shards):
    upcycled = with_local_ids(faults.base("qwen3-moe"), shards)
    tuned = fine_tuned(upcycled)
    assert not faults_in(tuned, upcycled)
    assert faults_in(with_local_ids(tuned, 6), tuned) == in_experts("experts_copied")
    if shards == 1:
        assert faults_in(with_local_ids(tuned, 6), upcycled) >= in_experts("experts_copied")


@pytest.mark.parametrize("seed", range(4))
def test_honest_fine_tunes_pass(many, faults_in, seed):
    """Low-rank updates of every size, frozen experts, faint rows and tokens begun afresh."""
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    base = many(24)
    for tensor in base.tensors.values():
        if tensor.ndim == 2:
            tensor[draw.randrange(len(tensor))] /= 1000

    def train(_, tensor):
        if tensor.ndim == 1 or draw.random() < 0.2:
            return tensor
        rank, size = draw.choice([1, 4, 16]), draw.choice([0.01, 0.1, 0.3])
        up, down = (torch.randn(n, rank, generator=generator) for n in tensor.shape)
        return (tensor + up @ down.T * size * tensor.std() / rank**0.5).to(tensor.dtype)

    model = base.map(train)
    for name in (EMBEDDING, "lm_head.weight"):
        scramble(model.tensors[name][-5:])
    assert not faults_in(model, base)


@pytest.mark.parametrize("preset", ["tiny-deepseek-v3", "tiny-glm-4.5", "tiny-llama"])
def test_a_model_passes_against_its_own_fp8(sample, write, tmp_path, preset):
    [plain] = write(sample(preset))
    quantized = reloom.convert(plain, tmp_path / "q", "hf", quant="fp8-block", fsync=False).path
    decoded = reloom.convert(quantized, tmp_path / "d", "hf", quant="none", fsync=False).path
    for pair in ((plain, quantized), (decoded, plain)):
        verdict = reloom.verify(*pair, logits=True)
        assert verdict
        assert {(f.cause, f.detail.split(";")[0]) for f in verdict.findings} == {
            ("rounded", "to fp8")
        }


@pytest.mark.parametrize(("sharpness", "survives"), [(1, True), (30, False)])
def test_a_model_passes_against_its_own_mxfp4_if_it_survives(write, sharpness, survives):
    base = faults.base("gpt-oss")
    base.tensors["lm_head.weight"] *= sharpness
    verdict = reloom.verify(*write(base, faults.quantized(base)), logits=True)
    assert {finding.cause for finding in verdict.findings} == {"rounded"}
    assert verdict.same == survives


def test_fp8_of_other_weights_is_no_rounding(sample, write, tmp_path):
    base = sample("tiny-deepseek-v3")
    plain, tuned, light = write(base, fine_tuned(base, 0.02), fine_tuned(base, 0.001))
    quantized = reloom.convert(tuned, tmp_path / "q", "hf", quant="fp8-block", fsync=False).path
    for other in (quantized, light):
        verdict = reloom.verify(plain, other, logits=True)
        assert {finding.cause for finding in verdict.findings} == {"changed"}
        assert verdict.logits.max_kl_allowed <= 2


def without_mtp(model, declared):
    prefix = f"model.layers.{model.config['num_hidden_layers']}."
    tensors = {name: value for name, value in model.tensors.items() if prefix not in name}
    return faults.Stored(model.config | {"num_nextn_predict_layers": declared}, tensors)


def test_a_missing_mtp_layer(sample, faults_in, write):
    base = sample("tiny-deepseek-v3")
    tuned = fine_tuned(base)
    assert faults_in(without_mtp(base, 0), base) == {(MTP, "missing")}
    assert faults_in(without_mtp(tuned, 1), base) == {(MTP, "missing")}
    assert faults_in(without_mtp(tuned, 0), base) == {(MTP, "set_aside")}
    assert not faults_in(without_mtp(tuned, 1), without_mtp(base, 1))
    exact = fine_tuned(base.map(lambda _, tensor: tensor.float()))
    rounded = without_mtp(exact.map(lambda _, tensor: tensor.bfloat16()), 0)
    assert (MTP, "missing") in faults_in(rounded, exact)
    declares, silent = write(without_mtp(base, 1), without_mtp(base, 0))
    assert named(reloom.verify(declares).findings) == {(MTP, "missing")}
    assert reloom.verify(silent)


def test_nan_in_an_mtp_layer_that_only_one_side_has(sample, faults_in, write, tmp_path):
    model = sample("tiny-deepseek-v3")
    base, layer = without_mtp(fine_tuned(model), 0), model.config["num_hidden_layers"]
    model.tensors[f"model.layers.{layer}.eh_proj.weight"][0, 0] = torch.nan
    assert (f"layers.{layer}.mtp.merge", "non_finite") in faults_in(model, base)
    repair_refuses(write, tmp_path, model, base, "non_finite")


def test_an_mtp_layer_may_share_the_embedding_and_head(sample, faults_in):
    own = sample("tiny-deepseek-v3")
    layer = own.config["num_hidden_layers"]
    embedding, head = (
        f"model.layers.{layer}.{name}.weight" for name in ("embed_tokens", "shared_head.head")
    )
    shares = own.copy()
    del shares.tensors[embedding], shares.tensors[head]
    own.tensors[embedding] = own.tensors[EMBEDDING].clone()
    assert faults_in(shares, own) == {(f"layers.{layer}.mtp.head", "missing")}
    own.tensors[head] = own.tensors["lm_head.weight"].clone()
    assert not faults_in(shares, own)
    assert not faults_in(fine_tuned(shares), own)


@pytest.mark.parametrize(("noise", "experts"), [(0.5, None), (0.1, [77, 120])])
def test_experts_moved_and_misread_among_many_are_mended(many, write, tmp_path, noise, experts):
    base = many()
    tuned = fine_tuned(base, noise)
    planted = ["experts-and-router", "swapped", "down-transposed"]
    model, expected = faults.broken(tuned, *planted, experts=experts)
    broken, like = write(model, base)
    report = reloom.repair(broken, tmp_path / "mended", like, fsync=False)
    assert named(report.repaired) == expected
    assert_same_bits(report.saved.path, tuned.tensors)


def test_diagnosing_many_experts_stays_within_the_memory_limit(many, write, command):
    first, second = write(many(384), fine_tuned(many(384), 0.5))
    verify = [command, "verify", "--max-memory", "24MiB", first]
    assert peak_rss(*verify, second, code=1) < peak_rss(*verify, first) + 24 * 2**20


def test_a_huge_sliding_window_does_not_lengthen_the_probe(write):
    model = faults.base("gpt-oss")
    model.config |= {"sliding_window": 5000}
    assert reloom.verify(*write(model, model), logits=True).logits.tokens == 256

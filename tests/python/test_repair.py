"""`repair` gives back the unbroken fine-tune bit for bit, or writes nothing."""

import pytest
import torch

import reloom
from judges import dcp, faults
from judges.faults import DOWN, GPT_OSS, MOE_MODELS, broken, fine_tuned, named
from judges.folders import assert_refused
from judges.megatron import iteration_folder
from judges.tensors import assert_same_bits, read_config

one_of_each_family = pytest.mark.parametrize("name", ["gpt-oss-square", "qwen3-moe"])


@pytest.fixture
def repair(tmp_path):
    """Asserts that just the expected faults were undone, and returns the new folder."""

    def repair(model, expected, base, **options):
        source, like = model.write(tmp_path / "broken"), base.write(tmp_path / "base")
        report = reloom.repair(source, tmp_path / "out", like=like, fsync=False, **options)
        assert named(report.repaired) == expected
        return report.saved.path

    return repair


@pytest.mark.parametrize("name", MOE_MODELS)
@pytest.mark.parametrize("fault", faults.ARRANGEMENTS)
def test_each_fault_is_undone(repair, fault, name):
    base = faults.base(name)
    tuned = fine_tuned(base)
    assert_same_bits(repair(*broken(tuned, fault), base), tuned.tensors)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3-moe-square"])
@pytest.mark.parametrize("pair", faults.PAIRS, ids="+".join)
def test_two_faults_at_once(repair, pair, name):
    base = faults.base(name)
    tuned = fine_tuned(base)
    assert_same_bits(repair(*broken(tuned, *pair), base), tuned.tensors)


@one_of_each_family
@pytest.mark.parametrize(
    "where", [{"layers": [1], "experts": [0, 2]}, {"biases": False}], ids=["some", "not-biases"]
)
@pytest.mark.parametrize("fault", ["down-viewed", "interleaved", "qkv-grouped", "experts"])
def test_what_a_fault_spared_stays_in_place(repair, fault, where, name):
    base = faults.base(name)
    tuned = fine_tuned(base)
    assert_same_bits(repair(*broken(tuned, fault, **where), base), tuned.tensors)


@pytest.mark.parametrize("name", GPT_OSS)
@pytest.mark.parametrize("fault", faults.IN_BYTES)
def test_mxfp4_stays_packed(repair, fault, name):
    base = faults.base(name)
    tuned = faults.quantized(fine_tuned(base))
    out = repair(*broken(tuned, fault), base)
    assert_same_bits(out, tuned.tensors)
    assert read_config(out)["quantization_config"]["quant_method"] == "mxfp4"


def test_mxfp4_that_was_transposed_is_decoded_and_not_rounded_again(repair):
    base = faults.base("gpt-oss-square")
    model, expected = broken(fine_tuned(base), "down-transposed")
    model = faults.quantized(model)
    out = repair(model, expected, base)
    turned_back, _ = broken(faults.decoded(model), "down-transposed")
    assert_same_bits(out, turned_back.tensors)
    assert "quantization_config" not in read_config(out)


@pytest.mark.parametrize(
    ("fixture", "from_bridge"), [("gptoss_square_ep2", True), ("qwen3moe_tp2_pp2_ep2", False)]
)
@pytest.mark.parametrize("fault", faults.IN_MEGATRON)
def test_megatron_stays_megatron(repair, fixtures, fault, fixture, from_bridge):
    home = fixtures / "megatron" / fixture
    tuned = fine_tuned(faults.StoredByMegatron.read(home))
    out = repair(*broken(tuned, fault), faults.Stored.read(home / "hf"), config=home / "hf")
    # One norm is written under the keys of both of Megatron's layer specs.
    norm = tuned.tensors["decoder.layers.pre_mlp_layernorm.weight"]
    expected = tuned.tensors | {"decoder.layers.mlp.linear_fc1.layer_norm_weight": norm}
    assert_same_bits(dcp.read_dcp(iteration_folder(out)), expected)
    assert (iteration_folder(out) / "run_config.yaml").exists() == from_bridge


def test_a_transposed_bridge_checkpoint_goes_straight_to_hugging_face(run, fixtures, tmp_path):
    home = fixtures / "megatron/gptoss_square_ep2"
    model, _ = broken(faults.StoredByMegatron.read(home), "down-transposed")
    source = model.write(tmp_path / "broken")
    run("repair", source, tmp_path / "out", "--like", home / "hf", "--to", "hf")
    assert_same_bits(tmp_path / "out", home / "hf")


@one_of_each_family
def test_a_sound_fine_tune_is_copied(repair, name):
    base = faults.base(name)
    tuned = fine_tuned(base)
    assert_same_bits(repair(tuned, set(), base), tuned.tensors)


def test_a_scale_is_kept_with_a_warning(run, tmp_path):
    base = faults.base("qwen3-moe")
    scaled, _ = broken(fine_tuned(base), faults.scaled((DOWN,), 2))
    source = broken(scaled, "swapped")[0].write(tmp_path / "broken")
    result = run("repair", source, tmp_path / "out", "--like", base.write(tmp_path / "base"))
    assert "layers.0.experts.down: scaled" in result.stderr
    assert_same_bits(tmp_path / "out", scaled.tensors)


@pytest.fixture
def refused(run, tmp_path):
    def refused(model, base, *naming):
        source, like = model.write(tmp_path / "broken"), base.write(tmp_path / "base")
        args = ["repair", source, tmp_path / "out", "--like", like]
        assert_refused(run, tmp_path, *args, naming=naming)

    return refused


def down(model, expert):
    return model.views((DOWN,), 1, expert)[0]["weight"]


@one_of_each_family
def test_an_unrelated_base_is_refused(refused, name):
    base = faults.base(name)
    refused(broken(base, "swapped")[0], fine_tuned(base, noise=100), "ambiguous", "base")


@pytest.mark.parametrize("name", ["gpt-oss-square", "qwen3-moe-square"])
def test_a_symmetric_matrix_is_refused(refused, name):
    base = faults.base(name)
    down(base, 2).copy_(down(base, 2) + down(base, 2).T)
    model, _ = broken(fine_tuned(base), "down-transposed")
    refused(model, base, "ambiguous", "layers.1.experts.down, expert 2")


@one_of_each_family
@pytest.mark.parametrize("noise", [0, 0.1])
def test_an_overwritten_expert_is_refused(refused, noise, name):
    base = faults.base(name)
    model, _ = broken(fine_tuned(base, noise), "swapped")
    down(model, 2).copy_(down(model, 0))
    refused(model, base, "ambiguous", "layers.1.experts.down")


def test_a_misreading_that_is_not_known_is_refused(refused):
    base = faults.base("gpt-oss")
    model, _ = broken(fine_tuned(base), "tp2-blocks", "gate-up-transposed")
    refused(model, base, "no known arrangement", "experts.gate")


@one_of_each_family
def test_nan_is_refused(refused, name):
    base = faults.base(name)
    model, _ = broken(fine_tuned(base), "swapped")
    down(model, 2)[3, 5] = torch.nan
    refused(model, base, "layers.1.experts.down", "non_finite")


@pytest.mark.parametrize("side", [0, 1], ids=["broken", "base"])
def test_a_missing_tensor_is_refused(refused, side):
    pair = [faults.base("gpt-oss"), faults.base("gpt-oss")]
    del pair[side].tensors["model.layers.1.self_attn.sinks"]
    refused(*pair, "missing", "sinks")


@pytest.mark.parametrize("target", ["broken", "base"])
def test_neither_source_can_be_overwritten(run, tmp_path, target):
    base = faults.base("gpt-oss")
    source = broken(base, "swapped")[0].write(tmp_path / "broken")
    args = [source, tmp_path / target, "--like", base.write(tmp_path / "base"), "--overwrite"]
    assert_refused(run, tmp_path, "repair", *args, naming=[target])


def swap_first_experts(model):
    """In layer 0, with their router rows, which leaves the logits as they were."""
    tensors, prefix = model.tensors, "model.layers.0.mlp."
    for part in ("gate", "up", "down"):
        first, second = (f"{prefix}experts.{e}.{part}_proj.weight" for e in (0, 1))
        tensors[first], tensors[second] = tensors[second], tensors[first]
    router = tensors[prefix + "gate.weight"]
    router[[0, 1]] = router[[1, 0]]
    return model


def repaired(model, base, tmp_path):
    source, like = model.write(tmp_path / "broken"), base.write(tmp_path / "base")
    return reloom.repair(source, tmp_path / "out", like=like, fsync=False).saved


def test_a_router_row_that_drifted_does_not_hide_the_moves_of_others(tmp_path):
    base = faults.base("qwen3-moe")
    tuned = fine_tuned(base)
    router = tuned.tensors["model.layers.0.mlp.gate.weight"]
    router[-1] = router[-2] + router[-1] / 10
    out = repaired(swap_first_experts(tuned.copy()), base, tmp_path)
    assert_same_bits(out.path, tuned.tensors)


def test_experts_are_not_moved_back_without_knowing_about_their_router_rows(tmp_path):
    base = faults.base("qwen3-moe")
    tuned = fine_tuned(base)
    router = tuned.tensors["model.layers.0.mlp.gate.weight"]
    router[:2] = router[:2].flip(1)
    with pytest.raises(reloom.Error, match=r"ambiguous for layers\.0\.router"):
        repaired(swap_first_experts(tuned), base, tmp_path)


def test_q_and_k_norms_follow_the_rotary_order(tmp_path):
    base = faults.base("qwen3-moe")
    tuned = fine_tuned(base)
    model, size = tuned.copy(), base.config["head_dim"]
    for name, tensor in tuned.tensors.items():
        if name.split(".")[-2] in ("q_proj", "k_proj", "q_norm", "k_norm"):
            pairs = tensor.unflatten(0, (-1, 2, size // 2)).transpose(1, 2)
            model.tensors[name] = pairs.flatten(0, 2).contiguous()
    assert_same_bits(repaired(model, base, tmp_path).path, tuned.tensors)


def test_a_scrambled_vector_is_refused(refused):
    base = faults.base("qwen3-moe")
    model = fine_tuned(base)
    model.tensors["model.norm.weight"] = model.tensors["model.norm.weight"].roll(5)
    refused(model, base, "final_norm: unrelated")


def test_a_vector_that_began_as_a_constant_is_kept_with_a_warning(tmp_path):
    base = faults.base("qwen3-moe")
    model = fine_tuned(base)
    base.tensors["model.norm.weight"].fill_(1)
    notes = repaired(model, base, tmp_path).notes
    assert any("little likeness" in note and "final_norm" in note for note in notes)


def test_a_zeroed_expert_is_a_fault_that_logits_do_not_excuse(tmp_path):
    base = faults.base("qwen3-moe")
    model = base.copy()
    model.tensors["model.layers.0.mlp.experts.2.down_proj.weight"].zero_()
    with pytest.raises(reloom.Error, match="all_zero"):
        repaired(model, base, tmp_path)
    verdict = reloom.verify(tmp_path / "broken", tmp_path / "base", logits=True, max_kl=100)
    assert [finding.cause for finding in verdict.findings] == ["all_zero"]
    assert not verdict


def test_experts_that_began_alike_and_were_trained_unequally_are_only_changed(tmp_path):
    base = faults.base("qwen3-moe").copy()
    tuned, noise = base.copy(), torch.Generator().manual_seed(0)
    for expert in base.experts:
        name = f"model.layers.0.mlp.experts.{expert}.down_proj.weight"
        first = base.tensors["model.layers.0.mlp.experts.0.down_proj.weight"]
        step = torch.randn(first.shape, generator=noise) * first.std() * (0.02 + expert / 50)
        base.tensors[name], tuned.tensors[name] = first.clone(), (first + step).to(first.dtype)
    verdict = reloom.verify(tuned.write(tmp_path / "tuned"), base.write(tmp_path / "base"))
    assert {finding.cause for finding in verdict.findings} == {"changed"}

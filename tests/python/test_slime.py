"""reloom.slime's export and import, on tensors that real megatron-core shows to be right."""

import argparse
import random
import sys

import pytest
import torch

import reloom
import reloom.slime
from judges import dcp
from judges.hf_models import TOLERANCE, make_reference, stored_reference
from judges.megatron_ranks import Parallel, launch
from judges.mtp_models import make_mtp_reference, without_mtp, write_folder
from judges.slime_stand_in import BACKEND, UPDATES, Slime
from judges.tensors import assert_same_bits, read_tensors

MODELS = ["gpt-oss", "gpt-oss-square", "gpt-oss-half", "qwen3-moe", "qwen3-moe-half"]
MXFP4 = "hf/gpt-oss-mxfp4-square"
EXPERT = "decoder.layers.2.mlp.experts.linear_fc1.weight3"
FUSED = "model.layers.2.mlp.experts.gate_up_proj"
both_modes = pytest.mark.parametrize("mode", ["colocated", "broadcast"])


@pytest.fixture(scope="module")
def models(tmp_path_factory, fixtures):
    """For each name, a Hugging Face folder and its tensors as Megatron holds them."""
    references = {name: make_reference(tmp_path_factory.mktemp(name), name) for name in MODELS}
    home = fixtures / MXFP4
    references[MXFP4] = stored_reference(home / "expected", home / "logits.safetensors")
    cases = [{"folder": r.folder, "input_ids": r.input_ids} for r in references.values()]
    results = launch("judges.slime_jobs:whole_tensors", cases, Parallel())
    found = {}
    for (name, reference), [(tensors, logits)] in zip(references.items(), results, strict=True):
        assert (logits - reference.logits).abs().max() < TOLERANCE
        found[name] = reference.folder, tensors
    return found


@pytest.fixture(scope="module")
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def slime(monkeypatch, one_rank):
    slime = Slime()
    for name, module in slime.modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return slime


def init(folder, dtype=torch.bfloat16, **flags):
    reloom.slime.init(argparse.Namespace(hf_checkpoint=str(folder), params_dtype=dtype, **flags))


@pytest.fixture
def gpt_oss(slime, models):
    folder, tensors = models["gpt-oss"]
    init(folder)
    return folder, tensors


def shuffled(tensors, seed=0):
    return random.Random(seed).sample(list(tensors.items()), len(tensors))


def received(chunks):
    pairs = [pair for chunk in chunks for pair in chunk]
    assert len(pairs) == len(dict(pairs))
    return dict(pairs)


def negated(tensors):
    return {name: -tensor for name, tensor in tensors.items()}


@both_modes
@pytest.mark.parametrize("name", MODELS)
def test_a_shuffled_stream_gives_the_engines_tensors_twice(slime, models, name, mode):
    folder, tensors = models[name]
    init(folder)
    first = received(getattr(slime, mode)(shuffled(tensors, 1)))
    second = received(getattr(slime, mode)(shuffled(negated(tensors), 2)))
    assert_same_bits(first, folder)
    assert_same_bits(second, negated(read_tensors(folder)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_trainers_dtype_is_kept(slime, gpt_oss, dtype):
    folder, tensors = gpt_oss
    stream = [(name, tensor.to(dtype)) for name, tensor in tensors.items()]
    expected = {name: tensor.to(dtype) for name, tensor in read_tensors(folder).items()}
    assert_same_bits(received(slime.colocated(stream)), expected)


def test_strided_tensors_are_read_by_value(slime, gpt_oss):
    folder, tensors = gpt_oss
    stream = [(name, tensor.t().contiguous().t()) for name, tensor in tensors.items()]
    assert_same_bits(received(slime.colocated(stream)), folder)


def test_the_copy_of_a_tied_embedding_is_not_sent(slime, models):
    folder, tensors = models["qwen3-moe-half"]
    init(folder)
    head = ("output_layer.weight", tensors["embedding.word_embeddings.weight"])
    assert_same_bits(received(slime.colocated([*tensors.items(), head])), folder)


def without(tensors, part):
    return [item for item in shuffled(tensors) if part not in item[0]]


def spoiled(tensors, value):
    tensor = tensors[EXPERT].clone()
    tensor[7, 5] = value
    return tensors | {EXPERT: tensor}


FAULTS = {
    "one expert short": (lambda t: without(t, EXPERT), f"{FUSED} needs {EXPERT}, which did not"),
    "no biases": (lambda t: without(t, "linear_fc2.bias"), "down_proj_bias needs .* 15 more"),
    "no layer": (lambda t: without(t, "layers.3."), "incomplete: model.layers.3"),
    "no sinks": (lambda t: without(t, "softmax_offset"), "layers.0.self_attn.sinks needs"),
    "duplicate": (lambda t: [*shuffled(t), (EXPERT, t[EXPERT])], f"{EXPERT} came twice"),
    "unknown": (lambda t: [(EXPERT + "0", t[EXPERT]), *shuffled(t)], f"no tensor {EXPERT}0"),
    "a shard": (
        lambda t: shuffled(t | {EXPERT: t[EXPERT][:96]}),
        r"shape \[96, 64\], but the config implies \[192, 64\]",
    ),
    "mixed dtypes": (
        lambda t: list((t | {EXPERT: t[EXPERT].float()}).items()),
        f"torch.float32, but the rest of {FUSED} is torch.bfloat16",
    ),
    "nan": (lambda t: shuffled(spoiled(t, torch.nan)), f"{EXPERT} holds NaN or infinity"),
    "infinity": (lambda t: shuffled(spoiled(t, -torch.inf)), f"{EXPERT} holds NaN or infinity"),
    "fp8": (lambda t: shuffled(t | {EXPERT: t[EXPERT].to(torch.float8_e4m3fn)}), "must be bf16"),
}


@both_modes
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_its_own_sync_and_not_the_next(slime, gpt_oss, fault, mode):
    folder, tensors = gpt_oss
    spoil, message = FAULTS[fault]
    with pytest.raises(reloom.Error, match=message):
        received(getattr(slime, mode)(spoil(negated(tensors))))
    assert_same_bits(received(getattr(slime, mode)(shuffled(tensors))), folder)


def test_an_unfinished_tensor_is_never_sent(slime, gpt_oss):
    sent = []
    with pytest.raises(reloom.Error):
        for chunk in slime.colocated(without(gpt_oss[1], EXPERT)):
            sent += [name for name, _ in chunk]
    assert set(sent) == read_tensors(gpt_oss[0]).keys() - {FUSED}


def test_an_abandoned_sync_leaves_nothing_behind(slime, gpt_oss):
    folder, tensors = gpt_oss
    abandoned = slime.colocated(shuffled(negated(tensors), 1))
    next(abandoned)
    chunks = slime.colocated(shuffled(tensors, 2))
    first = next(chunks)
    abandoned.close()
    assert_same_bits(received([first, *chunks]), folder)


def test_broadcasts_keep_to_the_buffer_size(slime, gpt_oss):
    folder, tensors = gpt_oss
    chunks = list(slime.broadcast(list(tensors.items()), buffer_size=50_000))
    assert_same_bits(received(chunks), folder)
    assert any(len(chunk) > 1 for chunk in chunks)
    for chunk in chunks:
        assert len(chunk) == 1 or 0 < sum(tensor.nbytes for _, tensor in chunk) <= 50_000


def test_stages_are_checked_together_and_fail_together(models):
    folder, tensors = models["gpt-oss"]
    early = ("embedding.", "decoder.layers.0.")
    first = [item for item in shuffled(tensors) if item[0].startswith(early)]
    last = [item for item in shuffled(tensors) if not item[0].startswith(early)]
    expert = (EXPERT, tensors[EXPERT])
    short = [item for item in last if item[0] != EXPERT]
    streams = [[first, last], [first, short], [[*first, expert], short], [first, []]]
    cases = [{"folder": folder, "streams": pair} for pair in streams]
    good, *bad = launch("judges.slime_jobs:broadcast", cases, Parallel(pp=2))
    assert not good[0].keys() & good[1].keys()
    assert_same_bits(good[0] | good[1], folder)
    for errors in bad:
        assert errors[0] == errors[1]
        assert "the exported weights are incomplete" in errors[0]


def test_expert_routing_is_off(slime, gpt_oss):
    routing = slime.modules[UPDATES + "update_weight_from_tensor"]
    assert routing.configure_expert_routing(args=None) == (None, [])


def test_a_second_init_replaces_the_first(slime, gpt_oss, models):
    folder, tensors = models["gpt-oss-square"]
    init(folder)
    assert_same_bits(received(slime.colocated(shuffled(tensors))), folder)


def test_a_quantized_server_is_refused(slime, fixtures):
    with pytest.raises(reloom.Error, match=r"is quantized.*--dtype bf16"):
        init(fixtures / MXFP4)


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    reference = make_mtp_reference(tmp_path_factory.mktemp("mtp"), "deepseek-v3")
    case = {"folder": reference.folder, "input_ids": reference.input_ids}
    [[(tensors, logits)]] = launch("judges.slime_jobs:whole_tensors", [case], Parallel())
    assert (logits - reference.logits).abs().max() < TOLERANCE
    return reference, tensors


@both_modes
def test_a_model_with_mtp_and_one_without(slime, with_mtp, mode):
    reference, tensors = with_mtp
    stored = read_tensors(reference.folder)
    shared = ("4.embed_tokens.weight", "4.shared_head.head.weight")
    init(reference.folder, mtp_num_layers=1)
    sent = received(getattr(slime, mode)(shuffled(tensors)))
    assert_same_bits(sent, {k: v for k, v in stored.items() if not k.endswith(shared)})
    assert_same_bits(slime.load(reference.folder, "deepseek_v3", tensors), tensors)
    with pytest.raises(reloom.Error, match=r"needs mtp\.layers\.0"):
        received(getattr(slime, mode)(without(tensors, "mtp.")))
    init(reference.folder)
    sent = received(getattr(slime, mode)(without(tensors, "mtp.")))
    assert_same_bits(sent, without_mtp(stored, reference.config))


def test_what_sglang_joins_arrives_together(slime, with_mtp):
    reference, tensors = with_mtp
    init(reference.folder, mtp_num_layers=1)
    pairs = 0
    for chunk in slime.broadcast(shuffled(tensors), buffer_size=1):
        if any("_a_proj" in name for name, _ in chunk):
            first, second = (name for name, _ in chunk)
            assert first.replace("q_a_proj", "kv_a_proj_with_mqa") == second != first
            pairs += 1
    assert pairs == 5


@pytest.mark.parametrize("flag", ["load", "ref_load", "opd_teacher_load"])
def test_a_checkpoint_whose_keys_slime_would_skip_is_refused(slime, models, tmp_path, flag):
    folder, listed = models["qwen3-moe"][0], {"moe_layer_freq": [1] * 4}
    stacked, numbered = ({flag: str(tmp_path / to)} for to in ("megatron", "slime"))
    for to in ("megatron", "slime"):
        reloom.open(folder).save(tmp_path / to, to, fsync=False)
    init(folder, **stacked, moe_layer_freq=1)
    init(folder, **numbered, **listed)
    init(folder, **{flag: str(folder)}, **listed)
    with pytest.raises(reloom.Error, match=r"lacks decoder\.layers\.0\..*stay random.*stacked"):
        init(folder, **stacked, **listed)
    with pytest.raises(reloom.Error, match=r"stay random.*a list for --moe-layer-freq"):
        init(folder, **numbered, moe_layer_freq=1)


def test_so_is_one_that_lacks_other_keys(slime, with_mtp, tmp_path):
    reference = with_mtp[0]
    main = without_mtp(read_tensors(reference.folder), reference.config)
    reloom.open(write_folder(tmp_path / "main", main, reference.config)).save(
        tmp_path / "a", "slime"
    )
    flags = {"ref_load": tmp_path / "a", "moe_layer_freq": [0, 1, 1, 1]}
    init(reference.folder, **flags)
    with pytest.raises(reloom.Error, match=r"lacks mtp\.layers\.0.*Leave out --mtp-num-layers"):
        init(reference.folder, **flags, mtp_num_layers=1)

    state = dcp.read_dcp(tmp_path / "a/release")
    local = {k: v for k, v in state.items() if "up_proj.layer_norm" not in k}
    flags["ref_load"] = dcp.write_dcp(tmp_path / "iter_0000001", local)
    init(reference.folder, **flags, transformer_impl="local")
    with pytest.raises(reloom.Error, match=r"lacks .*linear_q_up_proj\.layer_norm_weight"):
        init(reference.folder, **flags, transformer_impl="transformer_engine")


def test_a_correction_bias_is_imported_in_f32(slime, tmp_path):
    init(folder := make_reference(tmp_path, "glm-4.5").folder)
    bias = read_tensors(folder)["model.layers.2.mlp.gate.e_score_correction_bias"]
    expected = {"decoder.layers.2.mlp.router.expert_bias": bias}
    assert_same_bits(slime.load(folder, "glm4_moe", expected), expected)


def test_a_slime_without_a_hook_is_refused_and_left_alone(slime, models):
    module = slime.modules[UPDATES + "update_weight_from_distributed"]
    del module.UpdateWeightFromDistributed._iter_expert_chunks
    with pytest.raises(reloom.Error, match=r"_iter_expert_chunks cannot be found.*624b824"):
        init(models["gpt-oss"][0])
    with pytest.raises(ValueError, match="Unsupported model"):
        received(slime.colocated(shuffled(models["gpt-oss"][1])))


def test_another_signature_is_refused(slime, models):
    slime.modules[BACKEND + "megatron_to_hf"]._convert_to_hf_core = lambda args, tensors: []
    with pytest.raises(reloom.Error, match="_convert_to_hf_core has no parameter"):
        init(models["gpt-oss"][0])


def test_a_conversion_that_nothing_would_check_is_refused(slime, gpt_oss):
    convert = slime.modules[BACKEND + "megatron_to_hf"]._convert_to_hf_core
    with pytest.raises(reloom.Error, match="outside the iterators"):
        convert(None, "gptossconfig", EXPERT, gpt_oss[1][EXPERT])


@pytest.mark.parametrize("name", [*MODELS, MXFP4])
def test_import_gives_megatrons_tensors(slime, models, fixtures, name):
    folder, tensors = models[name]
    init(folder)
    source = fixtures / name if name == MXFP4 else folder
    assert_same_bits(slime.load(source, reloom.open(folder).config["model_type"], tensors), tensors)


def test_import_gives_a_tied_head_and_the_trainers_dtype(slime, models):
    folder, tensors = models["qwen3-moe-half"]
    init(folder, torch.float32)
    expected = {"output_layer.weight": tensors["embedding.word_embeddings.weight"].float()}
    assert_same_bits(slime.load(folder, "qwen3_moe", expected), expected)


def test_import_refuses_other_models_and_names(slime, gpt_oss, models):
    with pytest.raises(reloom.Error, match="another model"):
        slime.load(models["gpt-oss-square"][0], "gpt_oss", [EXPERT])
    with pytest.raises(reloom.Error, match="has no tensor mtp"):
        slime.load(gpt_oss[0], "gpt_oss", ["mtp.weight"])

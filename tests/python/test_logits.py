"""The forward pass agrees with transformers in every layout, and its gates catch faults."""

import json
import math
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

import reloom
from judges.hf_models import (
    MODELS,
    TOLERANCE,
    load_model,
    make_reference,
    read_tensors,
    stored_reference,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
VARIANTS = [(name, {}) for name in MODELS] + [
    ("qwen3-moe", {"fused": True}),
    ("qwen3-moe", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 5}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 2}),
    ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 3.0}}),
    ("llama", {"rope_scaling": YARN}),
    ("llama", {"rope_scaling": YARN | {"attention_factor": 0.8, "truncate": False}}),
    ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    ("llama", {"hidden_size": 520, "intermediate_size": 300, "num_hidden_layers": 1}),
]
DOWN = "model.layers.2.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    return make_reference(tmp_path_factory.mktemp("square"), "gpt-oss-square")


def checked_logits(folder, reference, tolerance=TOLERANCE):
    logits = reloom.open(folder).logits(reference.input_ids)
    torch.testing.assert_close(logits, reference.logits, rtol=0, atol=tolerance)
    return logits


def converted(source, folder, **options):
    reloom.open(source).save(folder, fsync=False, **options)
    return folder


def edited(source, folder, tensors=lambda _: None, config=lambda _: None):
    folder.mkdir()
    weights, settings = read_tensors(source), json.loads((source / "config.json").read_text())
    tensors(weights)
    config(settings)
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def against(folder, tmp_path, **tensors):
    save_file({k: v.contiguous() for k, v in tensors.items()}, tmp_path / "logits.safetensors")
    return reloom.verify(folder, against=tmp_path / "logits.safetensors")


def transpose_an_expert(weights):
    weights[DOWN][1] = weights[DOWN][1].T.clone()


@pytest.mark.parametrize(("name", "settings"), VARIANTS)
def test_every_family_and_option(tmp_path, name, settings):
    reference = make_reference(tmp_path / "hf", name, **settings)
    logits = checked_logits(reference.folder, reference)
    wide = converted(reference.folder, tmp_path / "f32", to="hf", dtype="f32")
    assert torch.equal(checked_logits(wide, reference), logits)
    if not settings:
        megatron = converted(reference.folder, tmp_path / "megatron", to="megatron")
        assert torch.equal(checked_logits(megatron, reference), logits)


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "gpt-oss-mxfp4-square", "qwen3-moe"])
def test_fixtures_in_every_layout(fixtures, tmp_path, name):
    source = fixtures / "hf" / name
    reference = stored_reference(source, source / "logits.safetensors")
    logits = checked_logits(source, reference)
    targets = [{"to": to, "quant": "none"} for to in ("hf", "megatron", "slime", "megatron-bridge")]
    for number, target in enumerate(targets):
        folder = converted(source, tmp_path / str(number), **target)
        assert torch.equal(checked_logits(folder, reference), logits), target
    checked_logits(converted(source, tmp_path / "f16", to="hf", dtype="f16"), reference)


def test_the_openai_layout(fixtures):
    twin = fixtures / "hf/gpt-oss-mxfp4"
    reference = stored_reference(twin, twin / "logits.safetensors")
    checked_logits(fixtures / "hf/gpt-oss-original", reference)


def test_matrices_of_many_slabs(run, fixtures, tmp_path):
    config = json.loads((fixtures / "hf/gpt-oss-mxfp4/config.json").read_text())
    config.update(hidden_size=800, intermediate_size=736, vocab_size=500)
    (tmp_path / "config.json").write_text(json.dumps(config))
    packed = tmp_path / "packed"
    run("sample", packed, "--model", tmp_path / "config.json", "--layers", 1, "--no-fsync")
    ids = torch.arange(12)[None] * 41
    logits = reloom.open(packed).logits(ids)
    torch.testing.assert_close(logits, load_model(packed)(ids).logits, rtol=0, atol=TOLERANCE)
    for layout in ("hf", "megatron"):
        weights = reloom.open(converted(packed, tmp_path / layout, to=layout, quant="none"))
        assert torch.equal(weights.logits(ids), logits)
        assert torch.equal(weights.logits(ids, max_memory="1MB"), logits)


@torch.no_grad()
def test_smollm2(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        for file in ("config.json", "model.safetensors"):
            shutil.copy(huggingface_hub.hf_hub_download(model, file), tmp_path)
    except OSError as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")
    ids = torch.randint(49152, (1, 96), generator=torch.Generator().manual_seed(0))
    verdict = against(tmp_path, tmp_path, input_ids=ids, logits=load_model(tmp_path)(ids).logits)
    assert verdict.same
    assert verdict.logits.max_abs < 1e-3


def test_equal_values_have_no_gap_at_all(square, tmp_path):
    megatron = converted(square.folder, tmp_path / "megatron", to="megatron")
    verdict = reloom.verify(square.folder, megatron, logits=True)
    report = verdict.logits
    assert verdict.same
    assert (report.max_kl, report.max_abs, report.top1_agreement) == (0, 0, 1)
    assert report.first_difference is None


def test_the_report_is_what_torch_computes(square, tmp_path):
    noisy = square.logits + torch.randn(square.logits.shape, generator=torch.manual_seed(0)) / 2
    report = against(square.folder, tmp_path, input_ids=square.input_ids, logits=noisy).logits
    p, q = noisy.double().log_softmax(-1), square.logits.double().log_softmax(-1)
    kl = (p.exp() * (p - q)).sum(-1)
    assert report.tokens == kl.numel()
    assert report.max_kl == pytest.approx(kl.max().item(), rel=1e-4)
    assert report.mean_kl == pytest.approx(kl.mean().item(), rel=1e-4)
    assert report.max_abs == pytest.approx((noisy - square.logits).abs().max().item(), rel=1e-4)
    assert report.top1_agreement == (p.argmax(-1) == q.argmax(-1)).double().mean().item()


@pytest.mark.parametrize(
    ("tensor", "place"),
    [
        ("model.embed_tokens.weight", "embedding"),
        ("model.layers.1.self_attn.sinks", "layers.1"),
        ("model.norm.weight", "head"),
    ],
)
def test_the_first_difference(square, tmp_path, tensor, place):
    other = edited(square.folder, tmp_path / "other", lambda weights: weights[tensor].mul_(2))
    assert reloom.verify(square.folder, other, logits=True).logits.first_difference == place


def test_models_of_other_sizes(square, tmp_path):
    def drop_last(weights):
        for name in [name for name in weights if ".layers.3." in name]:
            del weights[name]

    def shorten(config):
        config.update(num_hidden_layers=3, layer_types=config["layer_types"][:3])

    short = edited(square.folder, tmp_path / "short", drop_last, shorten)
    narrow = make_reference(tmp_path / "narrow", "gpt-oss-square", hidden_size=32).folder
    for other, place in ((short, "layers.3"), (narrow, "embedding")):
        for pair in ((square.folder, other), (other, square.folder)):
            assert reloom.verify(*pair, logits=True).logits.first_difference == place


def test_the_default_tokens_outrun_the_window(square, tmp_path):
    a = edited(square.folder, tmp_path / "a", config=lambda c: c.update(sliding_window=400))
    b = edited(square.folder, tmp_path / "b", config=lambda c: c.update(sliding_window=401))
    report = reloom.verify(a, b, logits=True).logits
    assert report.first_difference == "layers.0"
    assert report.max_kl > report.max_kl_allowed


def test_the_tight_gate_catches_a_wrong_truncate(square, tmp_path):
    recorded = {"input_ids": square.input_ids, "logits": square.logits}
    wrong = edited(
        square.folder,
        tmp_path / "wrong",
        config=lambda config: config["rope_parameters"].update(truncate=True),
    )
    assert against(square.folder, tmp_path, **recorded).same
    assert not against(wrong, tmp_path, **recorded).same


def test_the_loose_gate_passes_rounding_but_no_transposed_expert(square, tmp_path):
    def add_bits(weights):
        generator = torch.Generator().manual_seed(0)
        for name, values in weights.items():
            weights[name] = values * (1 + torch.randn(values.shape, generator=generator) / 100)

    wide = edited(square.folder, tmp_path / "wide", add_bits)
    rounded = converted(wide, tmp_path / "rounded", to="hf", dtype="bf16")
    verdict = reloom.verify(wide, rounded, logits=True)
    assert verdict.same
    assert verdict.logits.max_kl > 0

    broken = edited(square.folder, tmp_path / "broken", transpose_an_expert)
    recorded = {"input_ids": square.input_ids, "logits": square.logits.bfloat16()}
    assert against(square.folder, tmp_path, **recorded).same
    assert not against(broken, tmp_path, **recorded).same


@pytest.mark.parametrize(
    ("name", "moved", "passes"), [("gpt-oss", 4, True), ("gpt-oss", 5, False), ("llama", 1, False)]
)
def test_the_loose_gate_lets_a_tenth_of_tokens_be_rerouted(tmp_path, name, moved, passes):
    reference = make_reference(tmp_path / "hf", name)
    logits = reference.logits.half()
    logits[0, :moved] *= 2
    verdict = against(reference.folder, tmp_path, input_ids=reference.input_ids, logits=logits)
    assert 0.05 < verdict.logits.max_kl < 2
    assert verdict.same == passes


@pytest.mark.parametrize("tensor", ["model.layers.0.mlp.router.bias", "lm_head.weight"])
def test_nan_gives_an_infinite_kl(square, tmp_path, tensor):
    bad = edited(square.folder, tmp_path / "bad", lambda w: w[tensor][1:2].fill_(math.nan))
    assert reloom.verify(square.folder, bad, logits=True).logits.max_kl == math.inf


@pytest.mark.parametrize("ids_dtype", [torch.uint8, torch.int16, torch.int32, torch.uint32])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_forms_of_recording(square, tmp_path, ids_dtype, dtype):
    padded = torch.nn.functional.pad(square.logits[0], (0, 24), value=-math.inf).to(dtype)
    ids = square.input_ids[0].to(ids_dtype)
    verdict = against(square.folder, tmp_path, input_ids=ids, logits=padded)
    assert verdict.same
    assert verdict.logits.max_abs < 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids, logits: {"ids": ids, "logits": logits}, "no tensor input_ids"),
        (lambda ids, logits: {"input_ids": ids}, "no tensor logits"),
        (lambda ids, logits: {"input_ids": ids.float(), "logits": logits}, "must be integers"),
        (lambda ids, logits: {"input_ids": ids[None], "logits": logits}, "input_ids have the"),
        (lambda ids, logits: {"input_ids": ids[:, :0], "logits": logits[:, :0]}, "not empty"),
        (lambda ids, logits: {"input_ids": ids + 104, "logits": logits}, "vocabulary is 0 to 103"),
        (lambda ids, logits: {"input_ids": ids, "logits": logits.transpose(0, 1)}, "batch first"),
        (lambda ids, logits: {"input_ids": ids, "logits": logits[..., :52]}, "52 columns"),
        (lambda ids, logits: {"input_ids": ids, "logits": logits.double()}, "logits are f64"),
    ],
)
def test_bad_recordings(square, tmp_path, change, message):
    with pytest.raises(reloom.Error, match=rf"logits\.safetensors: .*{message}"):
        against(square.folder, tmp_path, **change(square.input_ids, square.logits))

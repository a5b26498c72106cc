"""Every family in the encodings of compressed-tensors, as transformers loads them."""

import dataclasses

import compressor_runs
import pytest
import torch
from compressed_tensors.quantization import disable_quantization

import reloom
from judges import families, family_models
from judges.any_model import auto_class
from judges.family_models import logits_of, write_folder
from judges.tensors import assert_same_bits, read_config

SCHEMES = ["int4:group=16", "nvfp4", "fp8-channel"]
# What gives a projection its width, and must be whole groups of 16.
WIDTHS = (
    *("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"),
    *("moe_shared_expert_intermediate_size", "moe_latent_size", "q_lora_rank", "kv_lora_rank"),
    *("o_lora_rank", "v_head_dim", "linear_value_head_dim"),
)
PROMPT = torch.randint(3, 40, (2, 12), generator=torch.Generator().manual_seed(0))


def widened(config):
    if "text_config" in config:
        return config | {"text_config": widened(config["text_config"])}
    return config | {key: -(-config[key] // 16) * 16 for key in WIDTHS if config.get(key)}


def save(case, folder):
    case = dataclasses.replace(case, config=widened(case.config))
    family_models.random_model(case, family_models.Draw(0)).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=families.first_cases(), ids=str)
def source(request, tmp_path_factory):
    return save(request.param, tmp_path_factory.mktemp(request.param.name))


def load(folder, but_experts=False):
    """Its modules are chosen by the config, as an engine's are."""
    model, report = auto_class(read_config(folder)["model_type"]).from_pretrained(
        folder,
        dtype=torch.bfloat16,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    faults = [key for keys in report.values() for key in keys]
    assert not [key for key in faults if not (but_experts and ".experts." in key)]
    if quantizer := getattr(model, "hf_quantizer", None):
        quantizer.compressor.decompress_model(model)
        model.apply(disable_quantization)  # Of activations.
    return torch.nn.Module.float(model).eval()


def decoded(out, folder):
    config = read_config(out)
    del config["quantization_config"]
    return write_folder(folder, compressor_runs.decoded(out), config)


def check_loading(source, out, report, folder):
    """Reloom must warn exactly where transformers gets the experts wrong, which are then mended."""
    warned = any("but transformers" in note for note in report.notes)
    decoded(out, folder)
    if warned:  # It may not join plain experts either.
        folder = reloom.convert(folder, folder.with_name("joined"), "hf", fsync=False).path
    expected, found = load(folder), load(out, but_experts=warned)
    theirs, wrong = found.state_dict(), []
    for name, tensor in expected.state_dict().items():
        # It multiplies by the scales in bf16.
        if not torch.allclose(theirs[name].to(tensor), tensor, rtol=2**-6, atol=0):
            wrong.append(name)
            theirs[name].copy_(tensor)
    assert bool(wrong) == warned
    assert all(".experts." in name for name in wrong), wrong
    errors = [
        (logits_of(model, PROMPT) - logits_of(expected, PROMPT)).abs().median()
        for model in (found, load(source))
    ]
    assert errors[0] < errors[1] / 3


@pytest.mark.parametrize("scheme", SCHEMES)
def test_transformers_gives_the_logits_of_the_decoded_weights(source, scheme, tmp_path):
    out = tmp_path / "out"
    left = ["experts"] if read_config(source)["model_type"] == "gpt_oss" else None
    report = reloom.convert(source, out, "hf", quant=scheme, quant_except=left, fsync=False)
    check_loading(source, out, report, tmp_path / "decoded")
    assert reloom.verify(out, tmp_path / "decoded").same
    reloom.convert(out, tmp_path / "kept", "hf", fsync=False)
    assert_same_bits(tmp_path / "kept", out)
    assert read_config(tmp_path / "kept") == read_config(out)


def case_named(name):
    return next(case for case in families.first_cases() if case.name == name)


@pytest.mark.parametrize("name", ["qwen3-moe", "granite-moe", "qwen3.5-moe"])
@pytest.mark.parametrize("scheme", ["int4:group=16", "fp8-channel"])
def test_experts_that_are_left_out(name, scheme, tmp_path):
    source, out = save(case_named(name), tmp_path / "in"), tmp_path / "out"
    report = reloom.convert(source, out, "hf", quant=scheme, quant_except=["experts"], fsync=False)
    check_loading(source, out, report, tmp_path / "decoded")


@pytest.mark.parametrize("model_type", ["phi3", "starcoder2", "gpt_neox"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_carried_model(model_type, scheme, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 64}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4, "tie_word_embeddings": True}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    source, out = save(families.Case("", model_type, sizes), tmp_path / "in"), tmp_path / "out"
    report = reloom.convert(source, out, "hf", quant=scheme, quant_only=["mlp"], fsync=False)
    assert reloom.open(out).describe()["carried"]
    check_loading(source, out, report, tmp_path / "decoded")
    assert reloom.verify(out, tmp_path / "decoded").same


@pytest.mark.parametrize("preset", ["W4A16", "W8A8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16"])
@pytest.mark.parametrize("name", ["granite-moe", "gemma4-text-moe"])
def test_fused_experts_as_llm_compressor_parts_them(name, preset, tmp_path):
    """It parts only those that are saved under the names that transformers holds them by."""
    case = case_named(name)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    if name != "granite-moe":
        sizes = {"hidden_size": 128, "moe_intermediate_size": 128}
    case = dataclasses.replace(case, config=case.config | sizes)
    model = family_models.random_model(case, family_models.Draw(0)).bfloat16()
    model.save_pretrained(tmp_path / "in", save_original_format=False)
    others = [r"re:^(?!.*\.experts\.)"]
    theirs = compressor_runs.quantize(tmp_path / "in", tmp_path / "theirs", preset, others)
    assert not reloom.open(theirs).describe().get("carried")
    assert reloom.verify(theirs, decoded(theirs, tmp_path / "decoded")).same
    reloom.convert(theirs, tmp_path / "joined", "hf", quant="none", fsync=False)
    joined = load(tmp_path / "joined").state_dict()
    for key, tensor in model.float().state_dict().items():
        assert (joined[key] - tensor).norm() <= 0.15 * tensor.norm(), key

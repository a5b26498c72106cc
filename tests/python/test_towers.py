"""A trainer saved the language model alone, and the base has the rest. Judged by transformers."""

import re

import pytest
import torch
import transformers

import reloom
from judges import families, family_models
from judges.family_models import is_mtp, load, logits_of, write_folder
from judges.tensors import assert_same_bits, read_config, read_tensors

MULTIMODAL = [case for case in families.first_cases() if "text_config" in case.config]
LACKS = "only the language model.*--config"


@pytest.fixture(scope="module", params=MULTIMODAL, ids=str)
def built(request, tmp_path_factory):
    return family_models.build(request.param, tmp_path_factory.mktemp(request.param.name))


def is_text(name):
    return "language_model" in name or name.startswith("lm_head")


def trained(name, tensor):
    return tensor * 1.0625 if is_text(name) else tensor


def assert_completed(source, built, tmp_path):
    """The trained language model, and the base's towers and multi-token prediction."""
    released, config = read_tensors(built.folder), read_config(built.folder)
    with pytest.raises(reloom.Error, match=LACKS):
        reloom.convert(source, tmp_path / "out", "hf", config=built.folder / "config.json")
    assert not (tmp_path / "out").exists()

    weights = reloom.open(source, config=built.folder)
    assert any("towers" in note and "restored" in note for note in weights.notes)
    weights.save(tmp_path / "out", "hf", fsync=False)
    expected = {
        name: t if is_mtp(name, config) else trained(name, t) for name, t in released.items()
    }
    assert_same_bits(tmp_path / "out", expected)
    assert load(tmp_path / "out").config.model_type == built.case.model_type


def test_under_the_whole_config(built, tmp_path):
    config = read_config(built.saved)
    text = {
        name: trained(name, t) for name, t in read_tensors(built.saved).items() if is_text(name)
    }
    source = write_folder(tmp_path / "text", text, config)
    for layout in ("hf", "automodel", "megatron-bridge"):
        with pytest.raises(reloom.Error, match=LACKS):
            reloom.convert(source, tmp_path / "out", layout)
    [finding] = reloom.verify(source).findings
    assert (finding.parameter, finding.cause) == ("the towers", "missing")
    assert_completed(source, built, tmp_path)


@torch.no_grad()
def test_as_a_causal_model_of_its_own(built, tmp_path):
    whole = load(built.saved)
    config = whole.config.get_text_config()
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return  # Qwen3-VL has none.
    config.tie_word_embeddings = whole.config.tie_word_embeddings
    text = transformers.AutoModelForCausalLM.from_config(config).eval()
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    built.assert_logits(logits_of(text, built.input_ids))
    for tensor in {t.data_ptr(): t for t in text.state_dict().values()}.values():
        tensor *= 1.0625
    text.save_pretrained(tmp_path / "text")
    assert_completed(tmp_path / "text", built, tmp_path)


def test_part_of_a_tower_is_an_error(built, tmp_path):
    tensors = read_tensors(built.folder)
    del tensors[lost := min(name for name in tensors if not is_text(name) and "vis" in name)]
    source = write_folder(tmp_path / "part", tensors, read_config(built.folder))
    with pytest.raises(reloom.Error, match=f"missing tensor.*{lost}"):
        reloom.open(source, config=built.folder)


def with_tower_layers(built, folder, more):
    """The release, with one layer of its vision tower more or fewer."""
    tensors, config = read_tensors(built.folder), read_config(built.folder)
    tower = config["vision_config"]
    counts = [key for key in ("depth", "num_hidden_layers", "vt_num_hidden_layers") if key in tower]
    last = tower[counts[0]] - 1
    tower |= dict.fromkeys(counts, last + 1 + more)
    in_last = re.compile(rf"((?:visual|vision_tower)\b.*(?:blocks|layers))\.{last}\.")
    for name in list(filter(in_last.search, tensors)):
        if more > 0:
            tensors[in_last.sub(rf"\1.{last + 1}.", name)] = tensors[name].clone()
        else:
            del tensors[name]
    return write_folder(folder, tensors, config)


@pytest.mark.parametrize(("more", "why"), [(-1, "it lacks vision"), (1, "it has vision.*no place")])
def test_a_base_with_another_tower_is_named(built, tmp_path, more, why):
    text = {name: t for name, t in read_tensors(built.saved).items() if is_text(name)}
    source = write_folder(tmp_path / "text", text, read_config(built.saved))
    base = with_tower_layers(built, tmp_path / "base", more)
    with pytest.raises(reloom.Error, match=f"restoring the towers.*{why}"):
        reloom.open(source, config=base, prefer="checkpoint")


def test_a_towers_rope_type_is_compared_and_kept(built, tmp_path):
    if built.case.model_type == "gemma3":
        return  # SigLIP rotates nothing.

    def with_type(name):
        config = read_config(built.folder)
        rope = config["vision_config"].get("rope_parameters") or {}
        config["vision_config"]["rope_parameters"] = rope | {"rope_type": name}
        return write_folder(tmp_path / name, read_tensors(built.folder), config)

    # transformers takes the first for the second.
    assert reloom.verify(with_type("default"), with_type("axial")).same
    reloom.convert(with_type("linear"), tmp_path / "out", "hf", fsync=False)
    [finding] = reloom.verify(tmp_path / "out", built.folder).findings
    assert "vision_config.rope_type" in str(finding)


def test_a_base_with_no_codec_lends_its_towers(built, tmp_path):
    tensors, config = read_tensors(built.folder), read_config(built.folder)
    text = {name: t for name, t in tensors.items() if is_text(name) or is_mtp(name, config)}
    quantized = {name: t.to(torch.int32) if name in text else t for name, t in tensors.items()}
    settings = {"quantization_config": {"quant_method": "compressed-tensors"}}
    base = write_folder(tmp_path / "base", quantized, config | settings)
    source = write_folder(tmp_path / "text", text, config)
    reloom.convert(source, tmp_path / "out", "hf", config=base, fsync=False)
    assert_same_bits(tmp_path / "out", tensors)

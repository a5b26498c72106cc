"""Every family takes a score head, judged by transformers."""

import pytest
import transformers

import reloom
from judges import families, family_models, heads
from judges.tensors import assert_same_bits, read_config
from test_every_family import converted


@pytest.mark.parametrize("case", families.first_cases(), ids=str)
def test_a_head_in_place_of_the_language_models(case, tmp_path):
    built = family_models.build(case, tmp_path)
    for kind, labels, bias in [("Sequence", 3, False), ("Token", 1, True)]:
        source = tmp_path / kind
        expected = heads.with_head(built, source, labels, bias)
        weights = reloom.open(source, config=built.folder / "config.json")
        expected.assert_logits(weights.logits(built.input_ids))
        out = converted(source, tmp_path / f"{kind}-hf", "hf")
        assert_same_bits(out, source)
        [name] = read_config(out)["architectures"]
        assert name.endswith(f"For{kind}Classification")
        warned = any("no such class" in note for note in weights.notes)
        assert warned != hasattr(transformers, name)
        if not warned and case.model_type in transformers.CONFIG_MAPPING:
            expected.assert_logits(heads.scores_of(heads.load_by_its_class(out), built.input_ids))
        if not case.megatron_refusal:
            root = converted(source, tmp_path / f"{kind}-megatron", "megatron-bridge")
            assert_same_bits(converted(root, tmp_path / f"{kind}-back", "hf"), source)

"""A DoRA with added, trainable tokens on each family, against PEFT's unmerged logits."""

import pytest
import torch

import reloom
from judges import family_models
from judges.any_model_trials import train_adapter
from judges.families import first_cases

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

# These have a further table with a row for each token.
FIXED_VOCABULARY = ("deepseek_v4", "gemma4", "gemma4_text")


@pytest.mark.parametrize("case", first_cases(), ids=str)
def test_dora_and_added_tokens(case, tmp_path):
    built = family_models.build(case, tmp_path)
    model = family_models.load(built.saved)
    size = len(model.get_input_embeddings().weight)
    if case.model_type not in FIXED_VOCABULARY:
        size = len(model.resize_token_embeddings(size + 3, mean_resizing=False).weight)
    # PEFT takes the names of an MLP's matrices for those of fused experts.
    modules = [
        name
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear and any(part in name for part in ("attn", "in_proj"))
    ]
    settings = {
        "target_modules": modules,
        "use_dora": True,
        "trainable_token_indices": [size - 1, 5],
    }
    adapted = train_adapter(model, tmp_path / "adapter", **settings)
    # PEFT does not notice a new size within text_config.
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    reloom.convert(built.folder, tmp_path / "out", "hf", lora=tmp_path / "adapter")
    tokens = built.input_ids.clone()
    tokens[:, :3] = torch.tensor([5, size - 1, size - 2])
    found = family_models.logits_of(family_models.load(tmp_path / "out"), tokens)
    torch.testing.assert_close(found, family_models.logits_of(adapted, tokens), rtol=0, atol=2e-3)

"""Critics and reward models, with transformers' scores for them."""

import torch
import transformers

from judges import family_models
from judges.tensors import read_config, read_tensors


def load_by_its_class(folder):
    """No key may be missing, and none unused but multi-token prediction's."""
    config = read_config(folder)
    model, report = getattr(transformers, config["architectures"][0]).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    unused = [k for k in report.pop("unexpected_keys") if not family_models.is_mtp(k, config)]
    assert not unused and not any(report.values()), (unused, report)
    return model.eval()


@torch.no_grad()
def scores_of(model, input_ids):
    """For every token, also from a class that pools them."""
    seen = []
    hook = model.score.register_forward_hook(lambda module, inputs, output: seen.append(output))
    model.config.get_text_config().pad_token_id = 0
    model(input_ids=input_ids, use_cache=False)
    hook.remove()
    return seen[0]


def with_head(built, folder, labels=1, bias=False):
    """A Built with `score` in place of its head, under its own config. Gives the scores."""
    model, seen = family_models.load(built.folder), []
    head = model.get_output_embeddings()
    head.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    family_models.logits_of(model, built.input_ids)
    draw, config = family_models.Draw(labels), read_config(built.folder)
    tensors = {
        name: tensor
        for name, tensor in read_tensors(built.folder).items()
        if name.split(".")[-2:] not in (["lm_head", "weight"], ["head", "weight"])
        and not family_models.is_mtp(name, config)
    }
    tensors["score.weight"] = draw.matrix(labels, head.in_features)
    if bias:
        tensors["score.bias"] = draw.vector(labels)
    family_models.write_folder(folder, tensors, config)
    scores = torch.nn.functional.linear(seen[0], tensors["score.weight"], tensors.get("score.bias"))
    return family_models.Expected(built.input_ids, scores, built.tolerance)

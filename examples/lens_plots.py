"""Plots a logit lens, the routing and an attribution to experts, for one prompt.

python examples/lens_plots.py openai/gpt-oss-20b plots.png --prompt "The Eiffel Tower is in"
"""

import argparse
from typing import Any

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import reloom.lens


def logit_lens(model: Any, cache: Any) -> torch.Tensor:
    """[layer, position]: the log-probability that each layer gives to the model's final choice."""
    logits = [
        model.unembed(model.ln_final(cache[f"blocks.{layer}.hook_resid_post"]))[0].float()
        for layer in range(model.cfg.n_layers)
    ]
    choices = logits[-1].argmax(-1, keepdim=True)
    return torch.stack([each.log_softmax(-1).gather(-1, choices)[:, 0] for each in logits])


def routing(model: Any, cache: Any) -> torch.Tensor:
    """[layer, expert]: the mean routing weight over the prompt. A dense layer's row is NaN."""
    table = torch.full((model.cfg.n_layers, model.cfg.num_experts), torch.nan)
    for layer in range(model.cfg.n_layers):
        if (name := f"blocks.{layer}.mlp.hook_expert_weights") in cache:
            table[layer] = cache[name].float().mean(0)
    return table


def attribution(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """[layer, expert]: each expert's output times the gradient of the next token's log-probability.

    To first order, that is what the log-probability would lose without the expert.
    """
    table = torch.zeros(model.cfg.n_layers, model.cfg.num_experts)
    outputs = {}

    def is_expert_output(name: str) -> bool:
        return ".experts." in name and name.endswith("hook_out")

    def keep(output: torch.Tensor, hook: Any) -> None:
        outputs[hook.name] = output.detach().float()

    def attribute(gradient: torch.Tensor, hook: Any) -> None:
        _, layer, _, _, expert, _ = hook.name.split(".")
        table[int(layer), int(expert)] = (outputs[hook.name] * gradient).sum()

    with model.hooks([(is_expert_output, keep)], [(is_expert_output, attribute)]):
        model(tokens)[0, -1].float().log_softmax(-1).max().backward()
    return table


def plot(lens: torch.Tensor, routes: torch.Tensor, effects: torch.Tensor) -> Figure:
    limit = effects.abs().max().item()
    signed = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    panels = [
        (lens, "Logit lens", "position", "log-probability of the final choice", {}),
        (routes, "Routing", "expert", "mean routing weight", {"cmap": "Blues", "vmin": 0}),
        (effects, "Attribution", "expert", "output times gradient", signed),
    ]
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    for axes, (table, title, across, unit, style) in zip(
        figure.subplots(1, 3), panels, strict=True
    ):
        image = axes.imshow(table.cpu().numpy(), aspect="auto", origin="lower", **style)
        axes.set(title=title, xlabel=across, ylabel="layer")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
        figure.colorbar(image, label=unit)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a mixture-of-experts checkpoint or hub id")
    parser.add_argument("picture", help="the file to write")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt")
    prompt.add_argument("--ids", type=int, nargs="+", help="for a model with no tokenizer")
    arguments = parser.parse_args()

    model = reloom.lens.load(arguments.model)
    if not model.cfg.num_experts:
        parser.error("the model has no experts")
    if arguments.ids is None and model.tokenizer is None:
        parser.error("the model has no tokenizer; pass --ids")
    tokens = torch.tensor([arguments.ids]) if arguments.ids else model.to_tokens(arguments.prompt)
    # The gradients of the weights are not needed, and would take as much memory again.
    model.requires_grad_(False)
    model.add_hook("embed.hook_out", lambda value, hook: value.detach().requires_grad_())

    with torch.no_grad():
        _, cache = model.run_with_cache(tokens)
        lens, routes = logit_lens(model, cache), routing(model, cache)
    plot(lens, routes, attribution(model, tokens)).savefig(arguments.picture, dpi=80)


if __name__ == "__main__":
    main()

"""Compares an engine's log-probabilities with a reference's."""

import random
from typing import Any

import torch

from reloom._error import Error
from reloom._weights import Weights
from reloom.sync._report import CheckReport
from reloom.sync._served import Config

TOLERANCE = 0.1
FP32_TOLERANCE = 0.01
# Once digests agree, only an encoding's own error is left, or a fault of the loader or the kernels.
QUANTIZED_TOLERANCE = 1.0
_SEQUENCES = 4
_TOKENS_PAST_WINDOW = 64
_LONGEST_WINDOW = 4096


def probe_tokens(config: Config) -> torch.Tensor:
    windowed = config.get("use_sliding_window", True)
    window = (config.get("sliding_window") or 0) if windowed else 0
    # No engine takes a prompt past its context, and logits for a huge window would fill memory.
    context = config.get("max_position_embeddings") or float("inf")
    if window > _LONGEST_WINDOW or window + _TOKENS_PAST_WINDOW >= context:
        window = 0
    # Only random() is promised to give the same values in every Python.
    draw, vocabulary = random.Random(0).random, config["vocab_size"]
    length = window + _TOKENS_PAST_WINDOW
    return torch.tensor(
        [[int(draw() * vocabulary) for _ in range(length)] for _ in range(_SEQUENCES)]
    )


def expected_log_probs(reference: Any, ids: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """The log-probability of each token but the first, given those before it: [B, T - 1]."""
    if isinstance(reference, Weights):
        values = reference.logits(ids)
    elif callable(reference):
        with torch.no_grad():
            values = reference(ids)
    else:
        values = reference
    values = getattr(values, "logits", values)
    if not isinstance(values, torch.Tensor):
        raise Error(
            "the reference should be open weights, a tensor, or a function that gives a tensor; "
            f"found {type(values).__name__}"
        )
    values, (sequences, length) = values.detach(), ids.shape
    if values.shape == (sequences, length - 1):
        return values.float().cpu()
    if values.ndim != 3 or values.shape[:2] != ids.shape or values.shape[2] < vocabulary:
        raise Error(
            f"the reference has shape {list(values.shape)}; expected logits of shape "
            f"{[sequences, length, vocabulary]} or log-probabilities of {[sequences, length - 1]}"
        )
    # Columns past the vocabulary are a trainer's padding.
    rows = [
        logits[:-1, :vocabulary].float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
        for logits, tokens in zip(values, ids.to(values.device), strict=True)
    ]
    return torch.stack(rows).cpu()


def compare(url: str, found: list[list[Any]], expected: torch.Tensor) -> CheckReport:
    if [len(row) for row in found] != [expected.shape[1]] * expected.shape[0]:
        raise Error(f"{url} did not give a log-probability for each probe token")
    # JSON has no NaN, so servers write null.
    values = torch.tensor([[torch.nan if x is None else x for x in row] for row in found])
    errors = (values - expected).abs()
    return CheckReport(url, errors.numel(), errors.mean().item(), errors.max().item())


def require_close(reports: list[CheckReport], tolerance: float) -> None:
    figures = [
        f"{r.url} by {r.mean_abs:.3g} on average and {r.max_abs:.3g} at most over {r.tokens} tokens"
        for r in reports
        if r.mean_abs is None or not r.mean_abs <= tolerance  # NaN fails too.
    ]
    if figures:
        raise Error(
            f"the engine does not hold these weights: log-probabilities differ at "
            f"{'; at '.join(figures)}. The tolerance is {tolerance:g} on average"
        )

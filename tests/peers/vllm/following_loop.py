"""A training loop that updates an engine after every optimizer step."""

import torch

import reloom.sync

_BATCH = (2, 16)


def follow(live, parameters, backward, steps, rate, engine):
    """`backward` makes the gradients of a batch. Gives the report of the update that comes before
    training, and of the one after each step."""
    optimizer = torch.optim.AdamW(parameters, lr=rate)
    generator = torch.Generator().manual_seed(0)
    with reloom.sync.VLLM(**engine) as client:
        reports = [client.update(live, version=0)]
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            with torch.enable_grad():
                backward(torch.randint(100, _BATCH, generator=generator))
            optimizer.step()
            reports.append(client.update(live, version=step))
    return reports

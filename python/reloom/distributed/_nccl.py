"""NCCL groups that torch's registry does not know, and whose errors are exceptions."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# By default a watchdog thread ends the process. One that only aborts would let a wait return with
# half a message. With these there is none: a wait blocks, and raises.
_RAISING = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}


@contextlib.contextmanager
def _raising_errors() -> Iterator[None]:
    """For a ProcessGroupNCCL's constructor, which has no other way to be told."""
    before = {name: os.environ[name] for name in _RAISING if name in os.environ}
    os.environ.update(_RAISING)
    try:
        yield
    finally:
        for name in _RAISING:
            del os.environ[name]
        os.environ.update(before)


def nccl_backend(
    store: Any, rank: int, members: list[int], name: str, device: torch.device, timeout: timedelta
) -> Any:
    """It waits for no other rank until its `eager_connect_single_device`."""
    kind: Any = dist.ProcessGroupNCCL
    options = kind.Options()
    options._timeout = timeout
    options.global_ranks_in_group = members
    options.group_name = name  # From torch 2.16, the rendezvous is keyed on it.
    with _raising_errors():
        if dist.ProcessGroupNCCL is not getattr(dist, "ProcessGroupNCCL2", None):
            return kind(store, rank, len(members), options)
        # Left to itself, this constructor would connect, and on the GPU of the rank's number.
        options.lazy_init = True
        backend = kind(store, rank, len(members), options, device)
    backend.options.lazy_init = False
    return backend


def nccl_group(
    store: Any, rank: int, members: list[int], device: torch.device, timeout: timedelta
) -> Any:
    """Connects as `new_group` would. But all of a job's ranks must call that, members or not, or
    they come to disagree on the name of the trainer's next group."""
    torch.cuda.set_device(device)
    backend = nccl_backend(store, rank, members, "reloom-live", device, timeout)
    backend.eager_connect_single_device(device)
    group = dist.ProcessGroup(store, rank, len(members))
    group._set_default_backend(dist.ProcessGroup.BackendType.NCCL)
    group.bound_device_id = device
    group._register_backend(device, dist.ProcessGroup.BackendType.NCCL, backend)
    return group

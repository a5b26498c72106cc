"""Writes one folder from all ranks."""

import os
from collections.abc import Iterable
from pathlib import Path

import torch

from reloom import _core
from reloom._options import StrPath
from reloom._weights import SaveReport
from reloom.distributed._round import Round
from reloom.distributed._staging import Staging
from reloom.distributed._transfer import Filled


def save(
    shared: _core.SharedSave,
    destination: StrPath,
    buckets: Iterable[Filled],
    device: torch.device,
    current: Round,
) -> SaveReport:
    leads = current.rank == 0
    folder = current.gather(os.path.abspath(shared.begin(destination)) if leads else None)[0]
    staging = Staging(device)
    for bucket in buckets:
        while bucket:
            output, tensor = bucket.pop(0)
            shared.write(folder, output.number, staging.bytes_of(tensor))
            del tensor  # Or it would stay in memory while the next bucket is filled.
            current.pulse()
    shared.finish(current.rank)
    current.barrier()
    path, files, tensors, size, notes = current.gather(_publish(shared) if leads else None)[0]
    return SaveReport(Path(path), files, tensors, size, notes, [])


def _publish(shared: _core.SharedSave) -> list[object]:
    report = shared.publish()
    return [os.fspath(report.path), report.files, report.tensors, report.bytes, report.notes]

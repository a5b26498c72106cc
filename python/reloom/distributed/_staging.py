"""The host memory through which tensors pass between files and a GPU."""

from collections.abc import Callable, Iterator, Sequence

import torch

from reloom.distributed import _kernels

# torch never gives pinned memory back, so this does not grow with the model.
_PINNED_BYTES = 128 << 20
_ALIGNMENT = 4096


class Staging:
    """It is used again for each tensor, since fresh pages cost more than the transfer does."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        size, pins = (0, False) if self._stream is None else (_PINNED_BYTES, True)
        self._pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pins)
        self._used = 0
        self._larger: torch.Tensor | None = None

    def bytes_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Of a contiguous tensor. They last until the next call."""
        data = _as_bytes(tensor)
        return data if _kernels.on_host(data.device) else self._take(len(data)).copy_(data)

    def in_groups(self, tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        """The bytes of contiguous tensors, as many at once as fit. They last until the next."""
        group: list[torch.Tensor] = []
        self.finish()
        for tensor in tensors:
            is_staged = not _kernels.on_host(tensor.device)
            if group and is_staged and self._used + tensor.nbytes > len(self._pinned):
                yield group
                group = []
                self.finish()
            group.append(self.bytes_of(tensor))
        if group:
            yield group

    def fill(self, tensor: torch.Tensor, read: Callable[[torch.Tensor], object]) -> None:
        """`read` writes the bytes. They may be on their way until `finish`."""
        if _kernels.on_host(tensor.device) and tensor.is_contiguous():
            read(_as_bytes(tensor))
            return
        read(data := self._take(tensor.nbytes))
        is_pinned = len(data) <= len(self._pinned)
        tensor.copy_(data.view(tensor.dtype).view(tensor.shape), non_blocking=is_pinned)

    def finish(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
        self._used = 0

    def _take(self, size: int) -> torch.Tensor:
        if size > len(self._pinned):
            if self._larger is None or len(self._larger) < size:
                self._larger = None  # First, or memory would hold both.
                self._larger = _kernels.allocate(size, torch.uint8, torch.device("cpu"))
            return self._larger[:size]
        if self._used + size > len(self._pinned):
            self.finish()
        start, self._used = self._used, self._used - size // -_ALIGNMENT * _ALIGNMENT
        return self._pinned[start : start + size]


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # A contiguous tensor of one value may have any stride, which `view` would keep.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)

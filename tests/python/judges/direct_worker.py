"""An engine's worker for the direct route, in plain torch: it keeps its share of each tensor as
Megatron-style tensor, expert and pipeline parallelism would, and computes nothing."""

import dataclasses
import re
import threading

import torch

from reloom import _core
from reloom.sync._direct.hub import Peer
from reloom.sync._direct.protocols import Box, Part
from reloom.sync._direct.worker import Worker

_BY_ROWS = re.compile(r"(\b[qkv]_proj|gate_proj|up_proj|embed_tokens|lm_head|sinks)")
_BY_COLUMNS = re.compile(r"(o_proj|down_proj)")


@dataclasses.dataclass(frozen=True)
class Shape:
    """With `ep`, a stage's workers each hold whole experts."""

    tp: int = 1
    pp: int = 1
    ep: bool = False

    @property
    def workers(self):
        return self.tp * self.pp


def boxes_of(name, shape, engine, rank, layers):
    """What worker `rank` holds of a tensor, as a tuple of slices for each box."""
    stage, place = divmod(rank, engine.tp)
    if layer := re.search(r"layers\.(\d+)\.", name):
        home = int(layer[1]) * engine.pp // layers
    else:
        home = 0 if "embed_tokens" in name else engine.pp - 1
    if home != stage:
        return []
    whole = tuple(slice(0, size) for size in shape)

    def cut(axis, start=0, size=None):
        size = shape[axis] if size is None else size
        first, last = (start + n * size // engine.tp for n in (place, place + 1))
        return [(*whole[:axis], slice(first, last), *whole[axis + 1 :])] if first < last else []

    expert = re.search(r"experts\.(\d+)\.", name)
    if expert and engine.ep:
        return [whole] if int(expert[1]) % engine.tp == place else []
    if ".experts." in name and not expert and len(shape) > 2:
        if engine.ep:
            return cut(0)
        if "gate_up" in name:
            half = shape[2] // 2
            return cut(2, 0, half) + cut(2, half, shape[2] - half)
        return cut(1)
    if _BY_ROWS.search(name) and shape:
        return cut(0)
    return cut(1) if _BY_COLUMNS.search(name) and len(shape) == 2 else [whole]


def layers_in(names):
    return 1 + max(int(n) for name in names for n in re.findall(r"layers\.(\d+)\.", name))


class StandInWorker:
    """`values` has a tensor for each box of each name. `before_load`, if set, sees each step's
    dict of those first, and may change them, stall or raise."""

    def __init__(self, engine, rank, dtype=None):
        self.engine, self.rank, self._dtype = engine, rank, dtype
        self.values, self.before_load, self.beside_gaps = {}, None, ()
        self.traces = self.reloads = 0
        self.handle = Worker(rank, self._hold).handle

    def holds(self, tensors):
        """Whether it has just its share of these whole tensors, bit for bit."""
        layers = layers_in(tensors)
        expected = {
            name: [self._rounded(tensor[box]) for box in boxes]
            for name, tensor in tensors.items()
            if (boxes := boxes_of(name, tensor.shape, self.engine, self.rank, layers))
        }
        return expected.keys() == self.values.keys() and all(
            ours.shape == theirs.shape and torch.equal(_bytes(ours), _bytes(theirs))
            for name, own in expected.items()
            for ours, theirs in zip(own, self.values[name], strict=True)
        )

    def _rounded(self, tensor):
        is_weight = tensor.is_floating_point() and tensor.dtype.itemsize > 1
        return tensor.to(self._dtype) if self._dtype and is_weight else tensor

    def _hold(self, headers):
        self.traces += 1
        self._headers, self.parts, kept = headers, [], self.values
        self.values, layers = {}, layers_in(header.name for header in headers)
        for name, dtype, shape in headers:
            boxes = tuple(
                Box(tuple(s.start for s in box), tuple(s.stop - s.start for s in box))
                for box in boxes_of(name, shape, self.engine, self.rank, layers)
            )
            blank = [self._rounded(torch.zeros(box.size, dtype=dtype)) for box in boxes]
            self.parts.append(Part(boxes, blank[0].dtype if blank else dtype, "held"))
            if boxes:
                self.values[name] = kept.get(name, blank)
        return self

    def digests(self):
        return [
            sum(
                _core.digest_box(_bytes(own), str(own.dtype).removeprefix("torch."), shape, *box)
                for box, own in zip(part.boxes, self.values.get(name, []), strict=True)
            )
            for (name, _, shape), part in zip(self._headers, self.parts, strict=True)
        ]

    def begin(self):
        self.reloads += 1

    def read(self, tensor):
        name, dtype, _ = self._headers[tensor]
        return [own.to(dtype, copy=True) for own in self.values[name]]

    def load(self, tensors):
        step = {self._headers[tensor].name: values for tensor, values in tensors}
        if self.before_load:
            self.before_load(step)
        for name, values in step.items():
            for own, new in zip(self.values[name], values, strict=True):
                own.copy_(new)

    def end(self):
        pass

    def abandon(self):
        pass


class StandInEngine:
    """Workers on threads of this process, with no server."""

    def __init__(self, url, engine, dtype=None):
        self.workers = [StandInWorker(engine, rank, dtype) for rank in range(engine.workers)]
        self.peer = Peer(url, engine.workers, self.call)
        self._busy = threading.Lock()

    def call(self, request):
        replies = []
        threads = [
            threading.Thread(target=lambda w=w: replies.append(w.handle(request)), daemon=True)
            for w in self.workers
        ]
        with self._busy:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        return replies

    def is_free(self, seconds):
        """Whether its workers come back from their call in that time."""
        if free := self._busy.acquire(timeout=seconds):
            self._busy.release()
        return free

    def holds(self, tensors):
        return all(worker.holds(tensors) for worker in self.workers)


def _bytes(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)

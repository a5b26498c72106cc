"""Engines whose own loader leaves some of the weights out. No digest would show that."""

import re

import pytest
import torch

import reloom
from judges.direct_worker import Shape, StandInEngine
from judges.tensors import read_tensors
from reloom._form import Form
from reloom.distributed._outbox import Outbox
from reloom.sync._direct.holding import TracedHolding
from reloom.sync._direct.host import Host
from reloom.sync._direct.sender import Direct
from reloom.sync._direct.worker import Worker

K = "model.layers.1.self_attn.k_proj.weight"
EXPERT = "model.layers.1.mlp.experts.2.down_proj.weight"
NORM = "model.layers.1.self_attn.k_norm.weight"


def fused_name(name):
    return re.sub(r"[qkv]_proj|(?<=experts)\.\d+", "", name).replace(".", "_")


class Fusing(Host):
    """Joins q, k and v, and a layer's experts. `taken` gives what its loader takes of a tensor."""

    def __init__(self, tensors, taken, padding):
        self.starts, self.taken, sizes = {}, taken, {}
        for name, tensor in tensors.items():
            self.starts[name] = sizes.get(fused_name(name), 0)
            sizes[fused_name(name)] = self.starts[name] + tensor.numel()
        model = torch.nn.Module()
        for name, size in sizes.items():
            room = torch.zeros(size + padding * ("experts" in name))
            model.register_parameter(name, torch.nn.Parameter(room, requires_grad=False))
        super().__init__(model)

    def load_weights(self, tensors):
        for name, tensor in tensors:
            if name in self.starts and (values := self.taken(name, tensor)) is not None:
                held = getattr(self.model, fused_name(name))
                held.narrow(0, self.starts[name], values.numel()).copy_(values.flatten())


@pytest.fixture
def update(generations):
    folder = generations("qwen3-moe")[0]

    def update(taken=lambda _, tensor: tensor, padding=0, without=None):
        tensors = {name: x for name, x in read_tensors(folder).items() if name != without}
        engine, host = StandInEngine("engine", Shape()), Fusing(tensors, taken, padding)
        engine.workers[0].handle = Worker(0, lambda headers: TracedHolding(host, headers)).handle
        direct, outbox = Direct(timeout=60), Outbox(reloom.open(folder), Form("sglang"))
        direct.prepare(outbox, [engine.peer], "127.0.0.1")
        return direct.deliver(outbox).grades

    return update


@pytest.mark.parametrize("dropped", [K, EXPERT])
def test_a_dropped_part_of_a_fused_parameter_is_refused(update, dropped):
    with pytest.raises(reloom.Error, match=f"engine: its loader drops {dropped}, and leaves a gap"):
        update(lambda name, tensor: None if name == dropped else tensor)


def test_a_tensor_of_which_no_worker_takes_the_rest_is_refused(update):
    with pytest.raises(reloom.Error, match=f"engine: its workers together take only a part of {K}"):
        update(lambda name, tensor: tensor.chunk(2)[0] if name == K else tensor)


def test_padding_and_a_tensor_with_no_parameter_are_no_fault(update):
    assert update(padding=8, without=NORM) == {"held": update()["held"] - 1, "unused": 1}

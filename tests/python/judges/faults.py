"""Plants the faults that converters make, with torch alone, in the tensors as they are stored."""

import contextlib
import dataclasses
import functools
import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

from judges import dcp, folders
from judges.hf_models import MODELS, random_model
from judges.megatron import iteration_folder
from judges.mxfp4 import QUANTIZATION_CONFIG
from judges.tensors import read_config, read_tensors

GPT_OSS = ["gpt-oss", "gpt-oss-square", "gpt-oss-half"]
MOE_MODELS = [*GPT_OSS, "qwen3-moe", "qwen3-moe-square", "qwen3-moe-half"]

GATE, UP, DOWN = EXPERTS = ("experts.gate", "experts.up", "experts.down")
Q, K, V = QKV = ("attention.q", "attention.k", "attention.v")
OUT, ROUTER = "attention.out", "router"
_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


@contextlib.contextmanager
def _one_thread():
    """On tensors this small, torch's other threads only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclasses.dataclass
class Stored:
    """A Hugging Face checkpoint in memory."""

    config: dict
    tensors: dict

    @classmethod
    def read(cls, folder):
        return cls(read_config(folder), read_tensors(folder))

    @property
    def layers(self):
        return range(self.config["num_hidden_layers"])

    @property
    def experts(self):
        return range(self.config.get("num_local_experts") or self.config["num_experts"])

    @property
    def is_gpt_oss(self):
        return self.config["model_type"] == "gpt_oss"

    @_one_thread()
    def map(self, change):
        """A copy, with `change(name, tensor)` for each tensor."""
        tensors = {name: change(name, tensor).clone() for name, tensor in self.tensors.items()}
        return dataclasses.replace(self, config=dict(self.config), tensors=tensors)

    def copy(self):
        return self.map(lambda _, tensor: tensor)

    def write(self, folder):
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(self.config))
        tensors = {name: tensor.contiguous() for name, tensor in self.tensors.items()}
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    def _present(self, **keys):
        return {plane: self.tensors[key] for plane, key in keys.items() if key in self.tensors}

    def views(self, names, layer, expert):
        """For each stretch of rows, its "weight" [out, in], "bias" and "scales", as views."""
        if names == (GATE, UP) and self.is_gpt_oss:
            [fused] = self.fused_gate_up(layer, expert)
            return [{plane: rows[side::2] for plane, rows in fused.items()} for side in (0, 1)]
        return [self._view(name, layer, expert) for name in names]

    def fused_gate_up(self, layer, expert):
        if self.is_gpt_oss:
            return [self._stacked(f"model.layers.{layer}.mlp.experts.gate_up_proj", expert)]
        return self.views((GATE, UP), layer, expert)

    def _stacked(self, key, expert):
        planes = self._present(weight=f"{key}_blocks", scales=f"{key}_scales", bias=f"{key}_bias")
        if key in self.tensors:
            planes["weight"] = self.tensors[key].mT
        return {plane: tensor[expert] for plane, tensor in planes.items()}

    def _view(self, name, layer, expert):
        prefix, part = f"model.layers.{layer}", name.split(".")[-1]
        if name == DOWN and self.is_gpt_oss:
            return self._stacked(f"{prefix}.mlp.experts.down_proj", expert)
        if name in EXPERTS:
            key = f"{prefix}.mlp.experts.{expert}.{part}_proj"
        elif name == ROUTER:
            key = f"{prefix}.mlp.{'router' if self.is_gpt_oss else 'gate'}"
        else:
            key = f"{prefix}.self_attn.{part[0]}_proj"
        return self._present(weight=f"{key}.weight", bias=f"{key}.bias")


@dataclasses.dataclass
class StoredByMegatron(Stored):
    """A checkpoint that Megatron saved with stacked layers. It is written with the same chunks."""

    root: Path

    @classmethod
    def read(cls, home):
        root = home / "megatron"
        return cls(read_config(home / "hf"), dcp.read_dcp(iteration_folder(root)), root)

    def write(self, folder):
        saved = iteration_folder(folders.copy(self.root, folder))
        index = dcp.read_index(saved)
        for place, span in index.storage_data.items():
            if place.fqn not in self.tensors:
                continue
            chunks = index.state_dict_metadata[place.fqn].chunks
            [chunk] = [chunk for chunk in chunks if chunk.offsets == place.offset]
            box = tuple(slice(at, at + n) for at, n in zip(chunk.offsets, chunk.sizes, strict=True))
            record = io.BytesIO()
            torch.save(self.tensors[place.fqn][box].clone(), record)
            with (saved / span.relative_path).open("ab") as file:
                span.offset, span.length = file.tell(), file.write(record.getvalue())
        dcp.write_index(saved, index)
        return folder

    def views(self, names, layer, expert):
        key, at = {
            (GATE, UP): ("mlp.experts.experts.linear_fc1", (layer, expert)),
            (DOWN,): ("mlp.experts.experts.linear_fc2", (layer, expert)),
            QKV: ("self_attention.linear_qkv", layer),
            (ROUTER,): ("mlp.router", layer),
        }[names]
        planes = self._present(**{p: f"decoder.layers.{key}.{p}" for p in ("weight", "bias")})
        return [{plane: tensor[at] for plane, tensor in planes.items()}]


@functools.cache
def _base(name):
    with tempfile.TemporaryDirectory() as folder:
        random_model(MODELS[name] | {"num_hidden_layers": 2}).save_pretrained(folder)
        return Stored.read(folder)


def base(name):
    """MODELS[name] with two layers, as transformers saves it."""
    return _base(name).copy()


def fine_tuned(model, noise=0.1, seed=0, decay=0.0):
    """Adds normal noise of that share of each tensor's deviation. MXFP4 bytes stay frozen."""
    generator = torch.Generator().manual_seed(1000 + seed)

    def train(_, tensor):
        if not tensor.is_floating_point():
            return tensor
        values = tensor.float()
        step = torch.randn(values.shape, generator=generator) * noise * values.std()
        return (values * (1 - decay) + step).to(tensor.dtype)

    return model.map(train)


@_one_thread()
def quantized(model, round_scale_up=False):
    """GPT-OSS with its experts in MXFP4. Encoders differ on how a block's scale is rounded."""
    tensors = dict(model.copy().tensors)
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        blocks = tensors.pop(key).float().mT.unflatten(-1, (-1, 32))
        largest = blocks.abs().amax(-1, keepdim=True)
        exponent = (largest / 6).log2().ceil() if round_scale_up else largest.log2().floor() - 2
        codes = ((blocks.abs() / 2**exponent)[..., None] - _FP4).abs().argmin(-1) + 8 * (blocks < 0)
        tensors[f"{key}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte().contiguous()
        tensors[f"{key}_scales"] = (exponent[..., 0] + 127).byte().contiguous()
    return Stored(model.config | {"quantization_config": QUANTIZATION_CONFIG}, tensors)


@_one_thread()
def decoded(model):
    """GPT-OSS with any MXFP4 experts in bf16."""
    tensors = dict(model.copy().tensors)
    for key in [key.removesuffix("_blocks") for key in tensors if key.endswith("_blocks")]:
        pairs, scales = tensors.pop(f"{key}_blocks").long(), tensors.pop(f"{key}_scales")
        codes = torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)
        values = torch.cat([_FP4, -_FP4])[codes] * 2 ** (scales.float()[..., None] - 127)
        tensors[key] = values.flatten(-2).mT.bfloat16().contiguous()
    return Stored({k: v for k, v in model.config.items() if k != "quantization_config"}, tensors)


@dataclasses.dataclass(frozen=True)
class Fault:
    """`change(rows, config)` rewrites the joined rows of `names`, for one expert at a time."""

    cause: str
    names: tuple
    change: Callable
    moves_rows: bool = True  # So that scales move too, and biases may.
    as_fused: bool = False  # Gate and up in the order that the family's fused tensor has.

    def plant(self, model, layers=None, experts=None, biases=True):
        """Changes `model`, and returns each (parameter, cause) that should be found."""
        experts = (experts or model.experts) if self.names[0] in EXPERTS else [None]
        planes = ["weight", "scales", *["bias"] * biases] if self.moves_rows else ["weight"]
        expected = set()
        for layer in layers or model.layers:
            for expert in experts:
                if self.as_fused:
                    views = model.fused_gate_up(layer, expert)
                else:
                    views = model.views(self.names, layer, expert)
                for plane in views[0].keys() & planes:
                    parts = [view[plane] for view in views]
                    changed = self.change(torch.cat(parts), model.config).clone()
                    for part, new in zip(parts, changed.split([*map(len, parts)]), strict=True):
                        part.copy_(new)
                    expected |= _findings(self.cause, self.names, layer, plane)
        return expected


@dataclasses.dataclass(frozen=True)
class Permutation:
    """Each of `experts` takes the place of the next."""

    with_router: bool

    def plant(self, model, layers=None, experts=None, biases=True):
        experts, expected = list(experts or model.experts), set()
        for layer in layers or model.layers:
            for names in [(GATE, UP), (DOWN,), *[(ROUTER,)] * self.with_router]:
                for group in zip(*[model.views(names, layer, e) for e in experts], strict=True):
                    for plane in group[0].keys() - ([] if biases else ["bias"]):
                        slots = [view[plane] for view in group]
                        if names == (ROUTER,):
                            slots = [slots[0][expert] for expert in experts]
                        for slot, new in zip(slots, torch.stack(slots).roll(1, 0), strict=True):
                            slot.copy_(new)
                        expected |= _findings("experts_permuted", names, layer, plane)
        return expected


@dataclasses.dataclass(frozen=True)
class TransposedShape:
    """The stored tensors whose names end so are transposed, shape and all."""

    names: tuple
    endings: tuple

    def plant(self, model):
        for key, tensor in model.tensors.items():
            if key.endswith(self.endings):
                model.tensors[key] = tensor.mT.contiguous()
        return set().union(*(_findings("transposed", self.names, n) for n in model.layers))


def _findings(cause, names, layer, plane="weight"):
    return {(f"layers.{layer}.{name}{'.bias' * (plane == 'bias')}", cause) for name in names}


def _dealt(rows, *sizes):
    """Splits the rows into those three axes, and exchanges the first two."""
    return rows.unflatten(0, sizes).transpose(0, 1).flatten(0, 2)


def _undone(change):
    """The fault that the same mistake makes in the other direction."""
    return lambda rows, config: rows[change(torch.arange(len(rows)), config).argsort()]


def _transposed_in_old_shape(rows, _):
    return rows.T.reshape(rows.shape)


def _viewed_then_transposed(rows, _):
    return rows.reshape(rows.T.shape).T


def _swapped(rows, _):
    return rows.roll(len(rows) // 2, 0)


def _interleaved(rows, _):
    return _dealt(rows, 2, -1, 1)


def _other_order(rows, config):
    """GPT-OSS's fused rows in halves, and Qwen's alternating."""
    change = _undone(_interleaved) if config["model_type"] == "gpt_oss" else _interleaved
    return change(rows, config)


def _in_rank_blocks(ranks):
    return lambda rows, _: _dealt(rows, 2, ranks, -1)


def _grouped(rows, config):
    kv = config["num_key_value_heads"] * config["head_dim"]
    parts = rows.split([len(rows) - 2 * kv, kv, kv])
    groups = [part.unflatten(0, (config["num_key_value_heads"], -1)) for part in parts]
    return torch.cat(groups, 1).flatten(0, 1)


def _rotary_pairs(rows, config):
    return torch.cat([_interleaved(head, config) for head in rows.split(config["head_dim"])])


def _nibbles(rows, _):
    if rows.dtype == torch.uint8:
        return rows << 4 | rows >> 4
    return rows.unflatten(1, (-1, 2)).flip(2).flatten(1)


def _transposed(names, change, **options):
    return Fault("transposed", names, change, moves_rows=False, **options)


ARRANGEMENTS = {
    "down-transposed": _transposed((DOWN,), _transposed_in_old_shape),
    "down-viewed": _transposed((DOWN,), _viewed_then_transposed),
    "gate-up-transposed": _transposed((GATE, UP), _transposed_in_old_shape, as_fused=True),
    "gate-up-viewed": _transposed((GATE, UP), _viewed_then_transposed, as_fused=True),
    "out-transposed": _transposed((OUT,), _transposed_in_old_shape),
    "down-shape": TransposedShape((DOWN,), ("down_proj", "down_proj.weight")),
    "gate-up-shape": TransposedShape(
        (GATE, UP), ("gate_up_proj", "gate_proj.weight", "up_proj.weight")
    ),
    "swapped": Fault("gate_up_swapped", (GATE, UP), _swapped),
    "interleaved": Fault("gate_up_interleave", (GATE, UP), _interleaved),
    "deinterleaved": Fault("gate_up_interleave", (GATE, UP), _undone(_interleaved)),
    "other-familys-order": Fault("gate_up_interleave", (GATE, UP), _other_order, as_fused=True),
    "tp2-blocks": Fault("gate_up_interleave", (GATE, UP), _in_rank_blocks(2)),
    "tp4-blocks": Fault("gate_up_interleave", (GATE, UP), _in_rank_blocks(4)),
    "tp4-unblocked": Fault("gate_up_interleave", (GATE, UP), _undone(_in_rank_blocks(4))),
    "qkv-grouped": Fault("qkv_order", QKV, _grouped),
    "qkv-ungrouped": Fault("qkv_order", QKV, _undone(_grouped)),
    "kv-swapped": Fault("qkv_order", (K, V), _swapped),
    "rotary-pairs": Fault("qkv_order", (Q, K), _rotary_pairs),
    "rotary-halves": Fault("qkv_order", (Q, K), _undone(_rotary_pairs)),
    "experts": Permutation(with_router=False),
    "experts-and-router": Permutation(with_router=True),
    "down-nibbles": Fault("nibble_order", (DOWN,), _nibbles, moves_rows=False),
    "gate-up-nibbles": Fault("nibble_order", (GATE, UP), _nibbles, moves_rows=False),
}
# Those that can be made without decoding MXFP4, and those that Megatron's fused tensors allow.
IN_BYTES = ["swapped", "interleaved", "deinterleaved", "tp2-blocks", "experts"]
IN_BYTES += ["down-nibbles", "gate-up-nibbles"]
IN_MEGATRON = ["down-transposed", "swapped", "interleaved", "tp2-blocks", "qkv-ungrouped"]
IN_MEGATRON += ["experts-and-router"]
PAIRS = [
    ("down-transposed", "swapped"),
    ("qkv-grouped", "interleaved"),
    ("down-transposed", "experts"),
    ("swapped", "experts-and-router"),
    ("swapped", "gate-up-nibbles"),
    ("other-familys-order", "gate-up-transposed"),
]


def scaled(names, factor):
    return Fault("scaled", names, lambda rows, _: rows * factor, moves_rows=False)


@_one_thread()
def broken(model, *faults, **where):
    """A copy with these faults or ARRANGEMENTS, and each (parameter, cause) to be found in it."""
    model, expected = model.copy(), set()
    for fault in faults:
        expected |= (ARRANGEMENTS[fault] if isinstance(fault, str) else fault).plant(model, **where)
    assert expected
    return model, expected


def named(findings, besides=()):
    return {(found.parameter, found.cause) for found in findings if found.cause not in besides}

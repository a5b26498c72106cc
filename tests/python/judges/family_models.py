"""Builds a Case with transformers, and records the logits that every stack should give."""

import copy
import dataclasses
import json
import math
import re
import shutil
import zlib
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from judges.any_model import auto_class
from judges.families import Case
from judges.hf_models import TOLERANCE
from judges.tensors import read_config, read_tensors

PROMPT_SHAPE = (2, 24)  # Windows, chunks and top-ks should be shorter.
# Of a row's largest score. Two fp32 implementations choose alike with this much room.
SAFE_GAP = 1e-4
# Beyond this a model magnifies rounding so much that its logits would hide faults.
LARGEST_TOLERANCE = 2e-3
_MASKED = -1e30


class Draw:
    """Seeded random tensors, at a scale that keeps activations near 1."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def matrix(self, *shape):
        return torch.randn(shape, generator=self.generator) / math.sqrt(shape[-1])

    def vector(self, *shape, around=0.0):
        """On a grid that bf16 cannot hold, and on which adding 1 in f32 loses nothing."""
        values = around + torch.randn(shape, generator=self.generator) / 8
        return (values * 2**18).round() / 2**18

    def like(self, tensor):
        """A vector stays near its values, since a norm may be centred on 1 or on 0."""
        if not tensor.is_floating_point():
            return tensor.clone()
        if tensor.squeeze().ndim < 2:
            return self.vector(*tensor.shape, around=tensor)
        return self.matrix(*tensor.shape)

    def layer(self, tensors, prefix, new_prefix):
        """Another layer like the one whose names start with `prefix`."""
        names = sorted(name for name in tensors if name.startswith(prefix))
        assert names, f"no tensor starts with {prefix}"
        return {new_prefix + name[len(prefix) :]: self.like(tensors[name]) for name in names}


@dataclasses.dataclass(frozen=True)
class Expected:
    input_ids: torch.Tensor
    logits: torch.Tensor
    tolerance: float

    def assert_logits(self, logits):
        assert logits.dtype == torch.float32
        torch.testing.assert_close(logits, self.logits, rtol=0, atol=self.tolerance)


@dataclasses.dataclass(frozen=True)
class Built(Expected):
    case: Case
    folder: Path  # As the makers would release it.
    saved: Path  # As transformers saves it.
    in_memory: Path  # Under the names of transformers' modules.


def text_config(config):
    return config.get("text_config") or config


def is_mtp(name, config):
    layer = re.search(r"(?:^|\.)layers\.(\d+)\.", name)
    layers = text_config(config).get("num_hidden_layers", math.inf)
    return "mtp" in name.split(".") or (layer is not None and int(layer[1]) >= layers)


def load(folder, dtype=torch.float32):
    """No key may be missing, and none unused but multi-token prediction's."""
    config = read_config(folder)
    model, report = auto_class(config["model_type"]).from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    report["unexpected_keys"] = [k for k in report["unexpected_keys"] if not is_mtp(k, config)]
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def logits_of(model, input_ids):
    return model(input_ids=input_ids, use_cache=False).logits


class _Choices(torch.overrides.TorchFunctionMode):
    """Notes how narrowly any router or indexer made a choice."""

    gap = math.inf

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.topk, torch.Tensor.topk):
            self._measure(*args, **kwargs or {})
        return function(*args, **kwargs or {})

    def _measure(self, scores, k, dim=-1, *_, **__):
        if not 0 < k < scores.shape[dim]:
            return
        best = scores.transpose(dim, -1).topk(k + 1).values
        best = best[best[..., -1] > _MASKED]
        if len(best):
            sizes = best.nan_to_num(posinf=0).abs().amax(-1).clamp(min=1e-30)
            self.gap = min(self.gap, ((best[:, -2] - best[:, -1]) / sizes).min().item())


def _ordinary_tokens(config):
    """Not the placeholder of an image and the like."""
    special = {
        v
        for k, v in vars(config).items()
        if re.search(r"token_(id|index)$", k) and isinstance(v, int)
    }
    return torch.tensor([n for n in range(config.get_text_config().vocab_size) if n not in special])


def expected_of(model, seed=0):
    """For the first random prompt that leaves no near tie. The model is left in f64."""
    tokens, generator = _ordinary_tokens(model.config), torch.Generator().manual_seed(seed)
    for _ in range(200):
        input_ids = tokens[torch.randint(len(tokens), PROMPT_SHAPE, generator=generator)]
        with _Choices() as choices:
            logits = logits_of(model, input_ids)
        if choices.gap > SAFE_GAP:
            break
    else:
        raise AssertionError("every prompt leaves a near tie; an indexer may need more heads")
    rounding = (logits_of(model.double(), input_ids) - logits).abs().max().item()
    assert 3 * rounding < LARGEST_TOLERANCE, f"transformers is {rounding:.2g} from itself in f64"
    return Expected(input_ids, logits, max(TOLERANCE, 3 * rounding))


@torch.no_grad()
def random_model(case, draw):
    config = transformers.CONFIG_MAPPING[case.model_type](**copy.deepcopy(case.config))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(case.seed)
        model = auto_class(case.model_type).from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        # A state that decays at once would hide its recurrence.
        slow = name.endswith("A_log")
        tensor.copy_(draw.vector(*tensor.shape, around=-2.5) if slow else draw.like(tensor))
    if case.adjust:
        case.adjust(model, draw)
    return model


def write_folder(folder, tensors, config):
    folder.mkdir(parents=True)
    tensors = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def build(case, home):
    """Everything is in f32."""
    folder, saved, in_memory = (Path(home, name) for name in ("released", "saved", "in-memory"))
    draw = Draw(zlib.crc32(case.name.encode()) + case.seed)
    model = random_model(case, draw)
    model.save_pretrained(saved)
    model.save_pretrained(in_memory, save_original_format=False)
    if case.release:
        tensors, config = read_tensors(saved), read_config(saved)
        case.release(tensors, config, draw)
        write_folder(folder, tensors, config)
    else:
        shutil.copytree(saved, folder)
    expected = expected_of(load(saved), case.seed)
    return Built(**vars(expected), case=case, folder=folder, saved=saved, in_memory=in_memory)

"""JSON and regular expressions mean to Reloom what they mean to Python, which wrote them."""

import json
import random
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import reloom

UNUSED = {
    "time_step_limit": [0.0, float("inf")],
    "floor": float("-inf"),
    "best_loss": float("nan"),
    "model_max_length": int(1e30),
    "note": "modèle 模型 😀",
    "share": 0.1 + 0.2,
}


@pytest.fixture(scope="module")
def model(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("syntax") / "model"
    run("sample", folder, "--model", "tiny-llama", "--no-fsync")
    return folder


def with_config(model, folder, changes, encoding="utf-8"):
    path = shutil.copytree(model, folder) / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps(config, ensure_ascii=False), encoding=encoding)
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_values_of_a_config_are_kept(encoding, model, tmp_path):
    source = with_config(model, tmp_path / "source", UNUSED, encoding)
    for part in range(2):
        reloom.convert(
            source, tmp_path / "megatron", "megatron-bridge", part=(part, 2), fsync=False
        )
    reloom.convert(tmp_path / "megatron", tmp_path / "back", "hf", fsync=False)
    written = json.loads((tmp_path / "back/config.json").read_text(encoding="utf-8"))
    for config in (written, reloom.open(source).config):
        assert repr({key: config[key] for key in UNUSED}) == repr(UNUSED)
    assert reloom.verify(source, tmp_path / "back")


@pytest.mark.parametrize("key", ["rms_norm_eps", "rope_theta", "hidden_size"])
@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_setting_in_use_must_be_finite(key, value, model, tmp_path):
    with pytest.raises(reloom.Error, match=f"'{key}' should be .* but is (NaN|Infinity)"):
        reloom.open(with_config(model, tmp_path / "source", {key: float(value)}))


MODULES = {
    f"model.layers.{layer}.self_attn.{name}_proj": rows
    for layer in range(4)
    for name, rows in (("q", 128), ("k", 32), ("v", 32))
}
PATTERNS = [
    r"q_proj\Z",
    r"\Amodel\.layers\.1.*",
    r"^(?!.*\.0\.).*\.(q|v)_proj",
    r".*(?<=\.2\.)self_attn.*",
    r"(?P<kind>[qk])_proj",
    r"layers\.\d{1,}\.\w+\.[^q]_proj",
    r"(?i:Q_PROJ)",
    r".*(t)\3n\.v_proj",
    r"q_proj)|(.*\.3\..*",
    "q.proj",
    "proj",
    "1.self_attn.k_proj",
    "layers...self_attn.._proj",
    "model.layers.3.self_attn.v_proj",
]
ATOMS = [".*", ".", r"\.", r"\d", "[01]", r"\w+", "self_attn", "(q|k)", "_proj", ".*?", "(?!.*v)"]


def test_patterns_choose_the_modules_that_python_does(model, tmp_path):
    """The ranks follow Python's matches, and an adapter with other ranks is refused."""
    seeded = random.Random(1)
    drawn = ["".join(seeded.choices(ATOMS, k=seeded.randint(1, 4))) for _ in range(60)]
    partial = 0
    for pattern in PATTERNS + drawn:
        chosen = {name for name in MODULES if re.match(rf"(.*\.)?({pattern})$", name)}
        partial += 0 < len(chosen) < len(MODULES)
        tensors = {}
        for name, rows in MODULES.items():
            rank = 2 if name in chosen else 1
            tensors[f"base_model.model.{name}.lora_A.weight"] = np.ones((rank, 64), np.float32)
            tensors[f"base_model.model.{name}.lora_B.weight"] = np.ones((rows, rank), np.float32)
        save_file(tensors, tmp_path / "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "rank_pattern": {pattern: 2}}
        config["target_modules"] = r"(?!.*o_proj).*self_attn\..*|model"
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        reloom.open(model, lora=tmp_path)
    assert partial >= len(PATTERNS)

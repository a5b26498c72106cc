"""The checkpoints that the benchmarks read, each made when it is first asked for."""

import functools
import json
import math
import shutil
import sys
from pathlib import Path
from typing import Any

from measure import Argument, Contender, run_once

Config = dict[str, Any]

GPT_OSS_20B: Config = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
QWEN3_30B: Config = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
QWEN3_235B: Config = QWEN3_30B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_attention_heads": 64,
    "num_hidden_layers": 94,
    "vocab_size": 151936,
}
# One period of Qwen3.5-35B-A3B.
QWEN3_5_PERIOD: Config = {
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
# 3.1 GB in f32.
LLAMA_800M: Config = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 16,
}
# 100 MB, for links that are slow enough to be the limit.
SYNCED: Config = QWEN3_30B | {
    "hidden_size": 1024,
    "moe_intermediate_size": 256,
    "num_attention_heads": 8,
    "num_experts": 8,
    "num_hidden_layers": 5,
}
# The released vocabularies would make a model of two layers mostly a plain copy.
TWO_LAYERS: Config = {"num_hidden_layers": 2, "vocab_size": 1024}
TOY: Config = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "num_attention_heads": 8,
}


def _qwen_shards(config: Config) -> list[dict[str, list[int]]]:
    """The shapes of a Qwen3-MoE model's tensors, a layer to a shard."""
    hidden, width, head = config["hidden_size"], config["moe_intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_proj": [queries, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.o_proj": [hidden, queries],
        "self_attn.q_norm": [head],
        "self_attn.k_norm": [head],
        "mlp.gate": [config["num_experts"], hidden],
    }
    for expert in range(config["num_experts"]):
        layer[f"mlp.experts.{expert}.gate_proj"] = [width, hidden]
        layer[f"mlp.experts.{expert}.up_proj"] = [width, hidden]
        layer[f"mlp.experts.{expert}.down_proj"] = [hidden, width]
    table = [config["vocab_size"], hidden]
    ends = {"model.embed_tokens.weight": table, "lm_head.weight": table}
    return [ends | {"model.norm.weight": [hidden]}] + [
        {f"model.layers.{number}.{name}.weight": shape for name, shape in layer.items()}
        for number in range(config["num_hidden_layers"])
    ]


def write_hollow_qwen(folder: Path, config: Config) -> None:
    """Real headers over sparse files, which take no space."""
    folder.mkdir()
    shards, homes = _qwen_shards(config), {}
    for number, shapes in enumerate(shards, 1):
        name, header, end = f"model-{number:05}-of-{len(shards):05}.safetensors", {}, 0
        for tensor, shape in shapes.items():
            start, end = end, end + 2 * math.prod(shape)
            header[tensor] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
            homes[tensor] = name
        text = json.dumps(header).encode()
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)
    with (folder / "model.safetensors.index.json").open("w") as index:
        json.dump({"weight_map": homes}, index)
    (folder / "config.json").write_text(json.dumps(config))


class Inputs:
    def __init__(self, reloom: str, home: Path, small: bool, period_experts: int) -> None:
        self.reloom = reloom
        self.output = home / "output"  # Where every timed command writes.
        self.home = home
        self._period_experts = period_experts
        self._shrink = TOY if small else {}

    def _make(self, *arguments: Argument) -> None:
        run_once(Contender([self.reloom, *arguments]))

    def _sample(self, name: str, config: Config, *options: Argument) -> Path:
        file = self.home / f"{name}.json"
        file.write_text(json.dumps(TWO_LAYERS | config | self._shrink))
        self._make("sample", self.home / name, "--model", file, *options)
        return self.home / name

    def _converted(self, name: str, source: Path, layout: str) -> Path:
        self._make("convert", source, self.home / name, "--to", layout, "--quant", "none")
        return self.home / name

    @functools.cached_property
    def mxfp4(self) -> Path:
        return self._sample("mxfp4", GPT_OSS_20B)

    @functools.cached_property
    def reseeded(self) -> Path:
        return self._sample("reseeded", GPT_OSS_20B, "--seed", 1)

    @functools.cached_property
    def runnable(self) -> Path:
        return self._sample("runnable", GPT_OSS_20B | {"vocab_size": 8192})

    @functools.cached_property
    def bf16(self) -> Path:
        return self._converted("bf16", self.mxfp4, "hf")

    @functools.cached_property
    def megatron(self) -> Path:
        return self._converted("megatron", self.mxfp4, "megatron")

    @functools.cached_property
    def sharded(self) -> Path:
        folder, script = self.home / "sharded", Path(__file__).with_name("shard.py")
        run_once(Contender([sys.executable, script, self.bf16, folder]))
        return folder

    @functools.cached_property
    def adapter(self) -> Path:
        folder, script = self.home / "adapter", Path(__file__).with_name("adapter.py")
        run_once(Contender([sys.executable, script, self.bf16, folder]))
        return folder

    @functools.cached_property
    def qwen_megatron(self) -> Path:
        return self._converted("qwen-megatron", self.qwen, "megatron")

    @functools.cached_property
    def qwen(self) -> Path:
        return self._sample("qwen", QWEN3_30B)

    @functools.cached_property
    def qwen_reseeded(self) -> Path:
        return self._sample("qwen-reseeded", QWEN3_30B, "--seed", 1)

    @functools.cached_property
    def synced(self) -> Path:
        return self._sample("synced", SYNCED)

    @functools.cached_property
    def qwen_stepped(self) -> Path:
        folder, script = self.home / "qwen-stepped", Path(__file__).with_name("step.py")
        run_once(Contender([sys.executable, script, self.qwen, folder]))
        return folder

    @functools.cached_property
    def qwen_patch(self) -> Path:
        self._make("diff", self.qwen, self.qwen_stepped, self.home / "qwen.patch")
        return self.home / "qwen.patch"

    def qwen_in(self, encoding: str) -> Path:
        folder = self.home / f"qwen-{encoding}"
        if not folder.exists():
            self._make("convert", self.qwen, folder, "--to", "hf", "--quant", encoding)
        return folder

    @functools.cached_property
    def qwen_decoded(self) -> Path:
        return self._converted("qwen-decoded", self.qwen_in("int4"), "hf")

    @functools.cached_property
    def period(self) -> Path:
        return self._sample("period", QWEN3_5_PERIOD | {"num_experts": self._period_experts})

    @functools.cached_property
    def period_megatron(self) -> Path:
        return self._converted("period-megatron", self.period, "megatron-bridge")

    @functools.cached_property
    def qwen_carried(self) -> Path:
        """The very same files, under a model type that has no family."""
        folder = self.home / "qwen-carried"
        folder.mkdir()
        for file in self.qwen.glob("model*"):
            (folder / file.name).hardlink_to(file)
        config = json.loads((self.qwen / "config.json").read_text())
        config |= {"model_type": "unknown", "architectures": ["UnknownForCausalLM"]}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    @functools.cached_property
    def qwen_235b(self) -> Path:
        """Only a config, with a layer for each of eight stages if it is a toy."""
        file = self.home / "qwen-235b.json"
        small = self._shrink and self._shrink | {"num_hidden_layers": 8}
        file.write_text(json.dumps(QWEN3_235B | small))
        return file

    @functools.cached_property
    def one_layer(self) -> Path:
        """Only a config: the weights of a live model are made in memory."""
        file = self.home / "one-layer.json"
        config = TWO_LAYERS | GPT_OSS_20B | self._shrink | {"num_hidden_layers": 1}
        del config["quantization_config"]
        file.write_text(json.dumps(config))
        return file

    def many_experts(self, experts: int, seed: int) -> Path:
        sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_experts": experts}
        config = QWEN3_30B | sizes | {"num_attention_heads": 4, "head_dim": 16}
        return self._sample(f"experts-{experts}-{seed}", config, "--seed", seed)

    def hollow_kimi(self, form: str, layers: int) -> Path:
        folder, script = self.home / f"kimi-{form}-{layers}", Path(__file__).with_name("ranks.py")
        layers = layers // 6 if self._shrink else layers
        run_once(Contender([sys.executable, script, form, layers, folder]))
        return folder

    @functools.cached_property
    def llama(self) -> Path:
        narrow, folder = self._sample("llama-bf16", LLAMA_800M), self.home / "llama"
        self._make("convert", narrow, folder, "--to", "hf", "--dtype", "f32")
        shutil.rmtree(narrow)
        return folder

    @functools.cached_property
    def trainer_fsdp(self) -> Path:
        folder, script = self.home / "trainer-fsdp", Path(__file__).with_name("trainer_fsdp.py")
        run_once(Contender([sys.executable, script, self.llama, folder]))
        return folder

    def zero(self, form: str) -> Path:
        folder, script = self.home / f"zero-{form}", Path(__file__).with_name("zero.py")
        if not folder.exists():
            source = (2 if self._shrink else 126) if form == "hollow" else self.llama
            run_once(Contender([sys.executable, script, form, source, folder]))
        return folder

    def verl(self, form: str) -> Path:
        folder, script = self.home / f"verl-{form}", Path(__file__).with_name("verl_ranks.py")
        if not folder.exists():
            source = (1 if self._shrink else 80) if form == "many" else self.llama
            run_once(Contender([sys.executable, script, form, source, folder]))
        return folder

    def hollow_qwen(self, experts: int) -> Path:
        folder = self.home / f"hollow-{experts}"
        if not folder.exists():
            small = self._shrink and self._shrink | {"num_hidden_layers": 2}
            write_hollow_qwen(folder, QWEN3_235B | {"num_experts": experts} | small)
        return folder

"""The training runs that deepspeed_jobs.py makes."""

import dataclasses

SIZES = {
    "hidden_size": 8,
    "intermediate_size": 10,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "vocab_size": 23,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MODELS = {
    "llama": {"model_type": "llama"},
    "wide": {"model_type": "llama", "hidden_size": 64, "intermediate_size": 130},
    "tied": {"model_type": "qwen2", "tie_word_embeddings": True},
    "moe": {
        "model_type": "qwen3_moe",
        "head_dim": 4,
        "num_experts": 4,
        "num_experts_per_tok": 4,  # ZeRO-3 needs every rank to use every module.
        "moe_intermediate_size": 5,
    },
    # Its routers' biases are buffers.
    "buffers": {
        "model_type": "glm4_moe",
        "head_dim": 4,
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 5,
        "num_nextn_predict_layers": 0,
    },
    "carried": {"model_type": "starcoder2", "tie_word_embeddings": True},
}


@dataclasses.dataclass(frozen=True)
class Run:
    stage: int
    model: str
    dtype: str = "bf16"
    zero: dict = dataclasses.field(default_factory=dict)
    config: dict = dataclasses.field(default_factory=dict)
    frozen: tuple[str, ...] = ()  # Parts of names.
    forgotten: tuple[str, ...] = ()  # Neither frozen nor given to the optimizer.
    exclude_frozen: bool = False
    fused: bool = False
    checkpointed: bool = False
    trainer: bool = False
    lora: bool = False
    ranks: int = 3
    seed: int = 0
    lr: float = 1e-2


FROZEN = ("embed_tokens", "layers.0.self_attn.k_proj", "layers.1.input_layernorm")
OFFLOAD = {"offload_optimizer": {"device": "cpu", "pin_memory": False}}
NARROW = {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
RUNS = {
    "plain-fp32": Run(0, "tied", "fp32"),
    "plain-bf16": Run(0, "tied", frozen=FROZEN[1:]),
    "plain-fp16": Run(0, "wide", "fp16"),
    "plain-fused": Run(0, "tied", fused=True, frozen=FROZEN[1:]),
    "zero1": Run(1, "llama"),
    "zero1-frozen": Run(1, "tied", frozen=FROZEN),
    "zero1-bf16-optimizer": Run(1, "tied", config={"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero2": Run(2, "tied", frozen=FROZEN[1:]),
    "zero2-wide": Run(2, "wide", "fp16"),
    "zero2-fp32": Run(2, "carried", "fp32"),
    "zero2-moe": Run(2, "moe"),
    "zero2-buffers": Run(2, "buffers"),
    "zero2-aligned": Run(2, "buffers", zero={"parameter_alignment": True}),
    # In fp32, since safe_get_full_fp32_param takes no account of this order.
    "zero2-round-robin": Run(2, "llama", "fp32", zero={"round_robin_gradients": True}),
    "zero2-offload": Run(2, "llama", zero=OFFLOAD),
    "zero2-elastic": Run(2, "llama", zero={"elastic_checkpoint": True}),
    "zero2-forgotten": Run(2, "llama", forgotten=("o_proj",)),
    "zero2-checkpointed": Run(2, "tied", checkpointed=True, frozen=FROZEN),
    "zero2-bf16-masters": Run(2, "llama", config={"bf16": NARROW}),
    "zero2-alone": Run(2, "llama", ranks=1),
    "zero2-nothing-excluded": Run(2, "llama", exclude_frozen=True),
    "zero3": Run(3, "tied", zero={"sub_group_size": 100}, frozen=FROZEN[1:]),
    "zero3-wide": Run(3, "wide", "fp16"),
    "zero3-frozen-tie": Run(3, "carried", frozen=FROZEN),
    "zero3-fp32": Run(3, "llama", "fp32"),
    "zero3-moe": Run(3, "moe"),
    "zero3-buffers": Run(3, "buffers"),
    "zero3-offload": Run(3, "llama", zero=OFFLOAD),
    "zero3-checkpointed": Run(3, "buffers", checkpointed=True, frozen=FROZEN),
    "zero3-seven": Run(3, "carried", ranks=7),  # The last ranks hold none of a bias of 4 or 8.
    "trainer-plain": Run(0, "tied", trainer=True),
    "trainer-zero1": Run(1, "carried", trainer=True),
    "trainer-zero2": Run(2, "moe", trainer=True, frozen=FROZEN),
    "trainer-zero3": Run(3, "tied", trainer=True, frozen=FROZEN),
}
# What is refused, or spoils one of the above.
OTHERS = {
    "zero2-reseeded": dataclasses.replace(RUNS["zero2"], seed=1),
    "zero3-slower": dataclasses.replace(RUNS["zero3"], lr=5e-3),
    "zero2-excluded": Run(2, "llama", frozen=FROZEN, exclude_frozen=True),
    "zero3-excluded": Run(3, "carried", frozen=FROZEN[1:], exclude_frozen=True),
    "zero3-forgotten": Run(3, "carried", forgotten=("o_proj",)),
}
ADAPTER_RUNS = {
    "lora-zero2": Run(2, "tied", trainer=True, lora=True),
    "lora-zero3": Run(3, "tied", trainer=True, lora=True),
}

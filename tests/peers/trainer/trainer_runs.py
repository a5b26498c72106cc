"""The runs that trainer_jobs.py makes."""

import dataclasses

RANKS = 3  # It divides none of the sizes below.
STEPS = 10  # Step 9 is saved too, and sorts later as text.
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 50,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
MODELS = {
    "tied": {"model_type": "qwen2", "tie_word_embeddings": True},
    "moe": {
        "model_type": "qwen3_moe",
        "head_dim": 8,
        "moe_intermediate_size": 16,
        "num_experts": 2,
        "num_experts_per_tok": 2,
    },
    "carried": {"model_type": "phi3"},
    "carried-tied": {"model_type": "gemma2", "head_dim": 8, "tie_word_embeddings": True},
}
SHARDED = {"state_dict_type": "SHARDED_STATE_DICT"}


@dataclasses.dataclass(frozen=True)
class Run:
    trainer: str
    model: str
    step: str  # The folder that Reloom should say it took.
    fsdp: dict | None = None
    final: bool = False  # The model is also saved in the root.
    compiled: bool = False
    lora: bool = False


RUNS = {
    "ddp": Run("trainer", "tied", "checkpoint-10"),
    "final": Run("trainer", "moe", "", final=True),
    "fsdp-moe": Run("trainer", "moe", "checkpoint-10", SHARDED | {"activation_checkpointing": "1"}),
    "fsdp-tied": Run("trainer", "tied", "checkpoint-10", SHARDED),
    "fsdp-full": Run("trainer", "moe", "checkpoint-10", {"state_dict_type": "FULL_STATE_DICT"}),
    "fsdp-carried": Run("trainer", "carried", "checkpoint-10", SHARDED),
    "trl": Run("trl", "moe", "checkpoint-10"),
    "trl-fsdp": Run("trl", "carried-tied", "checkpoint-10", SHARDED),
    "accelerate": Run("accelerate", "tied", "checkpoint_9", compiled=True),
    "accelerate-fsdp": Run("accelerate", "moe", "checkpoint_9", SHARDED),
    "accelerate-full": Run(
        "accelerate", "carried", "checkpoint_9", {"state_dict_type": "FULL_STATE_DICT"}
    ),
}
ADAPTER_RUNS = {
    "lora": Run("trainer", "tied", "checkpoint-10", lora=True),
    "lora-trl": Run("trl", "carried", "checkpoint-10", lora=True),
    "lora-fsdp": Run("trainer", "tied", "checkpoint-10", SHARDED, lora=True),
    "lora-fsdp-full": Run(
        "trainer", "moe", "checkpoint-10", {"state_dict_type": "FULL_STATE_DICT"}, lora=True
    ),
}

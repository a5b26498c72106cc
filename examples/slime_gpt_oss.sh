#!/usr/bin/env bash
# GRPO on gpt-oss-20b with slime, on one node of eight GPUs. See docs/trainers.md.
#
# Run it in slime's folder and environment, with Reloom installed there:
#   slime_gpt_oss.sh openai/gpt-oss-20b /data/run --prompt-data prompts.jsonl --rm-type math
# Flags after the first two arguments go to slime, and outrank those here.
set -euo pipefail
model=${1:?give the model, as a folder or a hub id}
run=${2:?give a folder for the run}
shift 2

# The released experts are MXFP4, and a server that starts from those drops bf16 updates.
mkdir -p "$run"
[[ -d $run/bf16 ]] || reloom convert "$model" "$run/bf16" --to hf --dtype bf16

# slime's Megatron has no flags for YaRN. The provider adds it and the window, from the config.
model_flags=(
  --num-layers 24 --hidden-size 2880 --ffn-hidden-size 2880 --moe-ffn-hidden-size 2880
  --num-attention-heads 64 --group-query-attention --num-query-groups 8 --kv-channels 64
  --num-experts 32 --moe-router-topk 4
  --vocab-size 201088 --untie-embeddings-and-output-weights
  --normalization RMSNorm --norm-epsilon 1e-5 --softmax-type learnable
  --position-embedding-type rope --rotary-base 150000 --max-position-embeddings 131072
  --quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 7
  --hidden-dropout 0 --attention-dropout 0 --no-bias-dropout-fusion
  --moe-router-load-balancing-type none --moe-router-dtype fp32
  --moe-grouped-gemm --moe-token-dispatcher-type alltoall
  --expert-tensor-parallel-size 1 # Megatron cannot split experts that have biases.
)

# The first start loads --ref-load. Later ones resume from --load.
checkpoint_flags=(
  --hf-checkpoint "$run/bf16" --ref-load "$run/bf16"
  --load "$run/megatron" --save "$run/megatron" --save-interval 20
  --save-hf "$run/hf-{rollout_id}"
)

# SGLang's loader for bf16 GPT-OSS has no expert parallelism, so each engine has one GPU.
layout_flags=(
  --actor-num-nodes 1 --actor-num-gpus-per-node 8 --colocate
  --pipeline-model-parallel-size 2 --expert-model-parallel-size 4
  --rollout-num-gpus-per-engine 1 --sglang-mem-fraction-static 0.7
  --use-dynamic-batch-size --max-tokens-per-gpu 4096
  --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
)

training_flags=(
  --advantage-estimator grpo --apply-chat-template --lr 1e-6 --lr-decay-style constant
  --num-rollout 100 --rollout-batch-size 16 --n-samples-per-prompt 8 --global-batch-size 128
  --rollout-max-response-len 2048
)

export CUDA_DEVICE_MAX_CONNECTIONS=1
exec python3 train.py \
  --custom-megatron-init-path reloom.slime.init \
  --custom-model-provider-path reloom.slime.model_provider \
  "${model_flags[@]}" "${checkpoint_flags[@]}" "${layout_flags[@]}" "${training_flags[@]}" "$@"

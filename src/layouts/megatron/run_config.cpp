// Writes Megatron-Bridge's run_config.yaml. It holds what Bridge sets for the model and what its
// loaders read. Other fields keep the defaults of whichever version loads it.

#include <numeric>

#include "base/json.h"
#include "layouts/megatron/launch.h"
#include "layouts/megatron/model_fields.h"
#include "layouts/megatron/yaml.h"

namespace reloom {
namespace {

Json instance_of(const char* name) { return {{"_target_", name}}; }
Json reference_to(const char* name) { return {{"_target_", name}, {"_call_", false}}; }

Json torch_dtype(DType dtype) {
  if (dtype == DType::kBF16) return reference_to("torch.bfloat16");
  return reference_to(dtype == DType::kF16 ? "torch.float16" : "torch.float32");
}

// How Bridge chooses to train each family. None of it changes the logits.
Json training_choices(const std::string& family, const Json& config) {
  const Json qwen = {{"autocast_dtype", torch_dtype(DType::kBF16)}};
  Json choices = {
      {"gpt_oss",
       {{"bias_activation_fusion", true},
        {"moe_router_load_balancing_type", "none"},
        {"moe_aux_loss_coeff",
         optional_value<double>(config, "router_aux_loss_coef").value_or(0.001)}}},
      {"llama",
       {{"apply_rope_fusion", true},
        {"bias_activation_fusion", true},
        {"bias_dropout_fusion", true},
        {"persist_layer_norm", true}}},
      {"qwen2", qwen},
      {"qwen3", qwen},
      {"qwen3_moe",
       {{"moe_router_load_balancing_type", "aux_loss"}, {"moe_aux_loss_coeff", 0.001}}},
  };
  choices["qwen3_moe"].update(qwen);
  return choices.value(family, Json::object());
}

Json provider(const Architecture& model, const Json& config, const MegatronLaunch& launch) {
  const bool clamped = model.activation == Activation::kClampedSwiGlu;
  Json fields = megatron_model_fields(model, launch);
  fields.update(training_choices(model.family, config));
  fields.update({
      {"_target_", model.latent ? "megatron.bridge.models.mla_provider.MLAModelProvider"
                                : "megatron.bridge.models.gpt_provider.GPTModelProvider"},
      {"activation_func", reference_to(clamped ? "megatron.core.fusions.fused_bias_geglu.quick_gelu"
                                               : "torch.nn.functional.silu")},
      {"params_dtype", torch_dtype(launch.dtype)},
      {"make_vocab_size_divisible_by", std::gcd(model.vocab, std::int64_t{128})},
      {"init_method_std", optional_value<double>(config, "initializer_range").value_or(0.02)},
      {"attention_dropout", optional_value<double>(config, "attention_dropout").value_or(0)},
      {"tensor_model_parallel_size", 1},
      {"pipeline_model_parallel_size", 1},
  });
  if (needs_reloom_spec(model)) {
    fields["transformer_layer_spec"] = reference_to("reloom.megatron.layer_spec");
    fields["mtp_layer_spec_transform"] = reference_to("reloom.megatron.mend_attention");
    fields["attention_latent_norm_epsilon"] = LatentAttention::kNormEps;
  }
  if (!model.any_layer(&LayerRole::moe)) return fields;
  fields.update({{"moe_grouped_gemm", true},
                 {"moe_permute_fusion", true},
                 {"moe_token_dispatcher_type", "alltoall"}});
  if (!model.every_layer(&LayerRole::moe) && !needs_reloom_spec(model)) {
    // The provider's default spec gives every layer experts, whatever moe_layer_freq says.
    fields["transformer_layer_spec"] = {
        {"_target_", "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec"},
        {"_partial_", true},
        {"use_transformer_engine", true}};
  }
  return fields;
}

}  // namespace

Json bridge_train_state() {
  // Bridge calls item() on each. These constructors need no storage, and pass weights_only.
  const auto zero = [](const char* type) -> Json {
    return {{"__class__", type}, {"__args__", Json::array({Json::array({0})})}};
  };
  Json state = {{"floating_point_operations_so_far", zero("torch.DoubleTensor")}};
  for (const char* count :
       {"step", "consumed_train_samples", "consumed_valid_samples", "skipped_train_samples"}) {
    state[count] = zero("torch.LongTensor");
  }
  for (const char* flag : {"do_train", "do_valid", "do_test"})
    state[flag] = zero("torch.BoolTensor");
  return state;
}

std::string bridge_run_config(const Architecture& architecture, const Json& config,
                              const MegatronLaunch& launch) {
  check_megatron_can_run(architecture, launch);
  Json run = instance_of("megatron.bridge.training.config.ConfigContainer");
  run["model"] = provider(architecture, config, launch);
  run["checkpoint"] = instance_of("megatron.bridge.training.config.CheckpointConfig");
  run["checkpoint"].update({{"ckpt_format", "torch_dist"},
                            {"fully_parallel_save", true},
                            {"save_optim", false},
                            {"save_rng", false}});
  // The container has no defaults for these sections.
  run["logger"] = instance_of("megatron.bridge.training.config.LoggerConfig");
  run["optimizer"] = instance_of("megatron.core.optimizer.optimizer_config.OptimizerConfig");
  for (const char* section : {"dataset", "scheduler", "tokenizer", "train"}) run[section] = nullptr;
  return yaml_text(run);
}

}  // namespace reloom

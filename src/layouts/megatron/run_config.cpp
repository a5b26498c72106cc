// Writes Megatron-Bridge's run_config.yaml. It holds what Bridge sets for the model and what its
// loaders read. Other fields keep the defaults of whichever version loads it.

#include <numeric>

#include "base/json.h"
#include "layouts/megatron/launch.h"
#include "layouts/megatron/yaml.h"
#include "models/family.h"
#include "models/launch.h"
#include "models/modules/decoder.h"

namespace reloom {
namespace {

Json instance_of(const char* name) { return {{"_target_", name}}; }

Json torch_dtype(DType dtype) {
  if (dtype == DType::kBF16) return reference_to("torch.bfloat16");
  return reference_to(dtype == DType::kF16 ? "torch.float16" : "torch.float32");
}

Json provider(const Model& model, const Json& config, const MegatronLaunch& asked) {
  const Launch launch = describe_launch(model, asked);
  const FamilyInMegatron& family = model.settings().family->megatron;
  Json fields = launch.fields;
  fields.update({
      {"_target_", "megatron.bridge.models.gpt_provider.GPTModelProvider"},
      {"params_dtype", torch_dtype(asked.dtype)},
      {"make_vocab_size_divisible_by", std::gcd(model.settings()[kVocab], std::int64_t{128})},
      {"init_method_std", optional_value<double>(config, "initializer_range").value_or(0.02)},
      {"attention_dropout", optional_value<double>(config, "attention_dropout").value_or(0)},
      {"tensor_model_parallel_size", 1},
      {"pipeline_model_parallel_size", 1},
  });
  fields.update(launch.provider);
  fields.update(parse_json(family.provider));
  for (const auto& [field, key] : family.provider_keys) {
    if (const auto value = optional_value<double>(config, key)) fields[field] = *value;
  }
  if (family.finish_run_config != nullptr) family.finish_run_config(config, fields);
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

std::string bridge_run_config(const Model& model, const Json& config,
                              const MegatronLaunch& launch) {
  check_megatron_can_run(model, launch);
  Json run = instance_of("megatron.bridge.training.config.ConfigContainer");
  run["model"] = provider(model, config, launch);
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

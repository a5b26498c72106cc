#include <array>

#include "base/json.h"
#include "models/family.h"

namespace reloom {
namespace {

void read(const Json& config, Architecture& model) {
  require_silu(config);
  const bool sliding = find_value(config, "sliding_window") != nullptr;
  if (sliding) model.window = read_size(config, "sliding_window");
  for (LayerRole& role : model.layers) role = {.moe = true, .sliding = sliding};
  model.experts = read_expert_count(config);
  model.expert_width = model.dense_width;
  model.experts_per_token = read_size(config, "num_experts_per_tok");
  model.normalize_top_k = true;
}

void write(const Architecture& model, Json& config) {
  config["sliding_window"] = model.any_layer(&LayerRole::sliding) ? Json(model.window) : Json();
  config["intermediate_size"] = model.expert_width;
  config["num_local_experts"] = model.experts;
  config.erase("num_experts");
  config["num_experts_per_tok"] = model.experts_per_token;
}

constexpr std::array kForms = {ExpertForm::kPerExpert, ExpertForm::kFused};

}  // namespace

const Family kMixtral = {
    .model_type = "mixtral",
    .class_name = "MixtralForCausalLM",
    .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072,
                    "rms_norm_eps": 1e-5, "default_theta": 1e6, "num_experts_per_tok": 2})",
    .read = read,
    .write = write,
    .router_name = "gate",
    .expert_forms = kForms,
    .per_expert_names = {.module = "block_sparse_moe", .gate = "w1", .up = "w3", .down = "w2"},
};

}  // namespace reloom

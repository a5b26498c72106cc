#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/json.h"
#include "models/family.h"

namespace reloom {
namespace {

// `sliding_window` counts only with `use_sliding_window`.
void read_window(const Json& config, Architecture& model, std::int64_t first_sliding_layer) {
  if (!optional_value<bool>(config, "use_sliding_window").value_or(false) ||
      find_value(config, "sliding_window") == nullptr) {
    return;
  }
  model.window = read_size(config, "sliding_window");
  for (std::int64_t layer = 0; LayerRole & role : model.layers) {
    role.sliding = layer++ >= first_sliding_layer;
  }
}

void write_window(const Architecture& model, Json& config) {
  const bool sliding = model.any_layer(&LayerRole::sliding);
  config["use_sliding_window"] = sliding;
  if (sliding) config["sliding_window"] = model.window;
}

void read_dense(const Json& config, Architecture& model) {
  require_silu(config);
  read_window(config, model,
              optional_value<std::int64_t>(config, "max_window_layers").value_or(28));
  read_layer_types(config, model);
  if (model.window == 0 && model.any_layer(&LayerRole::sliding)) {
    fail("'layer_types' has sliding layers, but 'use_sliding_window' or 'sliding_window' is unset");
  }
}

void write_dense(const Architecture& model, Json& config) {
  write_window(model, config);
  if (model.any_layer(&LayerRole::sliding) || config.contains("layer_types")) {
    config["layer_types"] = layer_types(model);
  }
}

void read_qwen3_attention(const Json& config, Architecture& model) {
  model.qkv_bias = optional_value<bool>(config, "attention_bias").value_or(false);
  model.output_bias = model.qkv_bias;
  model.qk_norm = true;
}

void read_qwen2(const Json& config, Architecture& model) {
  read_dense(config, model);
  model.qkv_bias = true;
}

void read_qwen3(const Json& config, Architecture& model) {
  read_dense(config, model);
  read_qwen3_attention(config, model);
}

void write_qwen3(const Architecture& model, Json& config) {
  write_dense(model, config);
  config["attention_bias"] = model.qkv_bias;
}

void read_moe(const Json& config, Architecture& model) {
  require_silu(config);
  read_window(config, model, 0);
  read_qwen3_attention(config, model);
  model.experts = read_expert_count(config);
  model.expert_width = read_size(config, "moe_intermediate_size");
  model.experts_per_token = read_size(config, "num_experts_per_tok");
  model.normalize_top_k = optional_value<bool>(config, "norm_topk_prob").value_or(false);

  const std::int64_t step = read_size(config, "decoder_sparse_step");
  for (std::int64_t layer = 0; LayerRole & role : model.layers) role.moe = ++layer % step == 0;
  if (const Json* dense = find_value(config, "mlp_only_layers")) {
    if (!dense->is_array()) fail("'mlp_only_layers' should be a list, not {}", json_brief(*dense));
    for (const Json& entry : *dense) {
      const auto layer = static_cast<size_t>(json_as<std::int64_t>(entry, "mlp_only_layers"));
      if (layer < model.layers.size()) model.layers[layer].moe = false;
    }
  }
}

void write_moe(const Architecture& model, Json& config) {
  write_window(model, config);
  config["attention_bias"] = model.qkv_bias;
  // transformers 4 ignores the other spelling and assumes 128.
  config["num_experts"] = model.experts;
  config.erase("num_local_experts");
  config["moe_intermediate_size"] = model.expert_width;
  config["num_experts_per_tok"] = model.experts_per_token;
  config["norm_topk_prob"] = model.normalize_top_k;
  config["decoder_sparse_step"] = 1;
  Json& dense = config["mlp_only_layers"] = Json::array();
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    if (!model.layers[layer].moe) dense.push_back(layer);
  }
}

constexpr std::array kForms = {ExpertForm::kPerExpert, ExpertForm::kFused};

}  // namespace

const Family kQwen2 = {
    .model_type = "qwen2",
    .class_name = "Qwen2ForCausalLM",
    .defaults =
        R"({"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096})",
    .read = read_qwen2,
    .write = write_dense,
};

const Family kQwen3 = {
    .model_type = "qwen3",
    .class_name = "Qwen3ForCausalLM",
    .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "max_position_embeddings": 32768,
                    "sliding_window": 4096})",
    .read = read_qwen3,
    .write = write_qwen3,
};

const Family kQwen3Moe = {
    .model_type = "qwen3_moe",
    .class_name = "Qwen3MoeForCausalLM",
    .defaults = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768,
                    "sliding_window": 4096, "decoder_sparse_step": 1, "num_experts_per_tok": 8})",
    .read = read_moe,
    .write = write_moe,
    .router_name = "gate",
    .expert_forms = kForms,
};

}  // namespace reloom

#include <array>

#include "base/error.h"
#include "base/json.h"
#include "models/family.h"

namespace reloom {
namespace {

void read(const Json& config, Architecture& model) {
  for (size_t layer = 0; layer < model.layers.size(); ++layer) {
    model.layers[layer] = {.moe = true, .sliding = layer % 2 == 0};
  }
  read_layer_types(config, model);
  if (model.any_layer(&LayerRole::sliding)) model.window = read_size(config, "sliding_window");
  model.qkv_bias = model.output_bias = required_value<bool>(config, "attention_bias");
  model.sinks = true;

  model.activation = Activation::kClampedSwiGlu;
  model.swiglu_limit = required_value<double>(config, "swiglu_limit");
  if (model.swiglu_limit <= 0) fail("'swiglu_limit' is {}, not above 0", model.swiglu_limit);
  if (const auto alpha = optional_value<double>(config, "swiglu_alpha"); alpha && *alpha != 1.702) {
    fail("'swiglu_alpha' is {}; only 1.702 is supported", *alpha);
  }
  model.mlp_bias = true;

  model.experts = read_expert_count(config);
  model.expert_width = model.dense_width;
  model.experts_per_token = read_size(config, "num_experts_per_tok");
  model.normalize_top_k = true;
  model.router_bias = true;
}

void write(const Architecture& model, Json& config) {
  config["layer_types"] = layer_types(model);
  if (model.window != 0) config["sliding_window"] = model.window;
  config["attention_bias"] = model.qkv_bias;
  config["swiglu_limit"] = model.swiglu_limit;
  config["intermediate_size"] = model.expert_width;
  config["num_local_experts"] = model.experts;
  config.erase("num_experts");
  config["num_experts_per_tok"] = model.experts_per_token;
  // transformers ignores this twin, but engines have read it.
  if (config.contains("experts_per_token")) config["experts_per_token"] = model.experts_per_token;
  // Here null would mean the released models' YaRN.
  if (config["rope_scaling"].is_null()) config["rope_scaling"] = {{"rope_type", "default"}};
}

constexpr std::array kForms = {ExpertForm::kInterleaved, ExpertForm::kMxfp4};

}  // namespace

const Family kGptOss = {
    .model_type = "gpt_oss",
    .class_name = "GptOssForCausalLM",
    .defaults = R"({
      "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072,
      "rms_norm_eps": 1e-5, "default_theta": 150000, "sliding_window": 128, "attention_bias": true,
      "swiglu_limit": 7, "num_experts_per_tok": 4,
      "default_rope": {"rope_type": "yarn", "factor": 32, "truncate": false,
                       "original_max_position_embeddings": 4096}})",
    .read = read,
    .write = write,
    .router_name = "router",
    .expert_forms = kForms,
};

}  // namespace reloom

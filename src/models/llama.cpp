#include "base/json.h"
#include "models/family.h"

namespace reloom {
namespace {

void read(const Json& config, Architecture& model) {
  require_silu(config);
  model.qkv_bias = optional_value<bool>(config, "attention_bias").value_or(false);
  model.output_bias = model.qkv_bias;
  model.mlp_bias = optional_value<bool>(config, "mlp_bias").value_or(false);
}

void write(const Architecture& model, Json& config) {
  config["attention_bias"] = model.qkv_bias;
  config["mlp_bias"] = model.mlp_bias;
}

}  // namespace

const Family kLlama = {
    .model_type = "llama",
    .class_name = "LlamaForCausalLM",
    .defaults = R"({"max_position_embeddings": 2048})",
    .read = read,
    .write = write,
};

}  // namespace reloom

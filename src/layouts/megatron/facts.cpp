#include "layouts/megatron/facts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "base/error.h"

namespace reloom {
namespace {

using std::int64_t;
using Scaling = Rope::Scaling;

constexpr int64_t kMaxLayers = 4096;

constexpr std::array<std::pair<Scaling, const char*>, 4> kRopeTypes{{{Scaling::kNone, "default"},
                                                                     {Scaling::kLinear, "linear"},
                                                                     {Scaling::kYarn, "yarn"},
                                                                     {Scaling::kLlama3, "llama3"}}};

// When a fact bears on the logits.
enum class When : std::uint8_t {
  kAlways,
  kNever,
  kDense,
  kMoe,
  kSliding,
  kClamped,
  kScaled,
  kStretched,  // YaRN and Llama 3.
  kYarn,
  kLlama3,
  kLatent,
  kSigmoid,
};

// Calls visit(name, when, field) for each fact that is one field of the Architecture.
template <typename Model, typename Visit>
void each_field(Model& model, const Visit& visit) {
  visit(fact::kVocab, When::kAlways, model.vocab);
  visit("hidden_size", When::kAlways, model.hidden);
  visit(fact::kMaxPositions, When::kNever, model.max_positions);
  visit("rms_norm_eps", When::kAlways, model.norm_eps);
  visit("tie_word_embeddings", When::kAlways, model.tied_embeddings);
  visit("num_attention_heads", When::kAlways, model.heads);
  visit("num_key_value_heads", When::kAlways, model.kv_heads);
  visit("head_dim", When::kAlways, model.head_dim);
  visit("sliding_window", When::kSliding, model.window);
  visit(fact::kQkvBias, When::kAlways, model.qkv_bias);
  visit(fact::kOutputBias, When::kAlways, model.output_bias);
  visit(fact::kQkNorm, When::kAlways, model.qk_norm);
  visit(fact::kSinks, When::kAlways, model.sinks);
  visit(fact::kUnrotated, When::kAlways, model.unrotated_dim);
  visit("rope_interleave", When::kLatent, model.interleaved_rotary);
  if (model.latent) {
    visit("q_lora_rank", When::kLatent, model.latent->query_rank);
    visit("kv_lora_rank", When::kLatent, model.latent->rank);
    visit("v_head_dim", When::kLatent, model.latent->value_dim);
  }
  visit("rope_theta", When::kAlways, model.rope.theta);
  visit(fact::kRopeFactor, When::kScaled, model.rope.factor);
  visit(fact::kRopePositions, When::kStretched, model.rope.original_positions);
  visit("rope_scaling.beta_fast", When::kYarn, model.rope.beta_fast);
  visit("rope_scaling.beta_slow", When::kYarn, model.rope.beta_slow);
  visit("rope_scaling.truncate", When::kYarn, model.rope.truncate);
  visit("rope_scaling.low_freq_factor", When::kLlama3, model.rope.low_freq_factor);
  visit("rope_scaling.high_freq_factor", When::kLlama3, model.rope.high_freq_factor);
  visit("swiglu_limit", When::kClamped, model.swiglu_limit);
  visit("mlp_bias", When::kAlways, model.mlp_bias);
  visit("intermediate_size", When::kDense, model.dense_width);
  visit("num_experts", When::kMoe, model.experts);
  visit("moe_intermediate_size", When::kMoe, model.expert_width);
  visit("num_experts_per_tok", When::kMoe, model.experts_per_token);
  visit("norm_topk_prob", When::kMoe, model.normalize_top_k);
  visit(fact::kRouterBias, When::kMoe, model.router_bias);
  visit(fact::kSigmoid, When::kMoe, model.sigmoid_router);
  visit(fact::kSharedWidth, When::kSigmoid, model.shared_width);
  visit("routed_scaling_factor", When::kSigmoid, model.routed_scale);
  visit("n_group", When::kSigmoid, model.expert_groups);
  visit("topk_group", When::kSigmoid, model.groups_per_token);
}

// For the names and types of all the fields.
Architecture with_every_field() {
  Architecture model;
  model.latent.emplace();
  return model;
}

bool has_layer(const Json& facts, const char* pattern, int value) {
  const Json* layers = find_value(facts, pattern);
  return layers != nullptr && std::find(layers->begin(), layers->end(), value) != layers->end();
}

bool applies(When when, const Json& facts) {
  const std::string rope = optional_value<std::string>(facts, fact::kRopeType).value_or("default");
  switch (when) {
    case When::kAlways:
      return true;
    case When::kNever:
      return false;
    case When::kDense:
      return has_layer(facts, fact::kMoeLayers, 0);
    case When::kMoe:
      return has_layer(facts, fact::kMoeLayers, 1);
    case When::kSliding:
      return has_layer(facts, fact::kSlidingLayers, 1);
    case When::kClamped:
      return optional_value<bool>(facts, fact::kClamped).value_or(false);
    case When::kScaled:
      return rope != "default";
    case When::kStretched:
      return rope == "yarn" || rope == "llama3";
    case When::kYarn:
      return rope == "yarn";
    case When::kLlama3:
      return rope == "llama3";
    case When::kLatent:
      return optional_value<bool>(facts, fact::kLatent).value_or(false);
    case When::kSigmoid:
      return has_layer(facts, fact::kMoeLayers, 1) &&
             optional_value<bool>(facts, fact::kSigmoid).value_or(false);
  }
  return true;
}

Scaling scaling_named(const std::string& type) {
  for (const auto& [scaling, name] : kRopeTypes) {
    if (type == name) return scaling;
  }
  fail("the rope_type {} is not supported; default, linear, yarn and llama3 are", type);
}

void set_roles(Architecture& model, const Json& facts, const char* name, bool LayerRole::*trait) {
  const Json& pattern = facts.at(name);
  if (pattern.size() != model.layers.size()) {
    fail("{} covers {} layers, but {} is {}", name, pattern.size(), fact::kLayers,
         model.layers.size());
  }
  for (size_t i = 0; i < pattern.size(); ++i) model.layers[i].*trait = pattern[i] == 1;
}

// The config with its rope entry spread out under the names that facts have.
Json flattened(const Json& config) {
  Json flat = config;
  // As in transformers 5, rope_scaling wins.
  const Json* rope = find_value(config, "rope_scaling");
  if (rope == nullptr) rope = find_value(config, "rope_parameters");
  if (rope == nullptr) return flat;
  if (!rope->is_object()) fail("the rope settings should be an object, not {}", json_brief(*rope));
  if (const Json* type = find_value(*rope, "type")) flat[fact::kRopeType] = *type;
  for (const auto& [key, value] : rope->items()) {
    const bool top_level = key == "rope_theta" || key == "partial_rotary_factor";
    if (!value.is_null()) flat[top_level ? key : std::string(fact::kRopeScaling) + key] = value;
  }
  return flat;
}

void add_mscales(const Rope& rope, Json& facts) {
  facts[fact::kMscale] = megatron_mscale(rope);
  facts[fact::kMscaleAllDim] = rope.mscale_all_dim.value_or(0);
}

void add_partial_rope(const Json& flat, Json& facts) {
  if (optional_value<double>(flat, "partial_rotary_factor").value_or(1) != 1) {
    fail("partial_rotary_factor is read only from a whole config, with its model_type");
  }
  if (const auto type = optional_value<std::string>(flat, fact::kRopeType)) {
    scaling_named(*type);
    facts[fact::kRopeType] = *type;
  }
  Rope rope;
  rope.scaling = Scaling::kYarn;
  rope.attention_factor = optional_value<double>(flat, fact::kAttentionFactor);
  rope.mscale = optional_value<double>(flat, fact::kMscale);
  rope.mscale_all_dim = optional_value<double>(flat, fact::kMscaleAllDim);
  if (rope.attention_factor || rope.mscale || rope.mscale_all_dim) {
    rope.factor = required_value<double>(flat, fact::kRopeFactor);
    facts[fact::kAttentionFactor] = attention_factor_fact(rope.factor, rope.magnitude());
    add_mscales(rope, facts);
  }
}

void add_partial_patterns(const Json& config, std::optional<int64_t> layers, Json& facts) {
  if (const Json* types = find_value(config, "layer_types")) {
    if (!types->is_array()) fail("layer_types should be a list, not {}", json_brief(*types));
    Json& pattern = facts[fact::kSlidingLayers] = Json::array();
    for (const Json& type : *types) {
      if (type != "sliding_attention" && type != "full_attention") {
        fail("layer_types has {}, which is not supported", json_brief(type));
      }
      pattern.push_back(type == "sliding_attention" ? 1 : 0);
    }
  }
  const Json* dense = find_value(config, "mlp_only_layers");
  const auto step = optional_value<int64_t>(config, "decoder_sparse_step");
  if (!layers || (dense == nullptr && !step)) return;
  if (step.value_or(1) < 1) fail("decoder_sparse_step should be positive, not {}", *step);
  Json& pattern = facts[fact::kMoeLayers] = Json::array();
  for (int64_t i = 0; i < *layers; ++i) {
    const bool listed = dense != nullptr && std::count(dense->begin(), dense->end(), i) > 0;
    pattern.push_back(!listed && (i + 1) % step.value_or(1) == 0 ? 1 : 0);
  }
}

}  // namespace

Json facts_of(const Architecture& architecture) {
  Json facts = {{fact::kLayers, architecture.layers.size()},
                {fact::kMoeLayers, layer_pattern(architecture, &LayerRole::moe)},
                {fact::kSlidingLayers, layer_pattern(architecture, &LayerRole::sliding)},
                {fact::kClamped, architecture.activation == Activation::kClampedSwiGlu},
                {fact::kLatent, architecture.latent.has_value()}};
  const Rope& rope = architecture.rope;
  for (const auto& [scaling, name] : kRopeTypes) {
    if (scaling == rope.scaling) facts[fact::kRopeType] = name;
  }
  if (rope.scaling == Scaling::kYarn) {
    facts[fact::kAttentionFactor] = attention_factor_fact(rope.factor, rope.magnitude());
    if (architecture.latent) add_mscales(rope, facts);
  }
  each_field(architecture, [&](const char* name, When when, const auto& field) {
    // A config states these two even where they are unused.
    if (when == When::kNever || when == When::kDense || applies(when, facts)) facts[name] = field;
  });
  // A choice among all groups is no limit.
  if (applies(When::kSigmoid, facts) && facts["n_group"] == facts["topk_group"]) {
    facts["n_group"] = facts["topk_group"] = 1;
  }
  return facts;
}

Json facts_of_partial_config(const Json& config, std::optional<int64_t> layers) {
  Json flat = flattened(config);
  if (const Json* experts = find_value(config, "num_local_experts")) flat["num_experts"] = *experts;
  if (const auto bias = optional_value<bool>(config, "attention_bias")) {
    flat[fact::kQkvBias] = flat[fact::kOutputBias] = *bias;
  }
  Json facts = Json::object();
  const Architecture typed = with_every_field();
  each_field(typed, [&]<typename T>(const char* name, When, const T&) {
    if (const auto value = optional_value<T>(flat, name)) facts[name] = *value;
  });
  if (const auto count = optional_value<int64_t>(config, fact::kLayers)) {
    layers = checked_layer_count(*count);
    facts[fact::kLayers] = *count;
  }
  add_partial_rope(flat, facts);
  add_partial_patterns(config, layers, facts);
  return facts;
}

std::vector<std::string> deciding_facts(const Json& facts) {
  std::vector<std::string> names = {fact::kLayers,  fact::kMoeLayers, fact::kSlidingLayers,
                                    fact::kClamped, fact::kLatent,    fact::kRopeType};
  const Architecture typed = with_every_field();
  each_field(typed, [&](const char* name, When when, const auto&) {
    if (applies(when, facts)) names.emplace_back(name);
  });
  if (applies(When::kYarn, facts) && applies(When::kLatent, facts)) {
    names.insert(names.end(), {fact::kMscale, fact::kMscaleAllDim});
  } else if (applies(When::kYarn, facts) && facts.contains(fact::kAttentionFactor)) {
    names.emplace_back(fact::kAttentionFactor);
  }
  return names;
}

Architecture architecture_of(const Json& facts) {
  Architecture model;
  model.layers.resize(
      static_cast<size_t>(checked_layer_count(required_value<int64_t>(facts, fact::kLayers))));
  set_roles(model, facts, fact::kMoeLayers, &LayerRole::moe);
  set_roles(model, facts, fact::kSlidingLayers, &LayerRole::sliding);
  if (applies(When::kClamped, facts)) model.activation = Activation::kClampedSwiGlu;
  if (applies(When::kLatent, facts)) model.latent.emplace();
  model.rope.scaling = scaling_named(required_value<std::string>(facts, fact::kRopeType));
  each_field(model, [&]<typename T>(const char* name, When when, T& field) {
    if (when == When::kNever || applies(when, facts)) field = required_value<T>(facts, name);
  });
  model.dense_width =
      optional_value<int64_t>(facts, "intermediate_size").value_or(model.expert_width);
  const Json* magnitude = find_value(facts, fact::kAttentionFactor);
  if (Rope& rope = model.rope; applies(When::kYarn, facts) && model.latent) {
    rope.mscale = required_value<double>(facts, fact::kMscale);
    rope.mscale_all_dim = required_value<double>(facts, fact::kMscaleAllDim);
    const double wanted = megatron_yarn_magnitude(rope.factor, rope.mscale, rope.mscale_all_dim);
    if (!same_fact(wanted, rope.magnitude())) rope.attention_factor = wanted;
  } else if (applies(When::kYarn, facts) && magnitude != nullptr && magnitude->is_number()) {
    model.rope.attention_factor = magnitude->get<double>();
  }
  return model;
}

bool same_fact(const Json& first, const Json& second) {
  if (!first.is_number_float() || !second.is_number_float()) return first == second;
  const auto a = first.get<double>();
  return std::abs(a - second.get<double>()) <= 1e-7 * std::abs(a);
}

int64_t checked_layer_count(int64_t layers) {
  if (layers < 1 || layers > kMaxLayers) {
    fail("the number of layers should be between 1 and {}, not {}", kMaxLayers, layers);
  }
  return layers;
}

std::vector<int> layer_pattern(const Architecture& architecture, bool LayerRole::*trait) {
  std::vector<int> pattern;
  pattern.reserve(architecture.layers.size());
  for (const LayerRole& role : architecture.layers) pattern.push_back(role.*trait ? 1 : 0);
  return pattern;
}

double megatron_yarn_magnitude(double factor, std::optional<double> mscale,
                               std::optional<double> mscale_all_dim) {
  const double slope = factor <= 1 ? 0 : 0.1 * std::log(factor);
  if (!mscale || !mscale_all_dim) return 1 + slope;
  return (1 + slope * *mscale) / (1 + slope * *mscale_all_dim);
}

double megatron_mscale(const Rope& rope) {
  const double stated = rope.mscale.value_or(1);
  const double all_dim = rope.mscale_all_dim.value_or(0);
  if (rope.factor <= 1 ||
      same_fact(rope.magnitude(), megatron_yarn_magnitude(rope.factor, stated, all_dim))) {
    return stated;
  }
  const double slope = 0.1 * std::log(rope.factor);
  return (rope.magnitude() * (1 + slope * all_dim) - 1) / slope;
}

Json attention_factor_fact(double factor, double magnitude) {
  const bool usual = same_fact(magnitude, megatron_yarn_magnitude(factor, {}, {}));
  return usual ? Json(fact::kUsualAttentionFactor) : Json(magnitude);
}

}  // namespace reloom

#include "models/rope_config.h"

#include <cmath>

#include "base/choice.h"
#include "base/json.h"
#include "base/made_once.h"
#include "models/family.h"

namespace reloom {
namespace {

using Scaling = Rope::Scaling;

const Json& rope_settings(const Json& config) {
  const Json& none = made_once([] { return Json::object(); });
  for (const char* key : {"rope_scaling", "rope_parameters", "default_rope"}) {
    const Json* settings = find_value(config, key);
    if (settings == nullptr) continue;
    if (!settings->is_object())
      fail("'{}' should be an object, not {}", key, json_brief(*settings));
    for (const auto& item : settings->items()) {
      if (item.value().is_object()) fail("'{}' by layer type is not supported", key);
    }
    if (!settings->empty()) return *settings;
  }
  return none;
}

double read_positive(const Json& object, std::string_view key) {
  const auto value = required_value<double>(object, key);
  if (value <= 0) fail("'{}' is {}, not above 0", key, value);
  return value;
}

double read_theta(const Json& config, const Json& settings) {
  for (const Json* place : {&settings, &config}) {
    if (find_value(*place, "rope_theta") != nullptr) return read_positive(*place, "rope_theta");
  }
  const double fallback = read_positive(config, "default_theta");
  // This is what adding a model card's YaRN block to a config from transformers 5 gives.
  if (const Json* hidden = find_value(config, "rope_parameters")) {
    const double theta = optional_value<double>(*hidden, "rope_theta").value_or(fallback);
    if (theta != fallback) {
      fail(
          "'rope_scaling' hides 'rope_parameters', so transformers would use a rope_theta of {} "
          "and not {}. Put \"rope_theta\" at the top level",
          fallback, theta);
    }
  }
  return fallback;
}

void read_yarn(const Json& settings, Rope& rope) {
  // transformers takes 0 for absent.
  if (optional_value<double>(settings, "beta_fast").value_or(0) != 0) {
    rope.beta_fast = read_positive(settings, "beta_fast");
  }
  if (optional_value<double>(settings, "beta_slow").value_or(0) != 0) {
    rope.beta_slow = read_positive(settings, "beta_slow");
  }
  // And null for false.
  rope.truncate =
      optional_value<bool>(settings, "truncate").value_or(!settings.contains("truncate"));
  rope.attention_factor = optional_value<double>(settings, "attention_factor");
  rope.mscale = optional_value<double>(settings, "mscale");
  rope.mscale_all_dim = optional_value<double>(settings, "mscale_all_dim");
}

}  // namespace

Rope read_rope(const Json& config, std::int64_t max_positions) {
  const Json& settings = rope_settings(config);
  Rope rope;
  rope.theta = read_theta(config, settings);
  const auto older_type = optional_value<std::string>(settings, "type").value_or("default");
  rope.scaling = choose<Scaling>(
      "rope_type", optional_value<std::string>(settings, "rope_type").value_or(older_type),
      {{"default", Scaling::kNone},
       {"linear", Scaling::kLinear},
       {"yarn", Scaling::kYarn},
       {"llama3", Scaling::kLlama3}});
  if (rope.scaling == Scaling::kNone) return rope;
  rope.factor = read_positive(settings, "factor");
  if (rope.scaling == Scaling::kLinear) return rope;

  rope.original_positions = max_positions;
  constexpr std::string_view kOriginal = "original_max_position_embeddings";
  for (const Json* place : {&settings, &config}) {
    if (find_value(*place, kOriginal) != nullptr) {
      rope.original_positions = read_size(*place, kOriginal);
    }
  }
  if (rope.scaling == Scaling::kYarn) {
    read_yarn(settings, rope);
  } else {
    rope.low_freq_factor = read_positive(settings, "low_freq_factor");
    rope.high_freq_factor = read_positive(settings, "high_freq_factor");
  }
  return rope;
}

std::optional<double> read_rotary_share(const Json& config) {
  constexpr std::string_view kKey = "partial_rotary_factor";
  const auto outer = optional_value<double>(config, kKey);
  const auto inner = optional_value<double>(rope_settings(config), kKey);
  // Versions of transformers differ on which wins.
  if (outer && inner && *outer != *inner) {
    fail("'{}' is {} at the top level, but {} among the rope settings", kKey, *outer, *inner);
  }
  return outer ? outer : inner;
}

std::int64_t unrotated_dim(std::int64_t head_dim, double share) {
  if (share <= 0 || share > 1) {
    fail("the rotated share of a head is {}, but must be above 0 and at most 1", share);
  }
  return head_dim - static_cast<std::int64_t>(static_cast<double>(head_dim) * share);
}

double rotary_share(const Architecture& architecture) {
  const auto whole = static_cast<double>(architecture.head_dim);
  const auto rotated = static_cast<double>(architecture.rotary_dim());
  const double share = rotated / whole;
  return whole * share < rotated ? std::nextafter(share, 1.0) : share;
}

void write_rope(const Rope& rope, Json& config) {
  config.erase("rope_parameters");
  config.erase("original_max_position_embeddings");
  config["rope_theta"] = rope.theta;
  Json& settings = config["rope_scaling"] = nullptr;
  if (rope.scaling == Scaling::kNone) return;
  settings["factor"] = rope.factor;
  if (rope.scaling == Scaling::kLinear) {
    settings["rope_type"] = "linear";
    return;
  }
  settings["original_max_position_embeddings"] = rope.original_positions;
  if (rope.scaling == Scaling::kLlama3) {
    settings["rope_type"] = "llama3";
    settings["low_freq_factor"] = rope.low_freq_factor;
    settings["high_freq_factor"] = rope.high_freq_factor;
    return;
  }
  settings["rope_type"] = "yarn";
  settings["beta_fast"] = rope.beta_fast;
  settings["beta_slow"] = rope.beta_slow;
  settings["truncate"] = rope.truncate;
  if (rope.attention_factor) settings["attention_factor"] = *rope.attention_factor;
  if (rope.mscale) settings["mscale"] = *rope.mscale;
  if (rope.mscale_all_dim) settings["mscale_all_dim"] = *rope.mscale_all_dim;
}

}  // namespace reloom

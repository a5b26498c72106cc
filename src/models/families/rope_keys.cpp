// Reads `rope_theta` with `rope_scaling`, or `rope_parameters`, giving each the precedence that
// transformers 5 does. `default_theta` and `default_rope`, from a family's defaults, stand in for
// what is absent.

#include "base/error.h"
#include "base/json.h"
#include "base/made_once.h"
#include "models/config.h"
#include "models/families/rows.h"

namespace reloom {
namespace {

using Scaling = Rope::Scaling;

constexpr const char* kOriginalKey = "original_max_position_embeddings";

const Json& rope_object(const Json& config) {
  for (const char* name : {"rope_scaling", "rope_parameters", "default_rope"}) {
    const Json* object = find_value(config, name);
    if (object == nullptr) continue;
    if (!object->is_object()) fail("'{}' should be an object, not {}", name, json_brief(*object));
    if (!object->empty()) return *object;
  }
  return made_once([] { return Json::object(); });
}

double read_theta(const Json& config, const Json& object) {
  for (const Json* place : {&object, &config}) {
    if (find_value(*place, kTheta.name) != nullptr) return read_positive(*place, kTheta.name);
  }
  const double fallback = optional_value<double>(config, "default_theta").value_or(10000);
  if (fallback <= 0) fail("'default_theta' is {}, not above 0", fallback);
  // This is what adding a model card's YaRN block to a config from transformers 5 gives.
  if (const Json* hidden = find_value(config, "rope_parameters")) {
    const double theta = optional_value<double>(*hidden, kTheta.name).value_or(fallback);
    if (theta != fallback) {
      fail(
          "'rope_scaling' hides 'rope_parameters', so transformers would use a rope_theta of {} "
          "and not {}. Put \"rope_theta\" at the top level",
          fallback, theta);
    }
  }
  return fallback;
}

// From 5.18, transformers goes by the inner one, and saves a family's default beside it. Where it
// has no such default, nothing explains a difference, and its versions disagree on which wins.
std::optional<double> read_share(const Json& config, const Json& object, bool has_default) {
  const auto outer = optional_value<double>(config, kRotaryShare.name);
  const auto inner = optional_value<double>(object, kRotaryShare.name);
  if (outer && inner && *outer != *inner && !has_default) {
    fail("'{}' is {} at the top level, but {} among the rope settings", kRotaryShare.name, *outer,
         *inner);
  }
  return inner ? inner : outer;
}

std::string read_type(const Json& object) {
  const auto older = optional_value<std::string>(object, "type").value_or("default");
  return optional_value<std::string>(object, "rope_type").value_or(older);
}

void read_yarn(const Json& object, Settings& s) {
  for (const auto& [name, beta] : {std::pair{"beta_fast", kBetaFast}, {"beta_slow", kBetaSlow}}) {
    // transformers takes 0 for absent.
    if (optional_value<double>(object, name).value_or(0) != 0) {
      s.set(beta, read_positive(object, name));
    }
  }
  // And null for false.
  s.set(kTruncate, optional_value<bool>(object, "truncate").value_or(!object.contains("truncate")));
  copy_setting(object, "attention_factor", kAttentionFactor, s);
  copy_setting(object, "mscale", kMscale, s);
  copy_setting(object, "mscale_all_dim", kMscaleAllDim, s);
}

void read_scaling(const Json& config, const Json& object, Scaling scaling, Settings& s) {
  if (scaling == Scaling::kNone) return;
  s.set(kRopeFactor, read_positive(object, "factor"));
  if (scaling == Scaling::kLinear) return;
  s.set(kOriginalPositions, s[kMaxPositions]);
  for (const Json* place : {&object, &config}) {
    if (find_value(*place, kOriginalKey) != nullptr) {
      s.set(kOriginalPositions, read_size(*place, kOriginalKey));
    }
  }
  if (scaling == Scaling::kYarn) return read_yarn(object, s);
  s.set(kLowFreqFactor, read_positive(object, "low_freq_factor"));
  s.set(kHighFreqFactor, read_positive(object, "high_freq_factor"));
}

// All that may bear on a scaling that Reloom does not know, in one spelling.
std::string foreign_scaling(const Json& config, Json object, const Settings& s) {
  object["rope_type"] = read_type(object);
  object.erase("type");
  // These two are compared on their own, and transformers 5 moves them in here when it saves.
  object.erase(kTheta.name);
  object.erase(kRotaryShare.name);
  if (const Json* original = find_value(config, kOriginalKey)) object[kOriginalKey] = *original;
  if (object["rope_type"] == "longrope") object.emplace(kOriginalKey, s[kMaxPositions]);
  if (object["rope_type"] != "default") object[kMaxPositions.name] = s[kMaxPositions];
  return foreign_text(object);
}

void read_rope(const Json& config, std::optional<double> default_share, Settings& s) {
  const Json& object = rope_object(config);
  s.set(kTheta, read_theta(config, object));
  const std::optional<double> share = read_share(config, object, default_share.has_value());
  if (default_share) {
    // transformers fills in its default only where the key is absent. A null rotates a whole head.
    const double unstated = config.contains(kRotaryShare.name) ? 1 : *default_share;
    s.set(kRotaryShare, plain_rotary_share(s[kHeadDim], share.value_or(unstated)));
  } else if (share.value_or(1) != 1) {
    s.foreign[std::string(kRotaryShare.name)] = Json(*share).dump();
  }
  const std::string type = read_type(object);
  const std::optional<Scaling> scaling = scaling_named(type);
  const bool by_layer =
      std::ranges::any_of(object, [](const Json& item) { return item.is_object(); });
  if (!scaling || by_layer ||
      (s[kLatent] && scaling != Scaling::kNone && scaling != Scaling::kYarn)) {
    s.foreign[std::string(kRopeScaling)] = foreign_scaling(config, object, s);
    return;
  }
  s.set(kRopeType, type);
  read_scaling(config, object, *scaling, s);
}

// The older spelling alone: transformers 4 ignores the newer one without a word.
void write_rope(const Settings& s, Json& config) {
  const Rope rope = rope_of(s);
  config.erase("rope_parameters");
  config.erase(kOriginalKey);
  config[kTheta.name] = rope.theta;
  Json& object = config[kRopeScaling] = nullptr;
  if (rope.scaling == Scaling::kNone) return;
  object = {{"rope_type", s[kRopeType]}, {"factor", rope.factor}};
  if (rope.scaling == Scaling::kLinear) return;
  object[kOriginalKey] = rope.original_positions;
  if (rope.scaling == Scaling::kLlama3) {
    object["low_freq_factor"] = rope.low_freq_factor;
    object["high_freq_factor"] = rope.high_freq_factor;
    return;
  }
  object["beta_fast"] = rope.beta_fast;
  object["beta_slow"] = rope.beta_slow;
  object["truncate"] = rope.truncate;
  if (rope.attention_factor) object["attention_factor"] = *rope.attention_factor;
  if (rope.mscale) object["mscale"] = *rope.mscale;
  if (rope.mscale_all_dim) object["mscale_all_dim"] = *rope.mscale_all_dim;
  // The releases' own code, and engines, look for this.
  if (s[kLatent]) object["type"] = "yarn";
}

// RoPE by layer type. `both` is transformers 5's `rope_parameters`: an object for each type.

constexpr const char* kFullKey = "full_attention";
constexpr const char* kSlidingKey = "sliding_attention";

// What one type of layer has.
struct TypedRope {
  std::string type;
  double share = 1;
  bool proportional = false;
};

// Empty if Reloom cannot compute it.
std::optional<TypedRope> read_typed(const Json& config, const Json& object,
                                    std::optional<double> default_share) {
  TypedRope rope{read_type(object)};
  rope.proportional = rope.type == "proportional";
  const double usual = rope.type == "default" ? default_share.value_or(1) : 1;
  rope.share = optional_value<double>(object, kRotaryShare.name)
                   .value_or(optional_value<double>(config, kRotaryShare.name).value_or(usual));
  if (rope.proportional) {
    rope.type = optional_value<double>(object, "factor").value_or(1) == 1 ? "default" : "linear";
  }
  const bool nested =
      std::ranges::any_of(object, [](const Json& item) { return item.is_object(); });
  const bool partial = rope.share != 1 && !rope.proportional && !default_share;
  return nested || partial || !scaling_named(rope.type) ? std::nullopt : std::optional(rope);
}

const Json& rope_of_type(const Json& both, const char* own, const char* other, bool needed) {
  const Json* object = find_value(both, own);
  if (object == nullptr && !needed) object = find_value(both, other);
  if (object == nullptr) fail("'rope_parameters' has nothing for the {} layers", own);
  if (!object->is_object()) fail("'{}' should be an object, not {}", own, json_brief(*object));
  return *object;
}

void read_both(const Json& config, const Json& both, std::optional<double> default_share,
               Settings& s) {
  const auto keep_as_it_is = [&] { s.foreign[std::string(kRopeScaling)] = foreign_text(both); };
  const auto is_flat = [](const Json& item) { return !item.is_object() && !item.is_null(); };
  if (std::ranges::any_of(both, is_flat)) return keep_as_it_is();
  const Json& full = rope_of_type(both, kFullKey, kSlidingKey, s.any(kLayerTypes, kFullAttention));
  const Json& sliding = rope_of_type(both, kSlidingKey, kFullKey, has_sliding_layers(s));
  for (const auto& [object, theta] : {std::pair{&full, &kTheta}, {&sliding, &kSlidingTheta}}) {
    const bool own = find_value(*object, kTheta.name) != nullptr;
    s.set(*theta, read_positive(own ? *object : config, kTheta.name));
  }
  const std::optional<TypedRope> far = read_typed(config, full, default_share);
  const std::optional<TypedRope> near = read_typed(config, sliding, default_share);
  if (!far) return keep_as_it_is();
  const bool simple = near && (near->type == "default" || near->type == "linear") &&
                      (!near->proportional || near->share == 1);
  if (!simple && has_sliding_layers(s)) return keep_as_it_is();
  const int64_t head = s.find(kFullHeadDim).value_or(s[kHeadDim]);
  s.set(kRopeType, far->type);
  read_scaling(full, full, *scaling_named(far->type), s);
  s.set(kTurningShare, far->proportional ? plain_turning_share(head, far->share) : 1);
  s.set(kRotaryShare, far->proportional ? 1 : plain_rotary_share(head, far->share));
  if (!simple) return;
  s.set(kSlidingRotaryShare, plain_rotary_share(s[kHeadDim], near->share));
  s.set(kSlidingRopeFactor, near->type == "linear" ? read_positive(sliding, "factor") : 1);
}

void write_both(const Settings& s, bool with_shares, Json& config) {
  Json older = Json::object();
  write_rope(s, older);
  Json full = older[kRopeScaling];
  full.emplace("rope_type", "default");
  full[kTheta.name] = s[kTheta];
  Json sliding = {{"rope_type", "default"},
                  {kTheta.name, s.find(kSlidingTheta).value_or(s[kTheta])}};
  if (s[kSlidingRopeFactor] != 1) {
    sliding.update({{"rope_type", "linear"}, {"factor", s[kSlidingRopeFactor]}});
  }
  if (with_shares) {
    full[kRotaryShare.name] = s[kRotaryShare];
    sliding[kRotaryShare.name] = s[kSlidingRotaryShare];
  }
  if (s[kTurningShare] != 1) {
    full.update({{"rope_type", "proportional"}, {kRotaryShare.name, s[kTurningShare]}});
  }
  config.erase(kRopeScaling);
  config["rope_parameters"] = {{kFullKey, full}, {kSlidingKey, sliding}};
}

// As transformers 5 completes Gemma 3's.
Json from_global_and_local(const Json& config) {
  const Json* stated = find_value(config, "rope_parameters");
  Json both = stated == nullptr ? Json::object() : *stated;
  if (!both.is_object()) fail("'rope_parameters' should be an object, not {}", json_brief(both));
  for (const auto& [type, name, usual] :
       {std::tuple{kFullKey, kTheta.name, 1e6}, {kSlidingKey, kSlidingTheta.name, 1e4}}) {
    Json& own = both[type];
    if (!own.is_null() && !own.is_object())
      fail("'{}' should be an object, not {}", type, json_brief(own));
    if (type == kFullKey && find_value(config, kRopeScaling) != nullptr) {
      const Json& scaling = rope_object(config);
      own.update(scaling);
      // transformers 5 overlooks the older `type` here, which 4 and Megatron-Bridge go by.
      if (scaling.contains("type")) own["rope_type"] = read_type(scaling);
    }
    own.emplace(kTheta.name, optional_value<double>(config, name).value_or(usual));
  }
  return both;
}

}  // namespace

ConfigRow rope_by_layer_type(std::optional<double> default_share) {
  return {[=](const Json& config, Settings& s) {
            read_both(config, rope_object(config), default_share, s);
          },
          [=](const Settings& s, Json& config) {
            if (!has_foreign_rope(s)) write_both(s, default_share.has_value(), config);
          }};
}

ConfigRow global_and_local_rope() {
  return {[](const Json& config, Settings& s) {
            read_both(config, from_global_and_local(config), {}, s);
          },
          [](const Settings& s, Json& config) {
            if (has_foreign_rope(s)) return;
            write_rope(s, config);
            if (s.has(kSlidingTheta)) config[kSlidingTheta.name] = s[kSlidingTheta];
            if (s[kTurningShare] != 1 || s[kSlidingRopeFactor] != 1) write_both(s, false, config);
          }};
}

bool has_foreign_rope(const Settings& settings) {
  return settings.foreign.contains(std::string(kRopeScaling)) ||
         settings.foreign.contains(std::string(kRotaryShare.name));
}

ConfigRow rope_keys(std::optional<double> default_share) {
  return {[=](const Json& config, Settings& s) { read_rope(config, default_share, s); },
          [=](const Settings& s, Json& config) {
            if (has_foreign_rope(s)) return;
            write_rope(s, config);
            if (default_share) config[kRotaryShare.name] = s[kRotaryShare];
          }};
}

}  // namespace reloom

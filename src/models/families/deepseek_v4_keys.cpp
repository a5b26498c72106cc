// DeepSeek-V4's config, in the releases' spelling and in the lists and nested objects that
// transformers saves. The releases' is written wherever it can state the model, since engines read
// no other.

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "base/error.h"
#include "models/config.h"
#include "models/families/deepseek.h"
#include "models/families/deepseek_v4.h"
#include "models/modules/compressed_attention.h"
#include "models/modules/hash_router.h"

namespace reloom::family {
namespace {

constexpr std::string_view kCompressionWords =
    "sliding_attention compressed_sparse_attention heavily_compressed_attention";
constexpr std::string_view kRatiosKey = "compress_ratios";
constexpr std::string_view kRatesKey = "compress_rates";

PerLayer compression_by_ratios(const Json& config, const Settings& s) {
  const Json* ratios = find_value(config, kRatiosKey);
  PerLayer kinds = in_every_layer(s, kLongGroups);
  if (ratios == nullptr) {
    for (size_t layer = 3; layer < kinds.size(); layer += 2) kinds[layer] = kSparseGroups;
    return kinds;
  }
  if (!ratios->is_array() || ratios->size() < kinds.size()) {
    fail("'{}' should list {} layers, as 'num_hidden_layers' says, but is {}", kRatiosKey,
         kinds.size(), json_brief(*ratios));
  }
  for (size_t layer = 0; layer < kinds.size(); ++layer) {
    const auto ratio = json_as<int64_t>((*ratios)[layer], kRatiosKey);
    kinds[layer] = std::ranges::find(kUsualRates, ratio) - kUsualRates.begin();
    if (kinds[layer] > kLongGroups)
      fail("'{}' has {}, which is not 0, 4 or 128", kRatiosKey, ratio);
  }
  return kinds;
}

void read_compression_keys(const Json& config, Settings& s) {
  const auto listed = read_layer_words(config, kLayerTypes.name, kCompressionWords, s);
  s.set(kCompression, listed ? *listed : compression_by_ratios(config, s));
  const Json* rates = find_value(config, kRatesKey);
  if (rates != nullptr && !rates->is_object()) {
    fail("'{}' should be an object, not {}", kRatesKey, json_brief(*rates));
  }
  for (const auto& [kind, rate] :
       {std::pair{kSparseGroups, kSparseRate}, {kLongGroups, kLongRate}}) {
    const std::string_view word = words_of(kCompressionWords)[kind];
    s.set(rate, kUsualRates[kind]);
    if (rates != nullptr && find_value(*rates, word) != nullptr)
      s.set(rate, read_size(*rates, word));
    if (find_value(config, rate.name) != nullptr) s.set(rate, read_size(config, rate.name));
  }
}

void write_compression_keys(const Settings& s, Json& config) {
  for (const std::string_view name :
       {kRatiosKey, kRatesKey, kLayerTypes.name, kSparseRate.name, kLongRate.name}) {
    config.erase(name);
  }
  if (!has_usual_rates(s)) {
    const std::vector words = words_of(kCompressionWords);
    config[kLayerTypes.name] = layer_words(s[kCompression], kCompressionWords);
    config[kRatesKey] = {{words[kSparseGroups], s[kSparseRate]},
                         {words[kLongGroups], s[kLongRate]}};
    return;
  }
  // The releases' own code reads on into multi-token prediction.
  const int64_t layers = s[kLayers] + s[kMtpLayers];
  for (int layer = 0; layer < layers; ++layer)
    config[kRatiosKey].push_back(compression_rate(s, layer));
}

void read_hash_keys(const Json& config, Settings& s) {
  const auto listed = read_layer_words(config, "mlp_layer_types", "moe hash_moe", s);
  set_hashed_layers(s, listed ? *listed : first_layers(s, read_count(config, kFirstHashed.name)));
}

void write_hash_keys(const Settings& s, Json& config) {
  config.erase("expert_dtype");  // Saving states it again, by the tensors.
  config.erase("mlp_layer_types");
  config[kFirstHashed.name] = s[kFirstHashed];
  if (s[kHashedLayers] == first_layers(s, s[kFirstHashed])) return;
  config.erase(kFirstHashed.name);
  config["mlp_layer_types"] = layer_words(s[kHashedLayers], "moe hash_moe");
}

void read_head_keys(const Json& config, std::optional<double> share, Settings& s) {
  const int64_t head = read_size(config, "head_dim");
  const bool counted = find_value(config, kRotatedDim.name) != nullptr;
  const int64_t rotated = counted && !share ? read_size(config, kRotatedDim.name)
                                            : rotary_dim(head, share.value_or(0.125));
  if (counted && rotated != read_size(config, kRotatedDim.name)) {
    fail("'qk_rope_head_dim' is {}, but 'partial_rotary_factor' rotates {} values",
         read_size(config, kRotatedDim.name), rotated);
  }
  if (rotated == 0) fail("'partial_rotary_factor' rotates none of a head's {} values", head);
  set_compressed_head(s, head, rotated);
}

// Gives the share of a head that they rotate, and takes transformers' two objects apart into the
// releases' keys.
std::optional<double> flatten_rope(const Json& nested, Json& flat, Settings& s) {
  const Json& main = nested["main"];
  const Json& compress = nested["compress"];
  const auto share = optional_value<double>(main, kRotaryShare.name);
  const auto type = optional_value<std::string>(main, "rope_type");
  if (type.value_or(optional_value<std::string>(main, "type").value_or("default")) != "default" ||
      !share || share != optional_value<double>(compress, kRotaryShare.name)) {
    s.foreign[std::string(kRopeScaling)] = foreign_text(nested);
  }
  flat[kCompressedTheta.name] = compress.value(kTheta.name, flat[kTheta.name]);
  flat[kTheta.name] = main.value(kTheta.name, flat[kTheta.name]);
  flat[kRopeScaling] = compress;
  return share;
}

void read_rope_and_head(const Json& config, Settings& s) {
  const Json* stated = find_value(config, kRopeScaling);
  if (stated == nullptr || stated->empty()) stated = find_value(config, "rope_parameters");
  const auto has_object = [&](std::string_view name) {
    const Json* object = stated == nullptr ? nullptr : find_value(*stated, name);
    return object != nullptr && object->is_object();
  };
  const bool nested = has_object("main") && has_object("compress");
  Json flat = {{kTheta.name, config[kTheta.name]},
               {kCompressedTheta.name, config[kCompressedTheta.name]},
               {kRopeScaling, stated == nullptr ? Json() : *stated}};
  auto share = optional_value<double>(config, kRotaryShare.name);
  if (const auto inner = nested ? flatten_rope(*stated, flat, s) : std::nullopt) share = inner;
  read_head_keys(config, share, s);
  s.set(kCompressedTheta, read_positive(flat, kCompressedTheta.name));
  if (Json& scaling = flat[kRopeScaling]; scaling.is_object()) {
    scaling.erase(kTheta.name);
    scaling.erase(kRotaryShare.name);
    // Only in the flat spelling does transformers leave YaRN's magnitude out, as the releases do.
    if (!nested && !scaling.empty()) scaling.emplace("attention_factor", 1.0);
  }
  rope_keys().read(flat, s);
  if (s[kRopeType] != "yarn") return;
  // transformers truncates whatever this says.
  if (!s[kTruncate]) s.foreign[std::string(kRopeScaling)] = foreign_text(*stated);
  const double magnitude = rope_of(s).magnitude();
  s.erase(kAttentionFactor);
  if (magnitude != 1) s.set(kAttentionFactor, magnitude);
  s.set(kMscale, 1);
  s.set(kMscaleAllDim, 1);
}

void write_rope_and_head(const Settings& s, Json& config) {
  config["head_dim"] = s[kValueDim];
  if (has_foreign_rope(s)) return;
  config[kRotatedDim.name] = s[kRotatedDim];
  config.erase(kRotaryShare.name);
  // transformers divides, multiplies again and rounds down.
  const double share = static_cast<double>(s[kRotatedDim]) / static_cast<double>(s[kValueDim]);
  if (rotary_dim(s[kValueDim], share) != s[kRotatedDim]) {
    config[kRotaryShare.name] = std::nextafter(share, 1.0);
  }
  config[kCompressedTheta.name] = s[kCompressedTheta];
  rope_keys().write(s, config);
  if (s[kRopeType] != "yarn") return;
  for (const char* idle : {"mscale", "mscale_all_dim", "truncate"})
    config[kRopeScaling].erase(idle);
}

void read_scoring(const Json& config, Settings& s) {
  const auto scoring = required_value<std::string>(config, kScoring.name);
  const bool known = scoring == "sigmoid" || scoring == kRootSoftplus;
  if (!known) s.foreign[std::string(kScoring.name)] = foreign_text(Json(scoring));
  s.set(kScoring, known ? scoring : std::string(kRootSoftplus));
}

void write_scoring(const Settings& s, Json& config) {
  if (!s.foreign.contains(std::string(kScoring.name))) config[kScoring.name] = s[kScoring];
}

}  // namespace

ConfigRow compressed_attention_keys() {
  const auto one_epsilon = [](const Json&, Settings& s) { s.set(kLatentEps, s[kNormEps]); };
  return all_of({fixed(kLatent, true),
                 fixed(kSparseVariant, std::string("dsv4_hybrid")),
                 fixed(kInterleavedRotary, true),
                 {one_epsilon},
                 key(kHeads),
                 key(kQueryRank),
                 only(kKvHeads.name, "1", true),
                 only(kQkvBias.name, "false"),
                 {read_rope_and_head, write_rope_and_head},
                 {read_compression_keys, write_compression_keys},
                 key(kLocalWindow, kWindow.name),
                 key(kOutputGroups),
                 key(kOutputRank),
                 key(kIndexHeads),
                 key(kIndexDim),
                 key(kIndexTopK)});
}

// transformers ignores the keys of one value, and the releases' own code reads them.
ConfigRow hashed_expert_keys() {
  const auto one_shared = [](const Json&, Settings& s) {
    s.set(kMoeLayers, in_every_layer(s, kExpertMlp));
    s.set(kSharedWidth, s[kExpertWidth]);
    s.set(kDenseWidth, s[kExpertWidth]);
  };
  return all_of({key(kExperts, "n_routed_experts num_local_experts"),
                 key(kExpertWidth, "moe_intermediate_size intermediate_size"),
                 {one_shared},
                 only("n_shared_experts", "1", true),
                 only(kNormalizeTopK.name, "true", true),
                 fixed(kNormalizeTopK, true),
                 only("topk_method", R"("noaux_tc")", true),
                 {read_scoring, write_scoring},
                 key(kExpertsPerToken),
                 key(kRoutedScale),
                 key(kSiluLimit, kSwiGluLimit.name),
                 silu(),
                 {read_hash_keys, write_hash_keys}});
}

std::string beyond_deepseek_v4(const Json& config) {
  const auto is_set = [&](std::string_view name) {
    const Json* value = find_value(config, name);
    return value != nullptr && *value != 0 && *value != false && !value->empty();
  };
  if (is_set("vision_n_layers")) return "a vision tower";
  if (is_set("dspark_target_layer_ids") || is_set("dspark_markov_rank")) return "a DSpark drafter";
  return is_set("mlp_bias") ? "biases in the shared experts" : "";
}

}  // namespace reloom::family

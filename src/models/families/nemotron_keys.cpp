#include "models/families/nemotron_keys.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/choice.h"
#include "models/config.h"
#include "models/modules/activation.h"
#include "models/modules/latent_experts.h"
#include "models/modules/mamba.h"

namespace reloom {
namespace {

constexpr const char* kLettersKey = "hybrid_override_pattern";
constexpr std::array kBlockListKeys = {"layers_block_type", "layer_types"};
// The second of each is the older, which wins in transformers.
constexpr std::array kStepLimitKeys = {"time_step_limit", "mamba_dt_limit"};
constexpr std::array kConvBiasKeys = {"use_conv_bias", "mamba_conv_bias"};
constexpr std::string_view kTapsKeys = "conv_kernel mamba_d_conv";

// A letter for each layer, from a string of them or a list of names.
std::optional<std::string> letters_under(const Json& config, const char* name) {
  const Json* value = find_value(config, name);
  if (value == nullptr) return std::nullopt;
  if (!value->is_array()) return json_as<std::string>(*value, name);
  std::string letters;
  for (const Json& type : *value) {
    letters += choose<char>("layer type", json_as<std::string>(type, name),
                            {{"linear_attention", 'M'},
                             {"mamba", 'M'},
                             {"full_attention", '*'},
                             {"attention", '*'},
                             {"mlp", '-'},
                             {"moe", 'E'}});
  }
  return letters;
}

// transformers prefers the list, and the releases' own code may know only the letters.
std::string read_letters(const Json& config) {
  std::optional<std::string> letters = letters_under(config, kLettersKey);
  for (const char* name : kBlockListKeys) {
    const std::optional<std::string> listed = letters_under(config, name);
    if (listed && letters && listed != letters) {
      fail("'{}' lists the layers {}, but the config also gives them as {}", name,
           json_brief(*listed), json_brief(*letters));
    }
    if (listed) letters = listed;
  }
  if (!letters) fail_missing_key(kLettersKey);
  return *letters;
}

void read_blocks(const Json& config, Settings& s) {
  const std::string letters = read_letters(config);
  s.set(kLayers, checked_layer_count(std::ssize(letters)));
  PerLayer mixers = in_every_layer(s, kNoMixer);
  PerLayer mlps = in_every_layer(s, kNoMlp);
  if (letters.find_first_not_of("M*-E") != std::string::npos) {
    fail("'{}' is {}, but its letters should be M, *, - and E", kLettersKey, json_brief(letters));
  }
  for (size_t layer = 0; layer < letters.size(); ++layer) {
    if (letters[layer] == 'M') mixers[layer] = kMamba;
    if (letters[layer] == '*') mixers[layer] = kFullAttention;
    if (letters[layer] == '-') mlps[layer] = kDenseMlp;
    if (letters[layer] == 'E') mlps[layer] = kExpertMlp;
  }
  s.set(kLayerTypes, mixers);
  s.set(kMoeLayers, mlps);
}

// Every reader takes the letters. The older releases' own code fails on a list.
void write_blocks(const Settings& s, Json& config) {
  std::string letters;
  for (int layer = 0; layer < s[kLayers]; ++layer) {
    if (s.at(kLayerTypes, layer) == kMamba) letters += 'M';
    if (has_attention(s, layer)) letters += '*';
    if (is_dense_layer(s, layer)) letters += '-';
    if (is_moe_layer(s, layer)) letters += 'E';
  }
  if (std::ssize(letters) != s[kLayers]) fail("it has one mixer or one MLP in each layer");
  config[kLayers.name] = s[kLayers];
  config[kLettersKey] = letters;
  for (const char* name : kBlockListKeys) {
    if (letters_under(config, name) != letters) config.erase(name);
  }
  // Megatron-Bridge would otherwise import the first alone.
  if (s[kMtpLayers] > 1) config["mtp_use_repeated_layer"] = false;
}

// Nemotron-H's first releases say `attention_head_dim`.
void read_nemotron_heads(const Json& config, Settings& s) {
  Json keys = config;
  if (find_value(config, kHeadDim.name) == nullptr) {
    const Json unstated = config.contains(kHeadDim.name) ? Json() : Json(128);
    keys[kHeadDim.name] = config.value("attention_head_dim", unstated);
  }
  head_keys().read(keys, s);
}

void write_nemotron_heads(const Settings& s, Json& config) {
  head_keys().write(s, config);
  if (config.contains("attention_head_dim")) config["attention_head_dim"] = s[kHeadDim];
}

// JSON has no infinity, so tools write null or a huge number in its place.
bool is_endless(const Json& limit) {
  constexpr double kHuge = 1e20;
  return limit.is_null() || foreign_text(limit) == "Infinity" ||
         (limit.is_number() && limit.get<double>() >= kHuge);
}

void read_step_limit(const Json& config, Settings& s) {
  s.set(kShortestStep, 0);
  s.set(kLongestStep, 0);
  for (const char* name : kStepLimitKeys) {
    const Json* limit = find_value(config, name);
    if (limit == nullptr) continue;
    if (!limit->is_array() || limit->size() != 2) {
      fail("'{}' should be two numbers, not {}", name, json_brief(*limit));
    }
    // A step is never negative.
    s.set(kShortestStep, std::max(json_as<double>(limit->front(), name), 0.0));
    const bool endless = is_endless(limit->back());
    s.set(kLongestStep, endless ? 0 : json_as<double>(limit->back(), name));
    if (!endless && (s[kLongestStep] <= 0 || s[kLongestStep] < s[kShortestStep])) {
      fail("'{}' is {}, which leaves no time step above 0", name, json_brief(*limit));
    }
  }
}

// Infinity stays in the spelling that it came in, since each reader knows only its own.
void write_step_limit(const Settings& s, Json& config) {
  Settings stated;
  read_step_limit(config, stated);
  if (stated[kShortestStep] == s[kShortestStep] && stated[kLongestStep] == s[kLongestStep]) return;
  for (const char* name : kStepLimitKeys) config.erase(name);
  if (s[kShortestStep] == 0 && s[kLongestStep] == 0) return;
  const Json longest = s[kLongestStep] == 0 ? Json{{kFloatTag, "Infinity"}} : Json(s[kLongestStep]);
  config[kStepLimitKeys.front()] = Json::array({s[kShortestStep], longest});
}

// Megatron-Bridge's export states neither.
void read_convolution(const Json& config, Settings& s) {
  const auto is_stated = [&](std::string_view name) { return find_value(config, name) != nullptr; };
  s.set(kMambaTaps, 4);
  if (std::ranges::any_of(words_of(kTapsKeys), is_stated))
    key(kMambaTaps, kTapsKeys).read(config, s);
  s.set(kMambaConvBias, true);
  for (const char* name : kConvBiasKeys) copy_setting(config, name, kMambaConvBias, s);
}

void read_expert_latent(const Json& config, Settings& s) {
  const bool latent = find_value(config, kExpertLatent.name) != nullptr;
  s.set(kExpertLatent, latent ? read_size(config, kExpertLatent.name) : 0);
}

void write_expert_latent(const Settings& s, Json& config) {
  config[kExpertLatent.name] = s[kExpertLatent] == 0 ? Json() : Json(s[kExpertLatent]);
}

// Configs hold anything, or nothing, for the kinds of layer that the pattern lacks.
ConfigRow only_with(Condition has_layers, const std::vector<ConfigRow>& rows) {
  const ConfigRow all = all_of(rows);
  return {[=](const Json& config, Settings& s) {
            if (has_layers(s)) all.read(config, s);
          },
          [=](const Settings& s, Json& config) {
            if (has_layers(s)) all.write(s, config);
          }};
}

}  // namespace

ConfigRow nemotron_keys() {
  return all_of({
      {read_blocks, write_blocks},
      all_of({key(kVocab), key(kHidden), key(kDenseWidth), key(kMaxPositions),
              key(kNormEps, "layer_norm_epsilon")}),
      // transformers and vLLM load a head of its own whatever this says.
      {fixed(kTied, false).read, key(kTied).write},
      {read_nemotron_heads, write_nemotron_heads},
      // The configs' rope_theta is unused. vLLM alone would slide.
      all_of({fixed(kRotaryShare, 0.0), only("sliding_window", "null")}),
      all_of({only("mlp_hidden_act", R"("relu2")", true),
              fixed(kActivation, std::string(kSquaredRelu)), key(kMlpBias)}),
      only_with(
          has_mamba_layers,
          {key(kMambaHeads), key(kMambaHeadDim), key(kMambaState),
           key(kMambaGroups, "n_groups mamba_n_groups"), key(kMambaBias),
           ConfigRow{read_convolution, key(kMambaTaps, kTapsKeys).write},
           ConfigRow{{}, key(kMambaConvBias, "use_conv_bias mamba_conv_bias").write},
           ConfigRow{read_step_limit, write_step_limit}, only("mamba_hidden_act", R"("silu")")}),
      only_with(has_moe_layers,
                {key(kExperts, "n_routed_experts num_local_experts"), key(kExpertWidth),
                 key(kSharedWidth, "moe_shared_expert_intermediate_size"),
                 ConfigRow{read_expert_latent, write_expert_latent}, key(kExpertsPerToken),
                 fixed(kScoring, std::string("sigmoid")), key(kNormalizeTopK), key(kRoutedScale),
                 key(kExpertGroups), key(kGroupsPerToken), fixed(kUnbiasedExperts, true),
                 fixed(kF32Router, true)}),
  });
}

std::string beyond_nemotron(const Json& config) {
  const Json* widths = find_value(config, kDenseWidth.name);
  if ((widths != nullptr && widths->is_array()) || find_value(config, "block_configs") != nullptr) {
    return "sizes that differ by layer";
  }
  if (optional_value<int64_t>(config, kMtpLayers.name) > 0) {
    const auto is_usual = [&](const char* name) {
      return letters_under(config, name).value_or("*E") == "*E";
    };
    if (!is_usual("mtp_hybrid_override_pattern") || !is_usual("mtp_layers_block_type") ||
        read_letters(config).find('E') == std::string::npos) {
      return "multi-token prediction that is not attention and the model's own kind of experts";
    }
  }
  // transformers ignores it, and the releases' own code does not.
  return first_departure(config, R"({"attention_bias": false})");
}

std::vector<Preset> nemotron_presets() {
  constexpr std::string_view kReleased = R"({
    "vocab_size": 131072, "num_attention_heads": 32, "mamba_head_dim": 64, "ssm_state_size": 128,
    "n_groups": 8, "conv_kernel": 4})";
  return {{"nemotron-h-8b", kReleased, R"({
             "hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-",
             "hidden_size": 4096, "mamba_num_heads": 128, "max_position_embeddings": 8192})"},
          {"nemotron-3-nano-30b-a3b", kReleased, R"({
             "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
             "hidden_size": 2688, "mamba_num_heads": 64, "num_key_value_heads": 2,
             "max_position_embeddings": 262144, "intermediate_size": 1856,
             "n_routed_experts": 128, "num_experts_per_tok": 6, "routed_scaling_factor": 2.5,
             "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712})"},
          {"tiny-nemotron-h", kTiny, R"({
             "hybrid_override_pattern": "ME*-ME", "mamba_num_heads": 8, "mamba_head_dim": 16,
             "ssm_state_size": 8, "n_groups": 2, "conv_kernel": 4, "n_routed_experts": 12,
             "moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 80,
             "moe_latent_size": 32, "num_nextn_predict_layers": 1})"}};
}

}  // namespace reloom

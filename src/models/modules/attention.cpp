#include "models/modules/attention.h"

#include <algorithm>
#include <cmath>

#include "base/made_once.h"
#include "models/builder.h"
#include "models/launch.h"
#include "models/module.h"
#include "models/modules/latent_attention.h"
#include "models/modules/mlp.h"
#include "models/modules/rope.h"

namespace reloom {
namespace {

using Row = SettingRow;

bool has_qk_norm(const Settings& s) { return is_grouped(s) && s[kQkNorm]; }

// Whether the layer's KV heads are counted by that setting.
template <const Size& kOwn, bool kSliding>
bool has_own_kv_heads(const Settings& s, int layer) {
  return s.has(kOwn) && slides(s, layer) == kSliding;
}

void build_attention(const Settings& s, ModelBuilder& model) {
  const int layer = model.layer();
  const int64_t hidden = s[kHidden];
  const int64_t head = head_dim_in(s, layer);
  const int64_t value = s.find(kValueWidth).value_or(head);
  const int64_t queries = s[kHeads] * head;
  const int64_t keys = kv_heads_in(s, layer) * head;
  const Rotated rotated{head, 0, rotary_dim_in(s, layer)};
  const bool has_keys = !shares_keys(s, layer) || s[kIdleWeights] != kNoIdleWeights;
  const bool has_values =
      !s[kKeysAsValues] || slides(s, layer) || s[kIdleWeights] == kIdleInMegatron;
  model.norm("attention.norm", hidden);
  model.matrix("attention.q", queries, hidden, {.bias = s[kQkvBias], .rotated = rotated});
  if (has_keys)
    model.matrix("attention.k", keys, hidden, {.bias = s[kQkvBias], .rotated = rotated});
  if (has_keys && has_values) {
    model.matrix("attention.v", kv_heads_in(s, layer) * value, hidden, {.bias = s[kQkvBias]});
  }
  if (s[kQkNorm]) {
    model.norm("attention.q_norm", s[kWideQkNorm] ? queries : head).rotated = rotated;
    if (has_keys) model.norm("attention.k_norm", s[kWideQkNorm] ? keys : head).rotated = rotated;
  }
  if (s[kSinks] || (s[kSlidingSinks] && slides(s, layer))) {
    model.tensor("attention.sinks", {s[kHeads]}, Use::kVector);
  }
  model.matrix("attention.out", hidden, s[kHeads] * value, {.bias = s[kOutputBias]});
}

void check_sharing(const Settings& s) {
  const PerLayer types = s[kLayerTypes];
  const auto first = types.end() - std::min(s[kSharingLayers], std::ssize(types));
  for (auto type = first; type != types.end(); ++type) {
    if (std::find(types.begin(), first, *type) != first) continue;
    fail("'num_kv_shared_layers' is {}, which leaves no {} layer to make their keys and values",
         s[kSharingLayers], kLayerTypeNames.at(*type));
  }
}

void check_attention(const Settings& s) {
  for (const Size* groups : {&kKvHeads, &kFullKvHeads, &kSlidingKvHeads}) {
    if (!s.has(*groups) || s[kHeads] % s[*groups] == 0) continue;
    fail("'num_attention_heads' ({}) is not a multiple of '{}' ({})", s[kHeads], groups->name,
         s[*groups]);
  }
  check_sharing(s);
  if (s[kHeadDim] < 1) fail("'head_dim' is {}, not above 0", s[kHeadDim]);
  if (s[kWindow] == 0 && has_sliding_layers(s)) {
    fail("'layer_types' has sliding layers, but the config turns on no 'sliding_window'");
  }
  check_total(s, s[kHeads], "heads");
}

void read_head_fields(const Json& fields, Settings& stated) {
  if (const auto heads = stated.find(kHeads)) {
    if (*heads < 1) fail("num_attention_heads should be positive, not {}", *heads);
    if (!stated.has(kKvHeads)) stated.set(kKvHeads, *heads);
    if (!stated.has(kHeadDim) && stated.has(kHidden)) {
      stated.set(kHeadDim, stated[kHidden] / *heads);
    }
  }
  if (is_grouped(stated) && stated.has(kLayers)) {
    refuse_other_softmax_scale(fields, stated[kHeadDim]);
  }
  if (stated.has(kOutputBias)) {
    stated.set(kQkvBias, stated[kOutputBias] || stated[kQkvBias]);
  } else {
    stated.erase(kQkvBias);
  }
}

void read_window_fields(const Json& fields, Settings& stated) {
  stated.set(kLayerTypes, in_every_layer(stated, kFullAttention));
  const Json* window = find_value(fields, "window_size");
  if (window == nullptr) return;
  if (!window->is_array() || window->size() != 2 || window->back() != 0) {
    refuse_field("window_size", *window, "a window that is not [tokens before, 0]");
  }
  const auto before = json_as<int64_t>(window->front(), "window_size");
  if (before < 0) return;  // Transformer Engine's spelling of no limit.
  stated.set(kWindow, checked_add(before, 1));
  const Json* skip = find_value(fields, "window_attn_skip_freq");
  stated.set(kLayerTypes, skip == nullptr ? in_every_layer(stated, kSlidingAttention)
                                          : read_pattern(*skip, "window_attn_skip_freq",
                                                         stated[kLayers], all_but_each_last));
}

void read_attention_fields(const Json& fields, Settings& stated) {
  read_head_fields(fields, stated);
  const auto softmax = optional_value<std::string>(fields, "softmax_type").value_or("vanilla");
  if (softmax != "vanilla" && softmax != "learnable") {
    refuse_field("softmax_type", softmax, "another softmax");
  }
  if (!stated.has(kLayers)) return;
  stated.set(kSinks, softmax == "learnable");
  read_window_fields(fields, stated);
}

void write_window(const Settings& s, Launch& launch) {
  // transformers counts the token itself in the window; Megatron does not.
  launch.fields["window_size"] = {s[kWindow] - 1, 0};
  launch.arguments["window_size"] = fmt::format("{},0", s[kWindow] - 1);
  const PerLayer pattern = s[kLayerTypes];
  bool alternates = true;
  for (size_t i = 0; i < pattern.size(); ++i) alternates &= (pattern[i] == 1) == (i % 2 == 0);
  if (alternates) {
    launch.fields["window_attn_skip_freq"] = 2;
  } else if (s.any(kLayerTypes, kFullAttention)) {
    launch.fields["window_attn_skip_freq"] = pattern;
  }
}

void write_attention_fields(const Settings& s, Launch& launch) {
  launch.arguments["group_query_attention"] = true;
  if (has_sliding_layers(s)) write_window(s, launch);
  if (s[kSinks]) {
    launch.fields["softmax_type"] = "learnable";
    launch.needs_provider = true;  // slime ignores flags that its older Megatron lacks.
  }
  // No field asks for them: they come from the layer spec that the family names.
  if (s[kWideQkNorm]) {
    launch.beyond_flags.emplace_back("norms of q and k across all heads");
    launch.beyond_provider = true;
  }
}

}  // namespace

std::string show_layer_types(const SettingValue& value) {
  std::string text = "sliding at " + layers_with(value, kSlidingAttention);
  for (const LayerType type : {kLinearAttention, kMamba, kNoMixer}) {
    const std::string layers = layers_with(value, type);
    if (layers != "[]") text += fmt::format(", {} at {}", kLayerTypeNames[type], layers);
  }
  return text;
}

bool slides(const Settings& s, int layer) {
  return layer < s[kLayers] ? s.at(kLayerTypes, layer) == kSlidingAttention : s[kLightMtp];
}

int64_t kv_heads_in(const Settings& s, int layer) {
  return s.find(slides(s, layer) ? kSlidingKvHeads : kFullKvHeads).value_or(s[kKvHeads]);
}

int64_t head_dim_in(const Settings& s, int layer) {
  return slides(s, layer) ? s[kHeadDim] : s.find(kFullHeadDim).value_or(s[kHeadDim]);
}

void refuse_other_softmax_scale(const Json& fields, int64_t head_dim) {
  const auto scale = optional_value<double>(fields, "softmax_scale");
  if (scale && !same_value(*scale, 1 / std::sqrt(static_cast<double>(head_dim)))) {
    refuse_field("softmax_scale", *scale, "attention scores not divided by sqrt(head_dim)");
  }
}

const Module& modules::attention() {
  return made_once([] {
    return Module{
        .name = "attention",
        .when = is_grouped,
        .in_layer = has_attention,
        .build = build_attention,
        .check = check_attention,
        .settings =
            {
                {&kHeads, "num_attention_heads", "--num-attention-heads", Row::kSizeFlag, always},
                {nullptr, "group_query_attention", "--group-query-attention", Row::kSizeFlag},
                {&kKvHeads, "num_query_groups", "--num-query-groups", Row::kSizeFlag},
                {&kHeadDim, "kv_channels", "--kv-channels", Row::kSizeFlag},
                {&kQkvBias, "add_qkv_bias", "--add-qkv-bias", 0, always},
                {&kOutputBias, "add_bias_linear", "", 0, always},
                {&kQkNorm, "qk_layernorm", "--qk-layernorm", Row::kOffIfAbsent},
                {.setting = &kWideQkNorm, .traits = Row::kOptional, .when = has_qk_norm},
                {.setting = &kSinks, .when = always},
                {nullptr, "softmax_type", "--softmax-type"},
                {.setting = &kLayerTypes, .when = always},
                {.setting = &kWindow, .when = has_sliding_layers},
                {nullptr, "window_size", "--window-size"},
                {nullptr, "window_attn_skip_freq", "--window-attn-skip-freq"},
            },
        .read_fields = read_attention_fields,
        .write_fields = write_attention_fields,
        .megatron =
            {
                {"self_attention.linear_qkv.layer_norm_weight input_layernorm.weight",
                 "attention.norm"},
                {.names = "self_attention.linear_qkv.*",
                 .parts = "attention.q attention.k attention.v",
                 .split = Split::kRows,
                 .groups = &kFullKvHeads,
                 .when = has_own_kv_heads<kFullKvHeads, false>},
                {.names = "self_attention.linear_qkv.*",
                 .parts = "attention.q attention.k attention.v",
                 .split = Split::kRows,
                 .groups = &kSlidingKvHeads,
                 .when = has_own_kv_heads<kSlidingKvHeads, true>},
                // With fewer KV heads than ranks, the cuts go through the groups.
                {"self_attention.linear_qkv.*",
                 "attention.q attention.gate attention.k attention.v", Split::kRows, &kKvHeads},
                {"self_attention.q_layernorm.weight", "attention.q_norm"},
                {"self_attention.k_layernorm.weight", "attention.k_norm"},
                {"self_attention.core_attention.softmax_offset", "attention.sinks", Split::kRows},
                {"self_attention.linear_proj.*", "attention.out", Split::kColumns},
            },
        .extra_state = {{"self_attention.linear_qkv", "attention.q"},
                        {"self_attention.core_attention", "attention.out"},
                        {"self_attention.linear_proj", "attention.out"},
                        {"self_attention.q_layernorm", "attention.q_norm"},
                        {"self_attention.k_layernorm", "attention.k_norm"}},
        .local_keys = {{"input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"},
                       {"pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"}},
        .symbols = "*",
    };
  });
}

}  // namespace reloom

#include "models/modules/rope.h"

#include <cmath>

#include "base/error.h"
#include "base/made_once.h"
#include "models/family.h"
#include "models/launch.h"
#include "models/modules/latent_attention.h"

namespace reloom {
namespace {

using Row = SettingRow;
using Scaling = Rope::Scaling;

bool is_scaled(const Settings& s) { return s[kRopeType] != "default"; }
bool is_yarn(const Settings& s) { return s[kRopeType] == "yarn"; }
bool is_llama3(const Settings& s) { return s[kRopeType] == "llama3"; }
bool is_stretched(const Settings& s) { return is_yarn(s) || is_llama3(s); }
bool has_attention_factor(const Settings& s) { return is_yarn(s) && !has_mscales(s); }

SettingValue attention_factor(const Settings& s) {
  return attention_factor_effect(s[kRopeFactor], rope_of(s).magnitude());
}

SettingValue mscale(const Settings& s) { return megatron_mscale(rope_of(s)); }

void check_rope(const Settings& s) {
  if (!is_grouped(s)) return;
  const int64_t rotated = rotary_dim(s[kHeadDim], s[kRotaryShare]);
  if (rotated % 2 == 0) return;
  if (s[kRotaryShare] == 1) {
    fail("'head_dim' is {}, but rotary embeddings need an even size", rotated);
  }
  fail(
      "'partial_rotary_factor' rotates {} values of a head, but rotary embeddings need an even "
      "number",
      rotated);
}

void read_yarn_fields(const Json& fields, Settings& stated) {
  stated.set(kRopeType, "yarn");
  copy_setting(fields, "yarn_original_max_position_embeddings", kOriginalPositions, stated);
  copy_setting(fields, "yarn_beta_fast", kBetaFast, stated);
  copy_setting(fields, "yarn_beta_slow", kBetaSlow, stated);
  copy_setting(fields, "yarn_correction_range_round_to_int", kTruncate, stated);
  const auto factor = optional_value<double>(fields, "yarn_rotary_scaling_factor");
  if (!factor) return;
  stated.set(kRopeFactor, *factor);
  const double magnitude =
      megatron_yarn_magnitude(*factor, optional_value<double>(fields, "yarn_mscale"),
                              optional_value<double>(fields, "yarn_mscale_all_dim"));
  stated.set_value(kAttentionFactor, attention_factor_effect(*factor, magnitude));
}

void read_plain(const Json& fields, Settings& stated) {
  // Attention applies YaRN's magnitude whenever the factor is there.
  if (const auto yarn = optional_value<double>(fields, "yarn_rotary_scaling_factor"); yarn > 1) {
    refuse_field("yarn_rotary_scaling_factor", *yarn, "YaRN's magnitude on plain RoPE");
  }
  const double stretch = optional_value<double>(fields, "seq_len_interpolation_factor").value_or(1);
  // The Llama providers of Bridge 0.3 and older scale under names of their own.
  const bool own_names = find_value(fields, "old_context_len") != nullptr;
  if (!own_names && !is_on(fields, "rope_scaling")) {
    stated.set(kRopeType, stretch == 1 ? "default" : "linear");
    if (stretch != 1) stated.set(kRopeFactor, stretch);
    return;
  }
  if (stretch != 1) {
    refuse_field("seq_len_interpolation_factor", stretch, "linear on top of Llama 3 scaling");
  }
  stated.set(kRopeType, "llama3");
  copy_setting(fields, own_names ? "scale_factor" : "rope_scaling_factor", kRopeFactor, stated);
  stated.set(kOriginalPositions, optional_value<int64_t>(fields, "old_context_len").value_or(8192));
  stated.set(kLowFreqFactor, optional_value<double>(fields, "low_freq_factor").value_or(1));
  stated.set(kHighFreqFactor, optional_value<double>(fields, "high_freq_factor").value_or(4));
}

void read_rope_fields(const Json& fields, Settings& stated) {
  const bool lacks_rope = stated.family != nullptr && !stated.family->has(modules::rope());
  if (lacks_rope || !is_grouped(stated)) return;
  if (stated.has(kRotaryShare) && stated.has(kHeadDim)) {
    stated.set(kRotaryShare, plain_rotary_share(stated[kHeadDim], stated[kRotaryShare]));
  }
  const auto type = optional_value<std::string>(fields, "position_embedding_type");
  if (!type) return;
  if (*type == "yarn") {
    stated.set(kRotaryShare, 1);  // Its table takes a rotary_percent, and does not use it.
    return read_yarn_fields(fields, stated);
  }
  if (*type != "rope") refuse_field("position_embedding_type", *type, "positions without RoPE");
  read_plain(fields, stated);
}

void require_whole(std::string_view setting, double value, std::string_view flag, Launch& launch) {
  constexpr double kLargestExact = 0x1p53;
  const bool whole = value == std::floor(value) && std::abs(value) <= kLargestExact;
  if (whole || launch.flavor == MegatronFlavor::kBridge) return;
  launch.refusals.push_back(fmt::format(
      "{} is {}, but Megatron-LM's {} takes only integers; --to megatron-bridge can hold it",
      setting, value, flag));
}

void write_yarn_fields(const Rope& rope, Json& fields) {
  fields.update({{"position_embedding_type", "yarn"},
                 {"yarn_rotary_scaling_factor", rope.factor},
                 {"yarn_original_max_position_embeddings", rope.original_positions},
                 {"yarn_beta_fast", rope.beta_fast},
                 {"yarn_beta_slow", rope.beta_slow},
                 {"yarn_correction_range_round_to_int", rope.truncate}});
  const auto gives_magnitude = [&](std::optional<double> scale, std::optional<double> all_dim) {
    return same_value(rope.magnitude(), megatron_yarn_magnitude(rope.factor, scale, all_dim));
  };
  if (rope.mscale && rope.mscale_all_dim && gives_magnitude(rope.mscale, rope.mscale_all_dim)) {
    fields["yarn_mscale"] = *rope.mscale;
    fields["yarn_mscale_all_dim"] = *rope.mscale_all_dim;
  } else if (!gives_magnitude({}, {})) {
    // Megatron has no attention_factor, so solve for the mscale that gives it.
    fields["yarn_mscale"] = (rope.magnitude() - 1) / (0.1 * std::log(rope.factor));
    fields["yarn_mscale_all_dim"] = 0.0;
  }
}

void write_llama3(const Rope& rope, Launch& launch) {
  launch.fields["rope_scaling_factor"] = rope.factor;
  if (rope.low_freq_factor == 1 && rope.high_freq_factor == 4 && rope.original_positions == 8192) {
    return;
  }
  launch.refusals.push_back(fmt::format(
      "Megatron's Llama 3 rope_scaling is fixed at low_freq_factor 1, high_freq_factor 4 and "
      "original_max_position_embeddings 8192, but this model has {}, {} and {}",
      rope.low_freq_factor, rope.high_freq_factor, rope.original_positions));
}

void write_rope_fields(const Settings& s, Launch& launch) {
  const Rope rope = rope_of(s);
  if (is_yarn(s) && rope.factor <= 1 && rope.magnitude() != 1) {
    launch.refusals.push_back(fmt::format(
        "Megatron cannot apply a rope_scaling.attention_factor of {} when the factor is {}",
        rope.magnitude(), rope.factor));
  }
  require_whole(kTheta.name, rope.theta, "--rotary-base", launch);
  if (!is_grouped(s)) return;
  launch.fields["position_embedding_type"] = "rope";
  launch.fields["rope_scaling"] = is_llama3(s);
  if (is_yarn(s)) write_yarn_fields(rope, launch.fields);
  if (is_yarn(s) && s[kRotaryShare] != 1) {
    launch.refusals.push_back(fmt::format(
        "partial_rotary_factor is {}, but under YaRN Megatron rotates the whole of each head; "
        "train without the rope_scaling, and add it to the config afterwards",
        s[kRotaryShare]));
  }
  if (is_llama3(s)) write_llama3(rope, launch);
  if (rope.scaling == Scaling::kLinear) {
    launch.fields["seq_len_interpolation_factor"] = rope.factor;
    require_whole(kRopeFactor.name, rope.factor, "--rotary-seq-len-interpolation-factor", launch);
  }
  // Older model providers, such as slime's, pass on no factor.
  if (!is_scaled(s) || (is_llama3(s) && rope.factor == 8)) return;
  launch.needs_provider = true;
  if (launch.flavor != MegatronFlavor::kMegatron) return;
  launch.notes.emplace_back(
      is_yarn(s) ? "YaRN needs a Megatron-LM that has the --yarn-* flags, such as 0.21"
                 : "these flags are for Megatron-LM 0.21. With another model provider, see that it "
                   "passes the rope_scaling factor to GPTModel: that of 0.15 does not");
}

}  // namespace

const Module& modules::rope() {
  return made_once([] {
    return Module{
        .name = "RoPE",
        .when = [](const Settings& s) { return s[kRotaryShare] != 0; },
        .check = check_rope,
        .settings =
            {
                {nullptr, "position_embedding_type", "--position-embedding-type"},
                {&kTheta, "rotary_base", "--rotary-base"},
                {&kRotaryShare, "rotary_percent", "--rotary-percent",
                 Row::kOffIfAbsent | Row::kOnlyIfOn, is_grouped},
                {&kRopeType},
                {.setting = &kRopeFactor, .when = is_scaled},
                {.setting = &kOriginalPositions, .when = is_stretched},
                {.setting = &kBetaFast, .when = is_yarn},
                {.setting = &kBetaSlow, .when = is_yarn},
                {.setting = &kTruncate, .when = is_yarn},
                {&kAttentionFactor, "", "", Row::kOptional, has_attention_factor, attention_factor},
                {.setting = &kMscale, .when = has_mscales, .effect = mscale},
                {.setting = &kMscaleAllDim, .when = has_mscales},
                {.setting = &kLowFreqFactor, .when = is_llama3},
                {.setting = &kHighFreqFactor, .when = is_llama3},
                {nullptr, "seq_len_interpolation_factor", "--rotary-seq-len-interpolation-factor"},
                {nullptr, "rope_scaling", "--use-rope-scaling"},
                {nullptr, "rope_scaling_factor", "--rope-scaling-factor"},
                {nullptr, "yarn_rotary_scaling_factor", "--rotary-scaling-factor"},
                {nullptr, "yarn_original_max_position_embeddings",
                 "--yarn-original-max-position-embeddings"},
                {nullptr, "yarn_beta_fast", "--yarn-beta-fast"},
                {nullptr, "yarn_beta_slow", "--yarn-beta-slow"},
                {nullptr, "yarn_correction_range_round_to_int",
                 "--yarn-correction-range-round-to-int"},
                {nullptr, "yarn_correction_range_round_to_int",
                 "--no-yarn-correction-range-round-to-int", Row::kNegated},
                {nullptr, "yarn_mscale", "--mscale"},
                {nullptr, "yarn_mscale_all_dim", "--mscale-all-dim"},
            },
        .read_fields = read_rope_fields,
        .write_fields = write_rope_fields,
    };
  });
}

}  // namespace reloom

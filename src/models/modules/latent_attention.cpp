#include "models/modules/latent_attention.h"

#include "base/made_once.h"
#include "models/builder.h"
#include "models/launch.h"
#include "models/module.h"
#include "models/modules/rope.h"

namespace reloom {
namespace {

using Row = SettingRow;
using Scaling = Rope::Scaling;

bool is_latent(const Settings& s) { return s[kLatent]; }

void build_latent(const Settings& s, ModelBuilder& model) {
  const int64_t hidden = s[kHidden];
  const int64_t heads = s[kHeads];
  const int64_t rank = s[kLatentRank];
  const int64_t turned = s[kRotatedDim];
  const Rotated in_heads{s[kUnrotatedDim] + turned, s[kUnrotatedDim], turned};
  model.norm("attention.norm", hidden);
  if (s[kQueryRank] == 0) {
    model.matrix("attention.q", heads * in_heads.head, hidden, {.rotated = in_heads});
  } else {
    model.matrix("attention.q_down", s[kQueryRank], hidden, {.bias = s[kQkvBias]});
    model.norm("attention.q_down_norm", s[kQueryRank]);
    model.matrix("attention.q_up", heads * in_heads.head, s[kQueryRank], {.rotated = in_heads});
  }
  // The latent vector, then the rotated part of the key, which all heads share.
  model.matrix("attention.kv_down", rank + turned, hidden,
               {.bias = s[kQkvBias], .rotated = {rank + turned, rank, turned}});
  model.norm("attention.kv_down_norm", rank);
  // Each head's rows are its key's, then its value's.
  model.matrix("attention.kv_up", heads * (s[kUnrotatedDim] + s[kValueDim]), rank);
  model.matrix("attention.out", hidden, heads * s[kValueDim], {.bias = s[kOutputBias]});
}

void check_latent(const Settings& s) {
  if (s[kRotatedDim] % 2 != 0) {
    fail(
        "'qk_rope_head_dim' rotates {} values of a head, but rotary embeddings need an even number",
        s[kRotatedDim]);
  }
  check_total(s, s[kHeads], "heads");
}

void read_latent_fields(const Json& fields, Settings& stated) {
  if (!is_latent(stated)) return;
  read_latent_rope(fields, stated);
  if (!stated.has(kLayers)) return;
  if (const double share = stated[kRotaryShare]; share != 1) {
    refuse_field("rotary_percent", share, "latent attention rotated in part");
  }
  if (!is_on(fields, "qk_layernorm")) {
    refuse_field("qk_layernorm", false, "latent attention without its norms");
  }
  if (const auto eps = optional_value<double>(fields, "attention_latent_norm_epsilon");
      eps && !same_value(*eps, kLatentNormEps) && !same_value(*eps, stated[kNormEps])) {
    refuse_field("attention_latent_norm_epsilon", *eps, "an epsilon that no config can state");
  }
  stated.set(kInterleavedRotary, true);
  if (fields.contains("q_lora_rank")) stated.set(kQueryRank, stated[kQueryRank]);
  refuse_other_softmax_scale(fields,
                             checked_add(required_value<int64_t>(fields, "qk_head_dim"),
                                         required_value<int64_t>(fields, "qk_pos_emb_head_dim")));
}

// Megatron's own layer specs would build another attention. Its --attention-latent-norm-epsilon
// reaches DeepSeek-V4's alone.
void ask_for_own_spec(const Settings& s, Launch& launch) {
  if (has_other_latent_eps(s)) {
    launch.beyond_flags.push_back(
        fmt::format("an epsilon of {} in the latent norms beside {} in the others", kLatentNormEps,
                    s[kNormEps]));
  }
  if (s[kQueryRank] == 0) launch.beyond_flags.emplace_back("queries with no norm or q_lora_rank");
  launch.provider.update(
      {{"transformer_layer_spec", reference_to("reloom.megatron.layer_spec")},
       {"mtp_layer_spec_transform", reference_to("reloom.megatron.mend_attention")},
       {"attention_latent_norm_epsilon", kLatentNormEps}});
  if (launch.flavor != MegatronFlavor::kBridge) return;
  launch.notes.emplace_back(
      "run_config.yaml names reloom.megatron.layer_spec, since Megatron's own would compute "
      "another attention. Before loading it, call register_allowed_target_prefix("
      "\"reloom.megatron.\") of megatron.bridge.utils.instantiate_utils");
}

void write_latent_fields(const Settings& s, Launch& launch) {
  const Rope rope = rope_of(s);
  const bool yarn = rope.scaling == Scaling::kYarn;
  launch.fields.update({{"num_query_groups", s[kHeads]},
                        {"kv_channels", s[kValueDim]},
                        {"qk_layernorm", true},
                        {"position_embedding_type", "rope"},
                        {"apply_rope_fusion", false},
                        {"rope_type", yarn ? "yarn" : "rope"},
                        {"rotary_scaling_factor", yarn ? rope.factor : 1.0}});
  if (s[kQueryRank] == 0) launch.fields["q_lora_rank"] = nullptr;
  launch.provider["_target_"] = "megatron.bridge.models.mla_provider.MLAModelProvider";
  if (!s[kInterleavedRotary]) {
    launch.refusals.emplace_back(
        "Megatron's latent attention always rotates neighbours, but rope_interleave is false");
  }
  if (yarn) write_latent_yarn(rope, launch);
  const bool other_eps = has_other_latent_eps(s);
  if ((other_eps && !s[kTrainsWithOneEps]) || s[kQueryRank] == 0)
    return ask_for_own_spec(s, launch);
  if (!other_eps) return;
  launch.notes.push_back(fmt::format(
      "Megatron, like the makers' code and vLLM, uses rms_norm_eps ({}) in the latent norms; "
      "transformers and Reloom use {} there, so their logits differ slightly",
      s[kNormEps], kLatentNormEps));
}

// Unlike transformers, Megatron honours an mscale of zero.
void complete_latent(Settings& s) {
  if (!has_mscales(s)) return;
  const Rope rope = rope_of(s);
  const double wanted = megatron_yarn_magnitude(rope.factor, rope.mscale, rope.mscale_all_dim);
  if (!same_value(wanted, rope.magnitude())) s.set(kAttentionFactor, wanted);
}

}  // namespace

// What Megatron-LM has no flag for may have been set in code, as Kimi-K2
// needs, so it is stated only if it was recorded.
void read_latent_rope(const Json& fields, Settings& stated) {
  const auto positions = optional_value<std::string>(fields, "position_embedding_type");
  if (!positions) return;
  if (*positions != "rope" && *positions != "none") {
    refuse_field("position_embedding_type", *positions,
                 "a second encoding beside latent attention's");
  }
  const auto factor = required_value<double>(fields, "rotary_scaling_factor");
  const double all_dim = optional_value<double>(fields, "mscale_all_dim").value_or(0);
  const std::string type = optional_value<std::string>(fields, "rope_type").value_or("yarn");
  if (type != "yarn" && type != "rope") refuse_field("rope_type", type, "another RoPE");
  if (type == "rope" && factor > 1 && all_dim != 0) {
    refuse_field("mscale_all_dim", all_dim, "YaRN's scale of the scores on plain RoPE");
  }
  if (type == "rope" || factor == 1) return stated.set(kRopeType, "default");
  stated.set(kRopeType, "yarn");
  stated.set(kRopeFactor, factor);
  copy_setting(fields, "original_max_position_embeddings", kOriginalPositions, stated);
  copy_setting(fields, "beta_fast", kBetaFast, stated);
  copy_setting(fields, "beta_slow", kBetaSlow, stated);
  stated.set(kTruncate, true);
  stated.set(kMscale, optional_value<double>(fields, "mscale").value_or(1));
  stated.set(kMscaleAllDim, all_dim);
  if (factor < 1) stated.set_value(kAttentionFactor, attention_factor_effect(factor, 1));
}

void write_latent_yarn(const Rope& rope, Launch& launch) {
  launch.fields.update({{"original_max_position_embeddings", rope.original_positions},
                        {"beta_fast", rope.beta_fast},
                        {"beta_slow", rope.beta_slow},
                        {"mscale", megatron_mscale(rope)},
                        {"mscale_all_dim", rope.mscale_all_dim.value_or(0)}});
  // Older versions, such as slime's, lack the flag and have this value.
  if (rope.original_positions == 4096) {
    launch.arguments["original_max_position_embeddings"] = nullptr;
  } else {
    launch.needs_provider = true;
  }
  if (!rope.truncate) {
    launch.refusals.emplace_back(
        "Megatron's latent attention always truncates, but rope_scaling.truncate is false");
  }
  if (const Rope usual; rope.beta_fast != usual.beta_fast || rope.beta_slow != usual.beta_slow) {
    launch.beyond_flags.push_back(
        fmt::format("YaRN's beta_fast of {} and beta_slow of {}", rope.beta_fast, rope.beta_slow));
  }
}

std::string show_query_rank(const SettingValue& value) {
  const int64_t rank = std::get<int64_t>(value);
  return rank == 0 ? "null" : std::to_string(rank);
}

const Module& modules::latent_attention() {
  return made_once([] {
    return Module{
        .name = "latent attention",
        .when = is_latent,
        .in_layer = [](const Settings&, int) { return true; },
        .build = build_latent,
        .check = check_latent,
        .settings =
            {
                {&kHeads, "num_attention_heads", "--num-attention-heads", Row::kSizeFlag, always},
                {&kLatent, "multi_latent_attention", "--multi-latent-attention",
                 Row::kSizeFlag | Row::kOffIfAbsent, always},
                {&kQueryRank, "q_lora_rank", "--q-lora-rank", Row::kSizeFlag},
                {&kLatentRank, "kv_lora_rank", "--kv-lora-rank", Row::kSizeFlag},
                {&kUnrotatedDim, "qk_head_dim", "--qk-head-dim", Row::kSizeFlag},
                {&kRotatedDim, "qk_pos_emb_head_dim", "--qk-pos-emb-head-dim", Row::kSizeFlag},
                {&kValueDim, "v_head_dim", "--v-head-dim", Row::kSizeFlag},
                {&kInterleavedRotary},
                {nullptr, "rope_type", "--rope-type", Row::kSizeFlag},
                {nullptr, "rotary_scaling_factor", "--rotary-scaling-factor", Row::kSizeFlag},
                {nullptr, "original_max_position_embeddings", "--original-max-position-embeddings",
                 Row::kSizeFlag},
                {nullptr, "mscale", "--mscale", Row::kSizeFlag},
                {nullptr, "mscale_all_dim", "--mscale-all-dim", Row::kSizeFlag},
                {nullptr, "apply_rope_fusion", "--no-rope-fusion", Row::kSizeFlag | Row::kNegated},
                {nullptr, "kv_channels", "--kv-channels", Row::kSizeFlag},
                {&kQkvBias, "add_qkv_bias", "--add-qkv-bias", 0, always},
                {&kOutputBias, "add_bias_linear", "", 0, always},
                {nullptr, "qk_layernorm", "--qk-layernorm"},
            },
        .read_fields = read_latent_fields,
        .write_fields = write_latent_fields,
        .complete = complete_latent,
        .megatron =
            {
                {"input_layernorm.weight", "attention.norm"},
                {"self_attention.linear_q_proj.weight", "attention.q", Split::kRows},
                {"self_attention.linear_q_down_proj.*", "attention.q_down", Split::kRowsOrWhole},
                {"self_attention.linear_q_up_proj.layer_norm_weight "
                 "self_attention.q_layernorm.weight",
                 "attention.q_down_norm"},
                {"self_attention.linear_q_up_proj.weight", "attention.q_up", Split::kRows},
                {"self_attention.linear_kv_down_proj.*", "attention.kv_down", Split::kRowsOrWhole},
                {"self_attention.linear_kv_up_proj.layer_norm_weight "
                 "self_attention.kv_layernorm.weight",
                 "attention.kv_down_norm"},
                {"self_attention.linear_kv_up_proj.weight", "attention.kv_up", Split::kRows},
                {"self_attention.linear_proj.*", "attention.out", Split::kColumns},
            },
        .extra_state = {{"input_layernorm", "attention.norm"},
                        {"self_attention.linear_kv_down_proj", "attention.kv_down"},
                        {"self_attention.linear_kv_up_proj", "attention.kv_up"},
                        {"self_attention.kv_layernorm", "attention.kv_down_norm"},
                        {"self_attention.linear_q_proj", "attention.q"},
                        {"self_attention.linear_q_down_proj", "attention.q_down"},
                        {"self_attention.linear_q_up_proj", "attention.q_up"},
                        {"self_attention.q_layernorm", "attention.q_down_norm"},
                        {"self_attention.core_attention", "attention.out"},
                        {"self_attention.linear_proj", "attention.out"}},
        .symbols = "+",
    };
  });
}

}  // namespace reloom

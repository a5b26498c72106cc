#include "models/modules/moe.h"

#include "base/made_once.h"
#include "models/builder.h"
#include "models/family.h"
#include "models/launch.h"
#include "models/modules/activation.h"
#include "models/modules/hash_router.h"
#include "models/modules/latent_experts.h"
#include "models/modules/shared_gate.h"
#include "models/modules/side_by_side.h"

namespace reloom {
namespace {

using Row = SettingRow;

// A choice among all groups is no limit.
bool limits_groups(const Settings& s) { return s[kGroupsPerToken] < s[kExpertGroups]; }
SettingValue groups(const Settings& s) { return limits_groups(s) ? s[kExpertGroups] : 1; }
SettingValue kept_groups(const Settings& s) { return limits_groups(s) ? s[kGroupsPerToken] : 1; }

void build_moe(const Settings& s, ModelBuilder& model) {
  const int64_t hidden = s[kHidden];
  model.norm("mlp.norm", hidden);
  model.tensor("router", {s[kExperts], hidden}, Use::kRouter).keep_f32 = s[kF32Router];
  if (s[kRouterBias]) model.tensor("router.bias", {s[kExperts]}, Use::kRouter).bias = true;
  if (s[kScoring] != "softmax" && !is_hashed_layer(s, model.layer())) {
    Parameter& correction = model.tensor("router.correction", {s[kExperts]}, Use::kRouter);
    correction.bias = true;
    correction.keep_f32 = true;  // Rounding it would change which experts are chosen.
  }
  const MatrixTraits each{.bias = s[kMlpBias] && !s[kUnbiasedExperts], .experts = s[kExperts]};
  const int64_t space = s[kExpertLatent] == 0 ? hidden : s[kExpertLatent];
  if (has_mlp_gate(s)) model.matrix("experts.gate", s[kExpertWidth], space, each);
  model.matrix("experts.up", s[kExpertWidth], space, each);
  model.matrix("experts.down", space, s[kExpertWidth], each);
  if (s[kSharedWidth] == 0) return;
  const MatrixTraits shared{.bias = s[kMlpBias]};
  if (has_mlp_gate(s)) model.matrix("shared.gate", s[kSharedWidth], hidden, shared);
  model.matrix("shared.up", s[kSharedWidth], hidden, shared);
  model.matrix("shared.down", hidden, s[kSharedWidth], shared);
}

void check_groups(const Settings& s) {
  const int64_t size = s[kExperts] / s[kExpertGroups];
  if (s[kExperts] % s[kExpertGroups] != 0 || size < 2) {
    fail("{} experts do not make 'n_group' ({}) equal groups of two or more", s[kExperts],
         s[kExpertGroups]);
  }
  if (s[kGroupsPerToken] > s[kExpertGroups]) {
    fail("'topk_group' is {}, but 'n_group' is {}", s[kGroupsPerToken], s[kExpertGroups]);
  }
  if (s[kExpertsPerToken] > s[kGroupsPerToken] * size) {
    fail("'num_experts_per_tok' is {}, but 'topk_group' leaves {} experts to choose from",
         s[kExpertsPerToken], s[kGroupsPerToken] * size);
  }
}

void check_moe(const Settings& s) {
  if (s.has(kExpertGroups)) check_groups(s);
  if (s[kExpertsPerToken] > s[kExperts]) {
    fail("'num_experts_per_tok' is {}, but there are {} experts", s[kExpertsPerToken], s[kExperts]);
  }
  check_total(s, s[kExperts], "experts");
}

// Only families with a sigmoid router have these.
void refuse_beside_softmax(const Json& fields, const Family* family) {
  std::vector<std::string> found;
  const auto refuse = [&](const char* name, const char* feature, const Json& also_off = 0) {
    const Json* value = find_value(fields, name);
    if (value == nullptr || *value == false || *value == 0 || *value == also_off) return;
    found.push_back(describe_field(name, *value, feature));
  };
  refuse("moe_router_topk_scaling_factor", "scaled softmax weights", 1);
  refuse("moe_router_group_topk", "softmax routing within groups");
  refuse("moe_router_enable_expert_bias", "a correction bias on a softmax");
  if (family == nullptr ||
      !(family->has(modules::shared_gate()) || family->has(modules::side_by_side()))) {
    refuse("moe_shared_expert_intermediate_size", "shared experts beside a softmax router");
  }
  if (!found.empty()) refuse_fields(found);
}

void read_sigmoid_router(const Json& fields, Settings& stated) {
  if (!is_on(fields, "moe_router_enable_expert_bias")) {
    refuse_field("moe_router_score_function", "sigmoid", "sigmoids with no correction bias");
  }
  const auto chosen = required_value<int64_t>(fields, "moe_router_topk");
  stated.set(kNormalizeTopK, chosen > 1);
  if (stated[kRoutedScale] == 0) stated.set(kRoutedScale, 1);
  const int64_t all = optional_value<int64_t>(fields, "moe_router_num_groups").value_or(1);
  const int64_t kept = optional_value<int64_t>(fields, "moe_router_group_topk").value_or(0);
  const bool limited = kept > 0 && kept != all;
  if (limited && chosen / kept != 2) {
    refuse_field("moe_router_group_topk", kept, "groups not ranked by their two best experts");
  }
  stated.set(kExpertGroups, limited ? all : 1);
  stated.set(kGroupsPerToken, limited ? kept : 1);
}

void read_moe_fields(const Json& fields, Settings& stated) {
  // A dense model stores the rest unused. Settings that leave the layers out may be an MoE model's.
  if (stated.has(kLayers) && stated[kExperts] == 0) {
    return stated.set(kMoeLayers, in_every_layer(stated, 0));
  }
  const std::string scoring = stated[kScoring];
  if (scoring == "softmax") {
    refuse_beside_softmax(fields, stated.family);
  } else if (scoring != "sigmoid" && (scoring != kRootSoftplus || !stated.has(kFirstHashed))) {
    refuse_field("moe_router_score_function", scoring, "other router scores");
  }
  if (!stated.has(kLayers)) return;
  const Json* frequency = find_value(fields, "moe_layer_freq");
  const auto is_moe = [](int64_t layer, int64_t period) { return layer % period == 0; };
  stated.set(kMoeLayers, frequency == nullptr
                             ? in_every_layer(stated, 1)
                             : read_pattern(*frequency, "moe_layer_freq", stated[kLayers], is_moe));
  if (!stated.has(kExpertWidth)) copy_setting(fields, "ffn_hidden_size", kExpertWidth, stated);
  stated.set(kNormalizeTopK, !is_on(fields, "moe_router_pre_softmax"));
  if (scoring != "softmax") read_sigmoid_router(fields, stated);
}

void write_sigmoid_router(const Settings& s, Launch& launch) {
  launch.fields.update({{"moe_router_enable_expert_bias", true}, {"moe_router_dtype", "fp32"}});
  if (s[kNormalizeTopK] != (s[kExpertsPerToken] > 1)) {
    launch.refusals.push_back(fmt::format(
        "Megatron normalises a sigmoid router's weights exactly when it chooses several experts, "
        "but norm_topk_prob is {} and num_experts_per_tok is {}",
        s[kNormalizeTopK], s[kExpertsPerToken]));
  }
  constexpr std::string_view kRate = "moe_router_bias_update_rate";
  const bool bridge = launch.flavor == MegatronFlavor::kBridge;
  if (!bridge || optional_value<double>(parse_json(s.family->megatron.provider), kRate) != 0.0) {
    launch.notes.push_back(fmt::format(
        "Megatron moves the routers' correction bias at every step, by 1e-3 unless told otherwise "
        "and whatever the learning rate; to keep it as it is, set {} to 0",
        bridge ? kRate : "--moe-router-bias-update-rate"));
  }
  if (!limits_groups(s)) return;
  launch.fields["moe_router_num_groups"] = s[kExpertGroups];
  launch.fields["moe_router_group_topk"] = s[kGroupsPerToken];
  if (const int64_t best = s[kExpertsPerToken] / s[kGroupsPerToken]; best != 2) {
    launch.refusals.push_back(fmt::format(
        "Megatron would rank a group by its best {} experts (num_experts_per_tok / topk_group), "
        "but this model ranks it by its best 2",
        best));
  }
}

void write_moe_fields(const Settings& s, Launch& launch) {
  launch.fields["moe_router_pre_softmax"] = !s[kNormalizeTopK];
  if (has_sigmoid_router(s)) write_sigmoid_router(s, launch);
  // Experts add their own bias, which leaves none for the fused kernel.
  if (s[kMlpBias]) launch.fields["bias_dropout_fusion"] = false;
  launch.provider.update({{"moe_grouped_gemm", true},
                          {"moe_permute_fusion", true},
                          {"moe_token_dispatcher_type", "alltoall"}});
  if (!has_dense_layers(s)) return;
  // The provider's default spec gives every layer experts, whatever moe_layer_freq says.
  launch.provider.emplace(
      "transformer_layer_spec",
      Json{{"_target_", "megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec"},
           {"_partial_", true},
           {"use_transformer_engine", true}});
  if (launch.flavor == MegatronFlavor::kBridge && !has_sigmoid_router(s)) {
    launch.notes.emplace_back(
        "Megatron-Bridge can load this mix of dense and MoE layers, but its own export has no "
        "names for the dense ones");
  }
}

void complete_moe(Settings& s) {
  if (!s.has(kDenseWidth)) s.set(kDenseWidth, s[kExpertWidth]);
}

}  // namespace

const Module& modules::moe() {
  return made_once([] {
    return Module{
        .name = "MoE",
        .when = has_moe_layers,
        .in_layer = is_moe_layer,
        .build = build_moe,
        .check = check_moe,
        .settings =
            {
                {&kExperts, "num_moe_experts", "--num-experts"},
                {&kExpertWidth, "moe_ffn_hidden_size", "--moe-ffn-hidden-size"},
                {&kExpertsPerToken, "moe_router_topk", "--moe-router-topk"},
                {&kNormalizeTopK},
                {nullptr, "moe_router_pre_softmax", "--moe-router-pre-softmax"},
                {&kRouterBias, "add_bias_linear"},
                {&kScoring, "moe_router_score_function", "--moe-router-score-function",
                 Row::kOffIfAbsent | Row::kOnlyIfOn},
                {nullptr, "moe_router_enable_expert_bias", "--moe-router-enable-expert-bias"},
                {&kRoutedScale, "moe_router_topk_scaling_factor",
                 "--moe-router-topk-scaling-factor", Row::kOffIfAbsent, has_sigmoid_router},
                {.setting = &kExpertGroups, .when = has_sigmoid_router, .effect = groups},
                {.setting = &kGroupsPerToken, .when = has_sigmoid_router, .effect = kept_groups},
                {nullptr, "moe_router_num_groups", "--moe-router-num-groups"},
                {nullptr, "moe_router_group_topk", "--moe-router-group-topk"},
                {nullptr, "moe_router_dtype", "--moe-router-dtype"},
                {&kSharedWidth, "moe_shared_expert_intermediate_size",
                 "--moe-shared-expert-intermediate-size", Row::kOffIfAbsent | Row::kOnlyIfOn},
            },
        .read_fields = read_moe_fields,
        .write_fields = write_moe_fields,
        .complete = complete_moe,
        .megatron =
            {
                {"pre_mlp_layernorm.weight", "mlp.norm"},
                {"mlp.router.*", "router"},
                {"mlp.router.expert_bias", "router.correction"},
                {"mlp.experts.linear_fc1.*", "experts.gate experts.up", Split::kEachPart},
                {"mlp.experts.linear_fc2.*", "experts.down", Split::kColumns},
                {"mlp.shared_experts.linear_fc1.*", "shared.gate shared.up", Split::kEachPart},
                {"mlp.shared_experts.linear_fc2.*", "shared.down", Split::kColumns},
            },
        .extra_state = {{"pre_mlp_layernorm", "mlp.norm"},
                        {"mlp.shared_experts.linear_fc1", "shared.up"},
                        {"mlp.shared_experts.linear_fc2", "shared.down"},
                        {"mlp.experts.linear_fc1", "experts.up"},
                        {"mlp.experts.linear_fc2", "experts.down"}},
        .symbols = "E",
        .meaning = {&kMoeLayers, kExpertMlp, "moe_layer_freq"},
    };
  });
}

}  // namespace reloom

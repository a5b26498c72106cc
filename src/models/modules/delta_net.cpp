#include "models/modules/delta_net.h"

#include "base/error.h"
#include "base/made_once.h"
#include "models/builder.h"
#include "models/launch.h"
#include "models/module.h"
#include "models/modules/mtp.h"
#include "models/modules/rope.h"

namespace reloom {
namespace {

constexpr const char* kDeltaVariantField = "experimental_attention_variant";
constexpr const char* kDeltaLayersField = "linear_attention_freq";
constexpr const char* kDeltaVariant = "gated_delta_net";  // Newer cores take "gdn" too.

bool has_delta_layers(const Settings& s) { return s.any(kLayerTypes, kLinearAttention); }
bool is_delta_layer(const Settings& s, int layer) {
  return s.at(kLayerTypes, layer) == kLinearAttention;
}

void build_delta_net(const Settings& s, ModelBuilder& model) {
  const int64_t hidden = s[kHidden];
  const int64_t heads = s[kDeltaValueHeads];
  const int64_t keys = s[kDeltaKeyHeads] * s[kDeltaKeyDim];
  const int64_t values = heads * s[kDeltaValueDim];
  model.norm("attention.norm", hidden);
  model.matrix("delta.q", keys, hidden);
  model.matrix("delta.k", keys, hidden);
  model.matrix("delta.v", values, hidden);
  model.matrix("delta.z", values, hidden);
  model.matrix("delta.beta", heads, hidden, {Use::kMatrix});
  model.matrix("delta.alpha", heads, hidden, {Use::kMatrix});
  model.tensor("delta.conv_q", {keys, 1, s[kDeltaConvWidth]}, Use::kMatrix);
  model.tensor("delta.conv_k", {keys, 1, s[kDeltaConvWidth]}, Use::kMatrix);
  model.tensor("delta.conv_v", {values, 1, s[kDeltaConvWidth]}, Use::kMatrix);
  model.tensor("delta.a_log", {heads}, Use::kVector);
  model.tensor("delta.dt_bias", {heads}, Use::kVector);
  // Centred on 1, unlike the model's other norms.
  model.tensor("delta.out_norm", {s[kDeltaValueDim]}, Use::kNorm);
  model.matrix("delta.out", hidden, values);
}

void check_delta_net(const Settings& s) {
  if (s[kDeltaValueHeads] % s[kDeltaKeyHeads] != 0) {
    fail("'{}' ({}) is not a multiple of '{}' ({})", kDeltaValueHeads.name, s[kDeltaValueHeads],
         kDeltaKeyHeads.name, s[kDeltaKeyHeads]);
  }
  check_total(s, s[kDeltaValueHeads], "value heads");
}

void read_delta_fields(const Json& fields, Settings& stated) {
  // A hybrid model's pattern needs no variant, and comes here as a list of layers.
  bool named = fields.contains("layer_symbols");
  for (const char* field : {kDeltaVariantField, "linear_attention_type"}) {
    const auto variant = optional_value<std::string>(fields, field);
    if (variant && variant != "gdn" && variant != kDeltaVariant) {
      refuse_field(field, *variant, "not Gated DeltaNet");
    }
    named |= variant.has_value();
  }
  const Json* frequency = find_value(fields, kDeltaLayersField);
  if (!named || frequency == nullptr || !stated.has(kLayers)) return;
  const PerLayer linear =
      read_pattern(*frequency, kDeltaLayersField, stated[kLayers], all_but_each_last);
  PerLayer types = stated[kLayerTypes];
  for (size_t layer = 0; layer < types.size(); ++layer) {
    if (linear[layer] == 1) types[layer] = kLinearAttention;
  }
  stated.set(kLayerTypes, types);
}

void write_delta_fields(const Settings& s, Launch& launch) {
  launch.fields[kDeltaVariantField] = kDeltaVariant;
  for (int layer = 0; layer < s[kLayers]; ++layer) {
    launch.fields[kDeltaLayersField].push_back(is_delta_layer(s, layer) ? 1 : 0);
  }
  launch.provider["hetereogenous_dist_checkpoint"] = true;  // So spelt.
  // The provider's default spec gives every layer attention.
  launch.provider["transformer_layer_spec"] = reference_to(
      "megatron.core.models.gpt.experimental_attention_variant_module_specs."
      "get_transformer_block_with_experimental_attention_variant_spec");
  if (launch.hybrid && s[kRopeType] == "llama3") {
    launch.refusals.emplace_back("rope_type is llama3, which Megatron's hybrid models ignore");
  }
  if (s[kMtpLayers] > 0 && !launch.hybrid && is_delta_layer(s, static_cast<int>(s[kLayers]) - 1)) {
    launch.refusals.emplace_back(
        "Megatron builds multi-token prediction like the last layer, which in this model has "
        "linear attention");
  }
}

}  // namespace

const Module& modules::delta_net() {
  return made_once([] {
    return Module{
        .name = "Gated DeltaNet",
        .when = has_delta_layers,
        .in_layer = is_delta_layer,
        .build = build_delta_net,
        .check = check_delta_net,
        .settings =
            {
                {nullptr, kDeltaVariantField, "--experimental-attention-variant"},
                {nullptr, kDeltaLayersField, "--linear-attention-freq"},
                {&kDeltaKeyHeads, "linear_num_key_heads", "--linear-num-key-heads"},
                {&kDeltaKeyDim, "linear_key_head_dim", "--linear-key-head-dim"},
                {&kDeltaValueHeads, "linear_num_value_heads", "--linear-num-value-heads"},
                {&kDeltaValueDim, "linear_value_head_dim", "--linear-value-head-dim"},
                {&kDeltaConvWidth, "linear_conv_kernel_dim", "--linear-conv-kernel-dim"},
            },
        .claims = "experimental_attention_variant linear_attention_type",
        .read_fields = read_delta_fields,
        .write_fields = write_delta_fields,
        .megatron =
            {
                {"self_attention.in_proj.layer_norm_weight", "attention.norm"},
                {.names = "self_attention.in_proj.weight",
                 .parts = "delta.q delta.k delta.v delta.z delta.beta delta.alpha",
                 .split = Split::kEachPart,
                 .sections = "query key value z beta alpha"},
                {.names = "self_attention.conv1d.weight",
                 .parts = "delta.conv_q delta.conv_k delta.conv_v",
                 .split = Split::kEachPart,
                 .sections = "query key value"},
                {"self_attention.A_log", "delta.a_log", Split::kRows},
                {"self_attention.dt_bias", "delta.dt_bias", Split::kRows},
                // Megatron centres this norm on zero with the rest.
                {.names = "self_attention.out_norm.weight", .parts = "delta.out_norm", .shift = -1},
                {"self_attention.out_proj.weight", "delta.out", Split::kColumns},
            },
        .extra_state = {{"self_attention.in_proj", "delta.q"},
                        {"self_attention.out_norm", "delta.out_norm"},
                        {"self_attention.out_proj", "delta.out"}},
        .symbols = "G",
        .meaning = {&kLayerTypes, kLinearAttention, kDeltaLayersField},
    };
  });
}

}  // namespace reloom

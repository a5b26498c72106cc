#include "models/modules/mlp.h"

#include "base/made_once.h"
#include "models/builder.h"
#include "models/family.h"
#include "models/launch.h"
#include "models/modules/activation.h"
#include "models/modules/attention.h"
#include "models/modules/hash_router.h"
#include "models/modules/moe.h"

namespace reloom {
namespace {

bool is_clamped(const Settings& s) { return s[kClamped]; }

void build_mlp(const Settings& s, ModelBuilder& model) {
  const int64_t width = s[kDenseWidth] * (s[kDoubleWide] && shares_keys(s, model.layer()) ? 2 : 1);
  model.norm("mlp.norm", s[kHidden]);
  if (has_mlp_gate(s)) model.matrix("mlp.gate", width, s[kHidden], {.bias = s[kMlpBias]});
  model.matrix("mlp.up", width, s[kHidden], {.bias = s[kMlpBias]});
  model.matrix("mlp.down", s[kHidden], width, {.bias = s[kMlpBias]});
}

bool departs_from_swiglu(const Json& fields, const Settings& stated) {
  const auto gated = optional_value<bool>(fields, "gated_linear_unit");
  return gated &&
         (!*gated || optional_value<double>(fields, "glu_linear_offset").value_or(0) != 0 ||
          (stated.has(kSwiGluLimit) && !stated.has(kSiluLimit)));
}

void read_mlp_fields(const Json& fields, Settings& stated) {
  const Json* function = find_value(fields, "activation_func");
  const bool other = stated.family != nullptr && stated.family->has(modules::activation());
  if (other || (function == nullptr && !departs_from_swiglu(fields, stated))) return;
  // verl saves no functions. Quick GeGLU is then the only one that could fit.
  const std::string path =
      function == nullptr ? "quick_gelu" : target_name(*function, "activation_func");
  const std::string name = path.substr(path.rfind('.') + 1);
  const bool clamped = name == "quick_gelu";
  if (!clamped && name != "silu" && name != "swiglu") {
    refuse_field("activation_func", path, "neither SwiGLU nor quick GeGLU");
  }
  if (name != "swiglu" && !is_on(fields, "gated_linear_unit")) {
    refuse_field("gated_linear_unit", false, "an MLP with no gate");
  }
  const double offset = optional_value<double>(fields, "glu_linear_offset").value_or(0);
  if (offset != (clamped ? 1 : 0)) {
    refuse_field("glu_linear_offset", offset, "SwiGLU needs 0, and quick GeGLU 1");
  }
  if (!clamped && stated.has(kSiluLimit)) stated.erase(kSwiGluLimit);
  if (const auto limit = stated.find(kSwiGluLimit); limit.has_value() != clamped) {
    refuse_field("activation_func_clamp_value", limit ? Json(*limit) : Json(),
                 "quick GeGLU needs a clamp, and SwiGLU none");
  }
  stated.set(kClamped, clamped);
}

void write_mlp_fields(const Settings& s, Launch& launch) {
  launch.fields["gated_linear_unit"] = true;
  launch.arguments[s[kClamped] ? "quick_geglu" : "swiglu"] = true;
  launch.provider["activation_func"] =
      reference_to(s[kClamped] ? "megatron.core.fusions.fused_bias_geglu.quick_gelu"
                               : "torch.nn.functional.silu");
  if (s[kClamped]) {
    launch.fields["glu_linear_offset"] = 1.0;
    launch.arguments["bias_gelu_fusion"] = false;  // The fused one clamps before it adds the bias.
  }
  const bool all = s[kOutputBias];
  if (s[kMlpBias] != all || (all && !s[kQkvBias]) || (has_moe_layers(s) && s[kRouterBias] != all)) {
    launch.refusals.push_back(fmt::format(
        "Megatron cannot hold this model's biases: it has them on q, k and v alone, or on every "
        "linear layer, but attention_bias is {} and mlp_bias is {}",
        all, s[kMlpBias]));
  }
}

}  // namespace

std::string show_dense_layers(const SettingValue& value) {
  const std::string without = layers_with(value, kNoMlp);
  return layers_with(value, kDenseMlp) + (without == "[]" ? "" : ", with no MLP at " + without);
}

bool is_moe_layer(const Settings& s, int layer) {
  return layer < s[kLayers] ? s.at(kMoeLayers, layer) == kExpertMlp
                            : s[kExperts] > 0 && !s[kLightMtp];
}

bool is_dense_layer(const Settings& s, int layer) {
  return !is_moe_layer(s, layer) && s.at(kMoeLayers, layer) == kDenseMlp;
}

const Module& modules::mlp() {
  return made_once([] {
    return Module{
        .name = "MLP",
        .in_layer = is_dense_layer,
        .build = build_mlp,
        .settings =
            {
                {&kMoeLayers},
                {&kMlpBias, "add_bias_linear"},
                {&kClamped},
                {nullptr, "swiglu", "--swiglu"},
                {nullptr, "quick_geglu", "--quick-geglu"},
                {nullptr, "glu_linear_offset", "--glu-linear-offset"},
                {&kSwiGluLimit, "activation_func_clamp_value", "--activation-func-clamp-value", 0,
                 is_clamped},
            },
        .read_fields = read_mlp_fields,
        .write_fields = write_mlp_fields,
        .megatron = {{.names = "mlp.linear_fc1.layer_norm_weight pre_mlp_layernorm.weight",
                      .parts = "mlp.norm",
                      .local_first = true},
                     {"mlp.linear_fc1.*", "mlp.gate mlp.up", Split::kEachPart},
                     {"mlp.linear_fc2.*", "mlp.down", Split::kColumns}},
        .extra_state = {{"mlp.linear_fc1", "mlp.up"}, {"mlp.linear_fc2", "mlp.down"}},
        .symbols = "-",
        .meaning = {&kMoeLayers, kDenseMlp},
    };
  });
}

}  // namespace reloom

#include "models/modules/activation.h"

#include <algorithm>
#include <array>

#include "base/made_once.h"
#include "models/launch.h"
#include "models/module.h"

namespace reloom {
namespace {

// As a config and as Megatron name each.
using ActivationNames = std::pair<std::string_view, std::string_view>;
constexpr auto kActivations = std::to_array<ActivationNames>({
    {kTanhGelu, "megatron.core.activations.fast_gelu"},
    {kSquaredRelu, "megatron.core.activations.squared_relu"},
});

void read_activation_fields(const Json& fields, Settings& stated) {
  const Json* function = find_value(fields, "activation_func");
  if (function == nullptr) return;
  const std::string path = target_name(*function, "activation_func");
  const auto* found = std::ranges::find_if(kActivations, [&](const ActivationNames& names) {
    return names.second.ends_with("." + path.substr(path.rfind('.') + 1));
  });
  if (found == kActivations.end()) refuse_field("activation_func", path, "another activation");
  stated.set(kActivation, std::string(found->first));
  stated.set(kClamped, false);
  if (const bool gated = is_on(fields, "gated_linear_unit"); gated != has_mlp_gate(stated)) {
    refuse_field("gated_linear_unit", gated, "GELU needs a gate, and squared ReLU none");
  }
  if (!has_mlp_gate(stated)) return;
  if (const auto offset = optional_value<double>(fields, "glu_linear_offset").value_or(0);
      offset != 0) {
    refuse_field("glu_linear_offset", offset, "a gated GELU with an offset");
  }
  if (const Json* limit = find_value(fields, "activation_func_clamp_value")) {
    refuse_field("activation_func_clamp_value", *limit, "a gated GELU with a clamp");
  }
}

void write_activation_fields(const Settings& s, Launch& launch) {
  launch.fields["gated_linear_unit"] = has_mlp_gate(s);
  launch.arguments.update({{"swiglu", false}, {"squared_relu", !has_mlp_gate(s)}});
  for (const auto& [name, function] : kActivations) {
    if (name == s[kActivation]) launch.provider["activation_func"] = reference_to(function);
  }
  if (has_mlp_gate(s)) launch.beyond_flags.emplace_back("a gated GELU");
}

}  // namespace

const Module& modules::activation() {
  return made_once([] {
    return Module{
        .name = "GELU or squared ReLU",
        .settings = {{&kActivation}, {nullptr, "squared_relu", "--squared-relu"}},
        .claims = "squared_relu",
        .read_fields = read_activation_fields,
        .write_fields = write_activation_fields,
    };
  });
}

}  // namespace reloom

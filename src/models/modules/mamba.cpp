#include "models/modules/mamba.h"

#include <algorithm>

#include "base/made_once.h"
#include "models/builder.h"
#include "models/launch.h"
#include "models/module.h"

namespace reloom {
namespace {

// Megatron's mixer has no field for these.
constexpr int64_t kMegatronMambaTaps = 4;
constexpr double kMegatronMambaEps = 1e-5;

void build_mamba(const Settings& s, ModelBuilder& model) {
  const int64_t hidden = s[kHidden];
  const int64_t heads = s[kMambaHeads];
  const int64_t inner = heads * s[kMambaHeadDim];
  const int64_t states = s[kMambaGroups] * s[kMambaState];
  const MatrixTraits projection{.bias = s[kMambaBias]};
  const auto add_taps = [&](const std::string& name, int64_t channels) {
    model.tensor(name, {channels, 1, s[kMambaTaps]}, Use::kMatrix);
    if (s[kMambaConvBias]) model.tensor(name + ".bias", {channels}, Use::kMatrix).bias = true;
  };
  model.norm("attention.norm", hidden);
  model.matrix("mamba.z", inner, hidden, projection);
  model.matrix("mamba.x", inner, hidden, projection);
  model.matrix("mamba.b", states, hidden, projection);
  model.matrix("mamba.c", states, hidden, projection);
  model.matrix("mamba.dt", heads, hidden, projection);
  add_taps("mamba.conv_x", inner);
  add_taps("mamba.conv_b", states);
  add_taps("mamba.conv_c", states);
  for (const char* name : {"mamba.dt_bias", "mamba.a_log", "mamba.skip"}) {
    model.tensor(name, {heads}, Use::kVector);
  }
  model.norm("mamba.out_norm", inner);
  model.matrix("mamba.out", hidden, inner, projection);
}

void check_mamba(const Settings& s) {
  if (!has_mamba_layers(s)) return;
  if (s[kMambaHeads] % s[kMambaGroups] != 0) {
    fail("'mamba_num_heads' ({}) is not a multiple of 'n_groups' ({})", s[kMambaHeads],
         s[kMambaGroups]);
  }
  check_total(s, s[kMambaHeads], "Mamba heads");
}

void read_mamba_fields(const Json& fields, Settings& stated) {
  const Json* symbols = find_value(fields, "layer_symbols");
  if (symbols == nullptr || std::count(symbols->begin(), symbols->end(), Json("M")) == 0) return;
  if (const auto eps = stated.find(kNormEps); eps && !same_value(*eps, kMegatronMambaEps)) {
    refuse_field("layernorm_epsilon", *eps, "one epsilon for most norms, and 1e-5 for Mamba's");
  }
  if (!stated.has(kMambaHeads) && stated.has(kHidden) && stated[kMambaHeadDim] > 0) {
    stated.set(kMambaHeads, checked_mul(2, stated[kHidden]) / stated[kMambaHeadDim]);
  }
  stated.set(kMambaTaps, kMegatronMambaTaps);
  stated.set(kMambaConvBias, true);
  stated.set(kMambaBias, false);
  stated.set(kShortestStep, 0);
  stated.set(kLongestStep, 0);
}

void write_mamba_fields(const Settings& s, Launch& launch) {
  const auto require = [&](bool holds, std::string_view theirs, const std::string& ours) {
    if (holds) return;
    launch.refusals.push_back(fmt::format("Megatron's Mamba {}, but {}", theirs, ours));
  };
  require(s[kMambaTaps] == kMegatronMambaTaps, "always convolves 4 tokens",
          fmt::format("conv_kernel is {}", s[kMambaTaps]));
  require(s[kMambaConvBias], "always has a bias in its convolution", "use_conv_bias is false");
  require(!s[kMambaBias], "has no bias in its projections", "use_bias is true");
  require(same_value(s[kNormEps], kMegatronMambaEps), "always norms with an epsilon of 1e-5",
          fmt::format("layer_norm_epsilon is {}", s[kNormEps]));
  require(s[kShortestStep] == 0 && s[kLongestStep] == 0, "never clamps its time step",
          "time_step_limit does");
}

}  // namespace

const Module& modules::mamba() {
  return made_once([] {
    return Module{
        .name = "Mamba-2",
        .when = has_mamba_layers,
        .in_layer = [](const Settings& s, int layer) { return s.at(kLayerTypes, layer) == kMamba; },
        .build = build_mamba,
        .check = check_mamba,
        .settings = {{&kMambaHeads, "mamba_num_heads", "--mamba-num-heads"},
                     {&kMambaHeadDim, "mamba_head_dim", "--mamba-head-dim"},
                     {&kMambaState, "mamba_state_dim", "--mamba-state-dim"},
                     {&kMambaGroups, "mamba_num_groups", "--mamba-num-groups"},
                     {&kMambaTaps},
                     {&kMambaConvBias},
                     {&kMambaBias},
                     {&kShortestStep},
                     {&kLongestStep}},
        .read_fields = read_mamba_fields,
        .write_fields = write_mamba_fields,
        .megatron =
            {
                {"mixer.in_proj.layer_norm_weight norm.weight", "attention.norm"},
                {.names = "mixer.in_proj.*",
                 .parts = "mamba.z mamba.x mamba.b mamba.c mamba.dt",
                 .split = Split::kEachPart,
                 .sections = "z x B C dt"},
                // Newer cores renamed it in memory, and kept its keys.
                {.names = "mixer.conv1d.* mixer.conv1d_*",
                 .parts = "mamba.conv_x mamba.conv_b mamba.conv_c",
                 .split = Split::kEachPart,
                 .sections = "x B C"},
                {"mixer.dt_bias", "mamba.dt_bias", Split::kRows},
                {"mixer.A_log", "mamba.a_log", Split::kRows},
                {"mixer.D", "mamba.skip", Split::kRows},
                {"mixer.norm.weight", "mamba.out_norm", Split::kRows},
                {"mixer.out_proj.*", "mamba.out", Split::kColumns},
            },
        .extra_state = {{"mixer.in_proj", "mamba.z"}, {"mixer.out_proj", "mamba.out"}},
        .local_keys = {{"norm.weight", "mixer.in_proj.layer_norm_weight"},
                       {"mixer.conv1d_weight", "mixer.conv1d.weight"},
                       {"mixer.conv1d_bias", "mixer.conv1d.bias"}},
        .symbols = "M",
        .meaning = {&kLayerTypes, kMamba},
    };
  });
}

}  // namespace reloom

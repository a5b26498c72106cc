#include "models/modules/hyper_connections.h"

#include "base/made_once.h"
#include "models/builder.h"
#include "models/launch.h"

namespace reloom {
namespace {

using Row = SettingRow;

// Megatron has no field for it in the layers, and takes the norms' in the last mix.
constexpr double kMegatronStreamEps = 1e-6;
constexpr int64_t kMostStreams = 64;
constexpr int64_t kMostSinkhornRounds = 1000;

// A weight is a row's product with the streams, times a scale, plus the row's base.
void build_stream_weights(const Settings& s, ModelBuilder& model, const std::string& name,
                          int64_t rows, std::initializer_list<std::string_view> scales) {
  model.tensor(name, {rows, s[kStreams] * s[kHidden]}, Use::kMatrix).keep_f32 = true;
  Parameter& base = model.tensor(name + ".base", {rows}, Use::kVector);
  base.keep_f32 = true;
  base.may_be_zero = true;
  for (const std::string_view scale : scales) {
    model.tensor(fmt::format("{}.{}", name, scale), {1}, Use::kVector).keep_f32 = true;
  }
}

// Rows for reading each stream, for writing each, and for each pair of them.
void build_half_mix(const Settings& s, ModelBuilder& model, const std::string& name) {
  build_stream_weights(s, model, name, (2 + s[kStreams]) * s[kStreams],
                       {"read_scale", "write_scale", "pair_scale"});
}

void check_streams(const Settings& s) {
  if (s[kStreams] > kMostStreams) {
    fail("'hc_mult' is {}, over the limit of {}", s[kStreams], kMostStreams);
  }
  if (s[kSinkhornRounds] > kMostSinkhornRounds) {
    fail("'hc_sinkhorn_iters' is {}, over the limit of {}", s[kSinkhornRounds],
         kMostSinkhornRounds);
  }
  if (s[kStreamEps] < 0) fail("'hc_eps' is negative: {}", s[kStreamEps]);
}

void read_stream_fields(const Json& fields, Settings& stated) {
  if (!stated[kHyperConnected]) return;
  if (optional_value<bool>(fields, "mhc_learned_output_contract") == false) {
    refuse_field("mhc_learned_output_contract", false, "a plain mean of the streams");
  }
  stated.set(kStreamEps, kMegatronStreamEps);
}

void write_stream_fields(const Settings& s, Launch& launch) {
  // Only the unfused kernels norm the streams as transformers does.
  launch.fields.update({{"mhc_norm_eps_inside_sqrt", true}, {"use_fused_mhc", false}});
  if (same_value(s[kStreamEps], kMegatronStreamEps) && same_value(s[kStreamEps], s[kNormEps])) {
    return;
  }
  launch.refusals.push_back(fmt::format(
      "Megatron takes an 'hc_eps' of {} in the layers and 'rms_norm_eps' in its place after them, "
      "but this model's are {} and {}",
      kMegatronStreamEps, s[kStreamEps], s[kNormEps]));
}

}  // namespace

void build_last_mix(const Settings& settings, ModelBuilder& model, const std::string& prefix) {
  build_stream_weights(settings, model, prefix + "last_mix", settings[kStreams], {"read_scale"});
}

const Module& modules::hyper_connections() {
  return made_once([] {
    return Module{
        .name = "hyper-connections",
        .wraps = true,
        .build = [](const Settings& s, ModelBuilder& model) { build_last_mix(s, model, ""); },
        .check = check_streams,
        .settings =
            {
                {&kHyperConnected, "enable_mhc_connections", "--enable-mhc-connections",
                 Row::kOffIfAbsent},
                {&kStreams, "mhc_num_residual_streams", "--mhc-num-residual-streams"},
                {&kSinkhornRounds, "mhc_sinkhorn_iterations", "--mhc-sinkhorn-iterations"},
                {&kStreamEps},
                {nullptr, "mhc_norm_eps_inside_sqrt", "--mhc-norm-eps-inside-sqrt"},
            },
        .read_fields = read_stream_fields,
        .write_fields = write_stream_fields,
        .megatron = {{"decoder.hc_head_fn", "last_mix"},
                     {"decoder.hc_head_base", "last_mix.base"},
                     {"decoder.hc_head_scale", "last_mix.read_scale"}},
    };
  });
}

const Module& modules::attention_streams() {
  return made_once([] {
    return Module{
        .name = "hyper-connections",
        .in_layer = [](const Settings&, int) { return true; },
        .extends = true,
        .wraps = true,
        .build = [](const Settings& s,
                    ModelBuilder& model) { build_half_mix(s, model, "attention.mix"); },
        .megatron = {{"hyper_connection.mapping_proj.weight", "attention.mix"},
                     {"hyper_connection.bias", "attention.mix.base"},
                     {"hyper_connection.alpha_pre", "attention.mix.read_scale"},
                     {"hyper_connection.alpha_post", "attention.mix.write_scale"},
                     {"hyper_connection.alpha_res", "attention.mix.pair_scale"}},
    };
  });
}

const Module& modules::mlp_streams() {
  return made_once([] {
    Module streams = attention_streams();
    streams.build = [](const Settings& s, ModelBuilder& model) {
      build_half_mix(s, model, "mlp.mix");
    };
    streams.megatron = {{"hyper_connection.mapping_proj.weight", "mlp.mix"},
                        {"hyper_connection.bias", "mlp.mix.base"},
                        {"hyper_connection.alpha_pre", "mlp.mix.read_scale"},
                        {"hyper_connection.alpha_post", "mlp.mix.write_scale"},
                        {"hyper_connection.alpha_res", "mlp.mix.pair_scale"}};
    return streams;
  });
}

}  // namespace reloom

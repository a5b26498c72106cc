#include "models/modules/mtp.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "base/made_once.h"
#include "models/builder.h"
#include "models/family.h"
#include "models/launch.h"
#include "models/modules/hyper_connections.h"
#include "models/modules/latent_attention.h"
#include "models/modules/mlp.h"
#include "models/modules/rope.h"
#include "models/modules/score_head.h"

namespace reloom {
namespace {

void build_mtp(const Settings& s, ModelBuilder& model) {
  if (const int64_t most = most_mtp_layers(*s.family); s[kMtpLayers] > most) {
    fail("there are {} layers of multi-token prediction, over the limit of {} for {}",
         s[kMtpLayers], most, s.family->model_type);
  }
  const int64_t hidden = s[kHidden];
  const auto add_copy = [&](std::string_view name, Use use, std::string_view of) {
    if (!s[kMtpVocabulary]) return;
    std::optional<size_t> original;
    if (use != Use::kHead || has_language_head(s)) original = model.index(of);
    model.tensor(name, {s[kVocab], hidden}, use).original = original;
  };
  for (int layer = 0; layer < s[kMtpLayers]; ++layer) {
    model.enter(Tower::kMtp, static_cast<int>(s[kLayers]) + layer);
    add_copy("mtp.embedding", Use::kEmbedding, "embedding");
    model.norm("mtp.embedding_norm", hidden);
    model.norm("mtp.hidden_norm", hidden);
    if (s[kHyperConnected]) {
      // The embedding's product is added to each stream's.
      model.matrix("mtp.from_embedding", hidden, hidden);
      model.matrix("mtp.from_hidden", hidden, hidden);
    } else {
      model.matrix("mtp.merge", hidden, 2 * hidden, {Use::kMatrix});
    }
    model.add_layer();
    if (s[kHyperConnected]) build_last_mix(s, model, "mtp.");
    model.norm("mtp.final_norm", hidden);
    add_copy("mtp.head", Use::kHead, s[kTied] ? "embedding" : "head");
  }
}

void write_mtp_fields(const Settings& s, Launch& launch) {
  launch.fields["mtp_num_layers"] = s[kMtpLayers];
  const auto layers = static_cast<int>(s[kLayers]);
  if (!launch.hybrid && !s[kLightMtp] && is_moe_layer(s, layers - 1) != is_moe_layer(s, layers)) {
    launch.refusals.emplace_back(
        "Megatron builds multi-token prediction like the last layer, which in this model is dense");
  }
  if (launch.hybrid && is_grouped(s) && s[kRopeType] == "yarn") {
    launch.refusals.emplace_back(
        "Megatron's hybrid models have no multi-token prediction under YaRN");
  }
  if (!s[kMtpVocabulary]) return;
  launch.notes.emplace_back(
      "Megatron's multi-token prediction uses the model's embedding and head, as vLLM's does; the "
      "layer's own copies are stored beside it, and are not trained");
}

}  // namespace

int64_t most_mtp_layers(const Family& family) {
  const auto merge = std::ranges::find(family.hf, "mtp.merge", &Place::parts);
  return merge != family.hf.end() && merge->names.starts_with('/') ? 1 : 16;
}

const Module& modules::mtp() {
  return made_once([] {
    return Module{
        .name = "multi-token prediction",
        .when = [](const Settings& s) { return s[kMtpLayers] > 0; },
        .build = build_mtp,
        .settings = {{nullptr, "mtp_num_layers", "--mtp-num-layers", SettingRow::kLateFlag}},
        .write_fields = write_mtp_fields,
        .megatron =
            {
                {"enorm.weight", "mtp.embedding_norm"},
                {"hnorm.weight", "mtp.hidden_norm"},
                {"eh_proj.weight", "mtp.merge", Split::kRows},
                {"e_proj.weight", "mtp.from_embedding", Split::kRows},
                {"h_proj.weight", "mtp.from_hidden", Split::kRows},
                {"hc_head_fn", "mtp.last_mix"},
                {"hc_head_base", "mtp.last_mix.base"},
                {"hc_head_scale", "mtp.last_mix.read_scale"},
                {"final_layernorm.weight", "mtp.final_norm"},
                // Megatron, like the engines, uses the model's own and never asks for these two.
                {"embed_tokens.weight", "mtp.embedding", Split::kNoRank},
                {"shared_head.head.weight", "mtp.head", Split::kNoRank},
            },
        .extra_state = {{"enorm", "mtp.embedding_norm"},
                        {"hnorm", "mtp.hidden_norm"},
                        {"eh_proj", "mtp.merge"},
                        {"e_proj", "mtp.from_embedding"},
                        {"h_proj", "mtp.from_hidden"},
                        {"final_layernorm", "mtp.final_norm"}},
    };
  });
}

}  // namespace reloom

#include "models/modules/score_head.h"

#include "base/error.h"
#include "models/builder.h"
#include "models/launch.h"
#include "models/modules/decoder.h"

namespace reloom {
namespace {

bool stands_beside(const Settings& s, int /*layer*/) { return s[kScoreForm] == ScoreHead::kBeside; }
bool replaces_head(const Settings& s, int /*layer*/) { return score_head(s).replaces(); }
bool is_renamed(const Settings& s, int /*layer*/) { return s[kScoreRenamed]; }

}  // namespace

std::string_view ScoreHead::module() const {
  if (form == kBeside) return kTrlScoreModule;
  return renamed ? kRenamedScoreModule : kScoreModule;
}

ScoreHead score_head(const Settings& s) {
  return {static_cast<ScoreHead::Form>(s[kScoreForm]), s[kLabels], s[kScoreBias], s[kScoreRenamed]};
}

bool has_score_head(const Settings& s) { return s[kScoreForm] != ScoreHead::kNone; }

bool has_language_head(const Settings& s) { return !score_head(s).replaces(); }

std::int64_t output_width(const Settings& s) {
  return has_language_head(s) ? s[kVocab] : s[kLabels];
}

void build_score_head(const Settings& s, ModelBuilder& model) {
  if (!has_score_head(s)) return;
  model.matrix("score", s[kLabels], s[kHidden], {Use::kMatrix});
  if (!s[kScoreBias]) return;
  Parameter& bias = model.tensor("score.bias", {s[kLabels]}, Use::kMatrix);
  bias.bias = bias.may_be_zero = true;
}

void write_score_fields(const Settings& s, Launch& launch) {
  const ScoreHead head = score_head(s);
  if (head.form == ScoreHead::kBeside) {
    launch.notes.emplace_back(
        "Megatron builds no value head beside the language model's, so v_head is stored and not "
        "trained. For a critic, give a --config whose architectures names a "
        "*ForTokenClassification");
  }
  if (!head.replaces()) return;
  launch.fields["share_embeddings_and_output_weights"] = false;
  if (launch.flavor == MegatronFlavor::kSlime) {
    if (head.labels != 1) {
      launch.refusals.push_back(fmt::format(
          "slime's critic gives one value, and would start afresh in place of a head of {} labels",
          head.labels));
    }
    launch.notes.emplace_back("output_layer is a value head, which slime builds only for a critic");
    return;
  }
  launch.notes.push_back(fmt::format(
      "warning: output_layer is a score head, which no flag or run_config.yaml builds. Before "
      "loading, replace it with a LinearForLastLayer of output_size={} and bias={}; {}",
      head.labels, head.bias ? "True" : "False",
      head.bias ? "verl's and NeMo-RL's critics have no bias, and would skip this one"
                : "verl and NeMo-RL do so for a critic"));
}

Places score_head_names() {
  return {{.names = "/v_head.summary.*", .parts = "score", .when = stands_beside},
          {.names = "/value_head.*", .parts = "score", .when = is_renamed},
          {"/score.*", "score"}};
}

Places score_head_in_megatron() {
  return {{.names = "output_layer.*", .parts = "score", .when = replaces_head},
          {"v_head.summary.*", "score", Split::kNoRank}};
}

}  // namespace reloom

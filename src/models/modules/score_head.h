#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "models/place.h"

// The linear layer of a critic, a reward model or a classifier, which gives each token a few
// scores. It is a part of the decoder, so every family may have one.
namespace reloom {

class ModelBuilder;
struct Launch;

struct ScoreHead {
  enum Form : std::uint8_t {
    kNone,
    kSequence,  // transformers' *ForSequenceClassification,
    kToken,     // and its *ForTokenClassification.
    kOwnClass,  // OpenRLHF's and SkyRL's.
    kBeside,    // TRL's, which alone keeps the language model's head too.
  };

  Form form = kNone;
  std::int64_t labels = 0;  // 0 if a config does not say.
  bool bias = false;
  bool renamed = false;  // It is saved as "value_head", and not as "score".

  [[nodiscard]] bool replaces() const { return form != kNone && form != kBeside; }
  // The name of its module in Hugging Face's files.
  [[nodiscard]] std::string_view module() const;
};

constexpr std::string_view kScoreModule = "score";
constexpr std::string_view kRenamedScoreModule = "value_head";
constexpr std::string_view kTrlScoreModule = "v_head.summary";

inline constexpr Count kLabels("num_labels");
inline constexpr Count kScoreForm("the form of the score head");
inline constexpr Switch kScoreBias("token_classification_bias");
inline constexpr Switch kScoreRenamed("a score head named value_head");
// OpenRLHF's code applies these to the head's output.
inline constexpr Real kScoreMean("mean");
inline constexpr Real kScoreDeviation("std", 1);

ScoreHead score_head(const Settings& settings);
bool has_score_head(const Settings& settings);
// Whether it predicts tokens, with a head of its own or with the embedding.
bool has_language_head(const Settings& settings);
// How many values the forward pass gives for each token.
std::int64_t output_width(const Settings& settings);

void build_score_head(const Settings& settings, ModelBuilder& model);
void write_score_fields(const Settings& settings, Launch& launch);
Places score_head_names();
Places score_head_in_megatron();

// In config.json. These need no family, but for the name of a class.

ScoreHead stated_head(const Json& config);
void state_head(const ScoreHead& head, const Family& family, Json& config);
// Gives `to` the head that `from` states, with its labels' names.
void copy_head(const Json& from, Json& to);
void read_score_keys(const Json& config, Settings& settings);
// For a config whose class has a head that is none of the above: what it is. Otherwise empty.
std::string foreign_head(const Json& config);
// Whether transformers has a class for the family with a head of this form.
bool has_class(const Family& family, ScoreHead::Form form);

}  // namespace reloom

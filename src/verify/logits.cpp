#include "verify/logits.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "models/model.h"
#include "models/modules/decoder.h"
#include "models/modules/score_head.h"
#include "runtime/pass.h"
#include "verify/recording.h"

namespace reloom {
namespace {

// The largest KL of any token. docs/logits.md has the measurements behind them.
constexpr double kExactGate = 1e-7;
constexpr double kRoundedGate = 0.05;
constexpr double kReroutedGate = 2;
// Rounding leaves nine tokens in ten below this, even where it reroutes others.
constexpr double kCalmKl = 0.02;
// Where the weights are shown to be each other's, quantized, the logits only tell whether the model
// survived that.
constexpr double kSurvivedMeanKl = 0.5;
constexpr double kCoarseMeanKl = 2;
constexpr double kSurvivedGate = 20;

constexpr int64_t kDefaultLength = 256;
constexpr int64_t kPastWindow = 64;
constexpr int64_t kLongestWindow = 4096;
// Of one side's logits at a time. Each batch reads the head again.
constexpr int64_t kBatchBytes = 256 * kMiB;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Gap {
  double kl = kInfinity;
  double max_abs = kInfinity;
  bool same_top = false;
};

using Row = std::span<const float>;

double log_sum_exp(Row logits, double largest) {
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  return largest + std::log(sum);
}

Gap measure_gap(Row first, Row second) {
  const auto finite = [](float logit) { return std::isfinite(logit); };
  if (!std::ranges::all_of(first, finite) || !std::ranges::all_of(second, finite)) return {};
  if (std::ranges::equal(first, second)) return {0, 0, true};
  const auto first_top = std::ranges::max_element(first);
  const auto second_top = std::ranges::max_element(second);
  const double first_total = log_sum_exp(first, *first_top);
  const double second_total = log_sum_exp(second, *second_top);
  // 16-bit logits often tie for the first place.
  Gap gap{0, 0, first[second_top - second.begin()] == *first_top};
  for (size_t i = 0; i < first.size(); ++i) {
    const double log_p = first[i] - first_total;
    gap.kl += std::exp(log_p) * (log_p - (second[i] - second_total));
    gap.max_abs = std::max(gap.max_abs, std::abs(double{first[i]} - second[i]));
  }
  gap.kl = std::max(gap.kl, 0.0);
  return gap;
}

// A softmax of one score would hide any change. So each is taken for the mean of a normal
// distribution, whose variance is the mean square of the first's scores.
Gap measure_scores(Row first, Row second, double variance) {
  Gap gap = measure_gap(first, second);
  if (gap.max_abs == 0 || gap.max_abs == kInfinity) return gap;
  gap.kl = variance > 0 ? gap.max_abs * gap.max_abs / (2 * variance) : kInfinity;
  return gap;
}

double mean_square(Row values) {
  double sum = 0;
  for (const float value : values) sum += double{value} * value;
  return sum / static_cast<double>(values.size());
}

// Writes a row of logits for each of some tokens.
using Logits = std::function<void(Range tokens, Activations& out)>;

Logits logits_of(Pass& pass) {
  return [&pass](Range tokens, Activations& out) { pass.logits(tokens, out.row(0)); };
}

std::vector<Gap> measure(const Logits& first, const Logits& second, int64_t tokens,
                         const Model& model, Team& team) {
  const int64_t vocab = output_width(model.settings());
  const bool scores = !has_language_head(model.settings());
  const int64_t batch = std::max<int64_t>(kBatchBytes / (vocab * size_of(DType::kF32)), 1);
  const auto width = static_cast<size_t>(vocab);
  std::vector<Gap> gaps(tokens);
  Activations a;
  Activations b;
  for (int64_t begin = 0; begin < tokens; begin += batch) {
    const Range range{begin, std::min(batch, tokens - begin)};
    a.resize(range.size, vocab);
    b.resize(range.size, vocab);
    first(range, a);
    second(range, b);
    const double variance = scores ? mean_square(a.all()) : 0;
    team.for_each(range.size, [&](int64_t row, size_t) {
      const Row ours{a.row(row), width};
      const Row theirs{b.row(row), width};
      gaps[begin + row] =
          scores ? measure_scores(ours, theirs, variance) : measure_gap(ours, theirs);
    });
  }
  return gaps;
}

// Rounding tips a router's near ties, and a token that goes to another expert moves as far as under
// a fault. What tells the two apart is how many tokens move.
double rounded_gate(const Architecture& architecture, std::span<const Gap> gaps) {
  const auto moved = std::ranges::count_if(gaps, [](const Gap& gap) { return gap.kl > kCalmKl; });
  const bool rerouted =
      architecture.any_layer(&Architecture::Layer::moe) && 10 * moved <= std::ssize(gaps);
  return rerouted ? kReroutedGate : kRoundedGate;
}

double pair_gate(Closeness closeness, const Architecture& architecture, std::span<const Gap> gaps) {
  if (closeness == Closeness::kSame) return kExactGate;
  double sum = 0;
  for (const Gap& gap : gaps) sum += gap.kl;
  const double most = closeness == Closeness::kQuantized ? kSurvivedMeanKl : kCoarseMeanKl;
  const bool survived = sum <= most * static_cast<double>(gaps.size());
  return closeness != Closeness::kOther && survived ? kSurvivedGate
                                                    : rounded_gate(architecture, gaps);
}

LogitsReport summarise(std::span<const Gap> gaps, double gate) {
  const int64_t tokens = std::ssize(gaps);
  LogitsReport report;
  report.tokens = tokens;
  report.max_kl_allowed = gate;
  for (const Gap& gap : gaps) {
    report.max_kl = std::max(report.max_kl, gap.kl);
    report.mean_kl += gap.kl;
    report.max_abs = std::max(report.max_abs, gap.max_abs);
    report.top1_agreement += gap.same_top ? 1 : 0;
  }
  report.mean_kl /= static_cast<double>(tokens);
  report.top1_agreement /= static_cast<double>(tokens);
  return report;
}

// A window as long as the model's whole context never closes, and needs no outrunning. To outrun
// a huge one would take hours, and the settings are compared in any case.
int64_t length_for(const Architecture& a) {
  const bool closes = a.any_layer(&Architecture::Layer::sliding) && a.window < a.max_positions;
  return std::max(kDefaultLength,
                  closes && a.window <= kLongestWindow ? a.window + kPastWindow : 0);
}

// The standard fixes this generator's numbers, though not those of its distributions.
Tokens seeded_tokens(int64_t length, int64_t vocab) {
  std::mt19937_64 random;
  Tokens tokens;
  for (int64_t i = 0; i < length; ++i) {
    tokens.ids.push_back(static_cast<int64_t>(random() % static_cast<std::uint64_t>(vocab)));
  }
  return tokens;
}

// The one that a sequence classifier scores: the last that is no padding, or else the first.
int64_t last_token(const Tokens& tokens, int64_t sequence, std::optional<int64_t> pad_token) {
  const int64_t length = std::ssize(tokens.ids) / tokens.sequences;
  int64_t token = (sequence + 1) * length - 1;
  while (token > sequence * length && tokens.ids[token] == pad_token) --token;
  return token;
}

// Steps both passes until their hidden states differ. Equal values give equal bits in any layout,
// so there is no tolerance.
std::string first_difference(Pass& first, Pass& second) {
  const auto agree = [&] {
    return std::ranges::equal(first.hidden().all(), second.hidden().all());
  };
  if (!agree()) return "embedding";
  while (!first.finished() || !second.finished()) {
    std::string layer = fmt::format("layers.{}", first.layers_done());
    if (first.finished() || second.finished()) return layer;
    first.run_layer();
    second.run_layer();
    if (!agree()) return layer;
  }
  return "";
}

}  // namespace

bool have_like_outputs(const Model& first, const Model& second) {
  const Settings& a = first.settings();
  const Settings& b = second.settings();
  return a[kVocab] == b[kVocab] && has_language_head(a) == has_language_head(b) &&
         output_width(a) == output_width(b);
}

LogitsReport compare_logits(CheckedReader& first, CheckedReader& second, Closeness closeness,
                            Runner& runner) {
  const Architecture a(first.source().model());
  const Architecture b(second.source().model());
  if (a.vocab != b.vocab) {
    fail("logits over vocabularies of {} and {} cannot be compared", a.vocab, b.vocab);
  }
  if (!have_like_outputs(first.source().model(), second.source().model())) {
    fail("the two models' heads give outputs that cannot be compared");
  }
  const int64_t length = std::max(length_for(a), length_for(b));
  const Tokens tokens = seeded_tokens(length, a.vocab);
  Team team(runner, team_size(runner));
  Pass first_pass(first, tokens, team);
  Pass second_pass(second, tokens, team);
  const std::string parting = first_difference(first_pass, second_pass);
  const std::vector<Gap> gaps =
      measure(logits_of(first_pass), logits_of(second_pass), length, first.source().model(), team);
  first.settle(&runner);
  second.settle(&runner);
  LogitsReport report = summarise(gaps, pair_gate(closeness, a, gaps));
  report.first_difference = parting.empty() && report.max_abs > 0 ? "head" : parting;
  return report;
}

Tokens default_tokens(const Model& model) {
  const Architecture architecture(model);
  return seeded_tokens(length_for(architecture), architecture.vocab);
}

LogitsReport compare_with_live(CheckedReader& reader, const Tokens& tokens,
                               std::span<const float> logits, bool rounded, Routing* routing,
                               Runner& runner) {
  const Architecture architecture(reader.source().model());
  const int64_t vocab = output_width(reader.source().model().settings());
  if (std::ssize(logits) != std::ssize(tokens.ids) * vocab) {
    fail("the model gave {} logits, but {} tokens of a vocabulary of {} have more or fewer",
         logits.size(), tokens.ids.size(), vocab);
  }
  Team team(runner, team_size(runner));
  Pass pass(reader, tokens, team, routing);
  const Logits given = [&](Range range, Activations& out) {
    std::copy_n(logits.data() + range.begin * vocab, range.size * vocab, out.row(0));
  };
  const std::vector<Gap> gaps =
      measure(given, logits_of(pass), std::ssize(tokens.ids), reader.source().model(), team);
  reader.settle(&runner);
  if (!rounded) return summarise(gaps, kExactGate);
  return summarise(gaps, routing == nullptr ? rounded_gate(architecture, gaps) : kRoundedGate);
}

LogitsReport compare_with_recorded(CheckedReader& reader, const std::filesystem::path& file,
                                   std::optional<int64_t> pad_token, Runner& runner) {
  const Model& model = reader.source().model();
  const Architecture architecture(model);
  const int64_t vocab = architecture.vocab;
  const Recording recording(file, output_width(model.settings()),
                            !has_language_head(model.settings()));
  const Tokens& tokens = recording.tokens();
  in_context(file.string(), [&] { check_tokens(tokens, vocab); });
  Team team(runner, team_size(runner));
  Pass pass(reader, tokens, team);
  const Logits recorded = [&](Range range, Activations& out) {
    team.for_each(range.size,
                  [&](int64_t row, size_t) { recording.read(range.begin + row, out.row(row)); });
  };
  const Logits pooled = [&](Range range, Activations& out) {
    for (int64_t row = 0; row < range.size; ++row) {
      pass.logits({last_token(tokens, range.begin + row, pad_token), 1}, out.row(row));
    }
  };
  const std::vector<Gap> gaps =
      recording.is_pooled()
          ? measure(recorded, pooled, tokens.sequences, model, team)
          : measure(recorded, logits_of(pass), std::ssize(tokens.ids), model, team);
  reader.settle(&runner);
  return summarise(
      gaps, recording.dtype() == DType::kF32 ? kExactGate : rounded_gate(architecture, gaps));
}

}  // namespace reloom

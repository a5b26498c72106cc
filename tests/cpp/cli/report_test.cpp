#include <limits>

#include "base/json.h"
#include "cli/findings.h"
#include "cli/output.h"
#include "cli/progress.h"
#include "support/testing.h"

namespace reloom::cli {
namespace {

using testing::ElementsAre;

TEST(Summarise, JoinsLayersIntoRanges) {
  std::vector<Finding> findings;
  for (const int layer : {10, 0, 1, 2, 9, 7}) {
    findings.push_back({fmt::format("layers.{}.experts.down", layer), "changed", ""});
  }
  EXPECT_THAT(summarise(findings), ElementsAre("experts.down, layers 0-2, 7, 9-10: changed"));
}

TEST(Summarise, KeepsCausesApartAndPutsFaultsFirst) {
  const std::vector<Finding> findings = {
      {"rope_theta", "config", "1 and 2"},        {"norm_eps", "config", "3 and 4"},
      {"layers.0.router", "changed", "3 values"}, {"layers.0.experts.up", "changed", "x"},
      {"layers.1.router", "changed", "5 values"}, {"layers.2.router", "missing", ""},
      {"layers.all.router", "missing", ""}};
  EXPECT_THAT(summarise(findings),
              ElementsAre("rope_theta: config (1 and 2)", "norm_eps: config (3 and 4)",
                          "router, layer 2: missing", "layers.all.router: missing",
                          "router, layers 0-1: changed (layer 0: 3 values)",
                          "experts.up, layer 0: changed (x)"));
}

TEST(Summarise, GivesAFineTuneOneLineAndKeepsTheRestOutOfIt) {
  std::vector<Finding> findings = {{"embedding", "changed", "a"}};
  for (const std::string layer : {"layers.0.", "layers.1."}) {
    for (const char* name : {"attention.q", "attention.k", "attention.v"}) {
      findings.push_back({layer + name, "changed", "b"});
    }
    findings.push_back({layer + "experts.gate", "gate_up_swapped", "c"});
    findings.push_back({layer + "experts.up", "gate_up_swapped", "d"});
  }
  findings.push_back({"head", "changed", "no known arrangement fits"});
  EXPECT_THAT(
      summarise(findings),
      ElementsAre(
          "experts.gate, experts.up, layers 0-1: gate_up_swapped (layers.0.experts.gate: c)",
          "head: changed (no known arrangement fits)",
          testing::StartsWith("7 parameters: changed (embedding, attention.q")));
}

TEST(VerdictJson, DistancesThatAreNotFiniteFailEveryGate) {
  const LogitsReport logits{.max_kl = std::numeric_limits<double>::infinity(),
                            .mean_kl = std::numeric_limits<double>::quiet_NaN(),
                            .max_abs = 0.5,
                            .first_difference = ""};
  const Json printed = parse_json(verdict_json({false, {}, logits})).at("logits");
  EXPECT_GT(printed.at("max_kl").get<double>(), 1e308);
  EXPECT_GT(printed.at("mean_kl").get<double>(), 1e308);
  EXPECT_EQ(printed.at("max_abs").get<double>(), 0.5);
  EXPECT_TRUE(printed.at("first_difference").is_null());
}

TEST(ProgressLine, ShowsShareRateAndTimeLeft) {
  EXPECT_EQ(progress_line(1'000'000'000, 4'000'000'000, 25, 66),
            "[==      ]  25%  1.0 GB of 4.0 GB  40.0 MB/s  1:15 left");
  EXPECT_THAT(progress_line(1, 1001, 4, 80), testing::EndsWith("1:06:40 left"));
  EXPECT_EQ(progress_line(0, 0, 0, 40), "100%  0 B of 0 B");
}

TEST(ProgressLine, NeverWraps) {
  for (int columns = 1; columns < 200; ++columns) {
    EXPECT_LT(std::ssize(progress_line(999'000'000, 999'000'000'000, 9, columns)), columns);
  }
}

TEST(Output, CountsAndQuotes) {
  EXPECT_EQ(count_of(1, "file"), "1 file");
  EXPECT_EQ(count_of(999, "file"), "999 files");
  EXPECT_EQ(count_of(20'914'757'184, "value"), "20,914,757,184 values");
  const std::vector<std::string> words = {"--moe-layer-freq", "[0]+[1]*2", "$(x)"};
  EXPECT_EQ(shell_words(words), "--moe-layer-freq '[0]+[1]*2' '$(x)'");
}

}  // namespace
}  // namespace reloom::cli

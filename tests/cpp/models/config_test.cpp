#include "models/config.h"

#include "models/comparing.h"
#include "models/model.h"
#include "models/modules/moe.h"
#include "models/modules/rope.h"
#include "models/presets.h"
#include "support/testing.h"

namespace reloom {
namespace {

Json preset(std::string_view name, std::string_view changes = "{}") {
  Json config = find_preset(name).value_or(Json());
  config.update(parse_json(changes));
  return config;
}

int64_t count_values(std::string_view name) {
  const Model model(read_config(preset(name)));
  int64_t values = 0;
  for (const Parameter& parameter : model.parameters()) values += parameter.values();
  return values;
}

TEST(Presets, HaveThePublishedSizes) {
  EXPECT_EQ(count_values("gpt-oss-20b"), 20'914'757'184);
  EXPECT_EQ(count_values("gpt-oss-120b"), 116'829'156'672);
  EXPECT_EQ(count_values("Qwen3-30B-A3B"), 30'532'122'624);
  EXPECT_EQ(count_values("qwen3-235b-a22b"), 235'093'634'560);
  EXPECT_EQ(count_values("mistral-7b"), 7'241'732'096);
  EXPECT_EQ(count_values("granite-3.1-1b-a400m"), 1'334'628'352);
  EXPECT_EQ(count_values("nemotron-h-8b"), 8'100'852'736);
  EXPECT_EQ(count_values("nemotron-3-nano-30b-a3b"), 31'577'940'288);
  EXPECT_EQ(count_values("olmoe-1b-7b"), 6'919'161'856);
}

TEST(Config, NewSpellingsAreWrittenAsTheOld) {
  Json config = preset("tiny-qwen3-moe", R"({"num_local_experts": 6, "bos_token_id": 5,
      "rope_parameters": {"rope_type": "yarn", "rope_theta": 5e6, "factor": 4}})");
  config.erase("num_experts");
  const Json written = write_config(read_config(config), config);
  EXPECT_EQ(written["num_experts"], 6);
  EXPECT_EQ(written["rope_theta"], 5e6);
  EXPECT_EQ(written["rope_scaling"]["factor"], 4);
  EXPECT_EQ(written["rope_scaling"]["truncate"], true);
  EXPECT_EQ(written["bos_token_id"], 5);
  EXPECT_FALSE(written.contains("rope_parameters") || written.contains("num_local_experts"));
}

TEST(Config, RopeFollowsThePrecedenceOfTransformers) {
  const auto rope = [](std::string_view changes) {
    return rope_of(read_config(preset("tiny-llama", changes)));
  };
  EXPECT_EQ(rope(R"({"rope_theta": 7, "rope_parameters": {"rope_theta": 9}})").theta, 9);
  EXPECT_EQ(rope(R"({"rope_theta": 7, "rope_parameters": {"rope_theta": 9},
                     "rope_scaling": {"type": "linear", "factor": 2}})")
                .theta,
            7);
}

TEST(Config, GptOssWithoutRopeMeansTheReleasedYarn) {
  Settings model = read_config(preset("tiny-gpt-oss", R"({"rope_scaling": null})"));
  EXPECT_NEAR(rope_of(model).magnitude(), 1.34657, 1e-5);
  EXPECT_FALSE(model[kTruncate]);
  model.set(kRopeType, "default");
  EXPECT_EQ(read_config(write_config(model, {}))[kRopeType], "default");
}

TEST(Config, DenseLayersFollowBothRules) {
  const Settings model = read_config(
      preset("tiny-qwen3-moe",
             R"({"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]})"));
  EXPECT_EQ(model[kMoeLayers], (PerLayer{0, 1, 0, 0, 0, 1}));
  EXPECT_EQ(read_config(write_config(model, {}))[kMoeLayers], model[kMoeLayers]);
}

TEST(Config, RefusesWhatItCannotHonour) {
  const auto refused = [](std::string_view name, std::string_view changes, const char* cause) {
    EXPECT_THAT([&] { read_config(preset(name, changes)); }, fails_with(cause)) << changes;
  };
  refused("tiny-llama", R"({"model_type": "gemma"})", "model_type 'gemma' has none");
  refused("tiny-llama", R"({"hidden_size": null})", "'hidden_size' is missing");
  refused("tiny-llama", R"({"num_key_value_heads": 3})", "not a multiple");
  refused("tiny-llama", R"({"num_hidden_layers": 1e6})", "over the limit");
  refused("tiny-gpt-oss", R"({"layer_types": ["full_attention"]})", "should list 4 layers");
  refused("tiny-qwen3-moe", R"({"num_local_experts": 5})", "'num_experts' is 12");
}

TEST(Config, ForeignMathsIsKeptComparedAndNeverComputed) {
  const auto check = [](std::string_view name, std::string_view changes, const char* key) {
    const Json config = preset(name, changes);
    const Settings settings = read_config(config);
    const Json written = write_config(settings, config);
    const Json changed = parse_json(changes);
    for (const auto& item : changed.items()) EXPECT_EQ(written.at(item.key()), item.value());
    EXPECT_THAT(compare_settings(settings, read_config(written)), testing::IsEmpty());
    EXPECT_THAT(compare_settings(read_config(preset(name)), settings),
                testing::Contains(testing::Field(&SettingDifference::setting, key)));
    EXPECT_THAT([&] { require_known_maths(settings, "it"); }, fails_with(key)) << changes;
  };
  check("tiny-llama", R"({"hidden_act": "gelu"})", "hidden_act");
  check("tiny-llama", R"({"rope_scaling": {"type": "dynamic", "factor": 2}})", "rope_scaling");
  check("tiny-llama", R"({"rope_parameters": {"partial_rotary_factor": 0.5}})",
        "partial_rotary_factor");
  check("tiny-qwen3", R"({"rope_parameters": {"full_attention": {"rope_theta": 5}}})",
        "rope_scaling");
  check("tiny-gpt-oss", R"({"swiglu_alpha": 1})", "swiglu_alpha");
  check("tiny-gpt-oss", R"({"rope_scaling": {"rope_type": "longrope"}})", "rope_scaling");
  check("tiny-kimi-k2", R"({"scoring_func": "softmax"})", "scoring_func");
  check("tiny-kimi-k2", R"({"rope_scaling": {"type": "linear", "factor": 2}})", "rope_scaling");
}

TEST(Config, OnlySettingsInUseCountAsDifferences) {
  const auto differences = [](std::string_view changes) {
    std::vector<std::string> names;
    for (const auto& difference :
         compare_settings(read_config(preset("tiny-qwen3-moe")),
                          read_config(preset("tiny-qwen3-moe", changes)))) {
      names.push_back(difference.setting);
    }
    return names;
  };
  EXPECT_THAT(differences(R"({"intermediate_size": 8, "max_position_embeddings": 9,
                              "sliding_window": 3})"),
              testing::IsEmpty());
  EXPECT_THAT(differences(R"({"norm_topk_prob": false, "rope_theta": 10001})"),
              testing::ElementsAre("norm_topk_prob", "rope_theta"));
}

}  // namespace
}  // namespace reloom

// tests/peers/bridge gives these flags and files to the real trainers.

#include "base/text.h"
#include "layouts/megatron/launch.h"
#include "layouts/megatron/settings.h"
#include "layouts/megatron/yaml.h"
#include "models/comparing.h"
#include "models/config.h"
#include "models/family.h"
#include "models/presets.h"
#include "support/testing.h"

namespace reloom {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

constexpr MegatronLaunch kSlimeLaunch{MegatronFlavor::kSlime, LayerKeys::kPerLayer};
constexpr MegatronLaunch kBridgeLaunch{MegatronFlavor::kBridge};

Model small(const std::string& family, const std::string& changes = "{}") {
  Json config = parse_json(R"({
    "num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 96, "vocab_size": 104,
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 12, "rope_theta": 1e6,
    "max_position_embeddings": 512, "num_local_experts": 4, "num_experts_per_tok": 2,
    "moe_intermediate_size": 24, "norm_topk_prob": true})");
  config["model_type"] = family;
  config.update(parse_json(changes));
  return Model(read_config(config));
}

std::string flags(const Model& model, const MegatronLaunch& launch = {}) {
  return join(megatron_flags(model, launch), " ");
}

TEST(MegatronLaunch, EachFlavorHasItsKeyScheme) {
  const Model mixed = small("qwen3_moe", R"({"mlp_only_layers": [1]})");
  for (const auto flavor :
       {MegatronFlavor::kMegatron, MegatronFlavor::kSlime, MegatronFlavor::kBridge}) {
    EXPECT_EQ(default_layer_keys(small("llama"), flavor), LayerKeys::kStacked);
    EXPECT_EQ(default_layer_keys(mixed, flavor), LayerKeys::kPerLayer);
    EXPECT_EQ(default_layer_keys(small("gpt_oss"), flavor),
              flavor == MegatronFlavor::kSlime ? LayerKeys::kPerLayer : LayerKeys::kStacked);
  }
  EXPECT_THAT([&] { check_megatron_can_run(mixed, {}); }, fails_with("--layer-keys per-layer"));
}

TEST(MegatronLaunch, OnlyPerLayerKeysListTheLayers) {
  EXPECT_THAT(flags(small("qwen3_moe")), Not(HasSubstr("--moe-layer-freq")));
  EXPECT_THAT(flags(small("qwen3_moe"), kSlimeLaunch), HasSubstr("--moe-layer-freq [1,1,1]"));
  EXPECT_THAT(flags(small("qwen3"), {.layer_keys = LayerKeys::kPerLayer}),
              HasSubstr("--moe-layer-freq [0,0,0]"));
}

TEST(MegatronLaunch, GptOssHasItsWindowAndYarn) {
  EXPECT_THAT(flags(small("gpt_oss")),
              AllOf(HasSubstr("--window-size 127,0 --window-attn-skip-freq 2"),
                    HasSubstr("--rotary-base 1000000 --rotary-scaling-factor 32 "),
                    HasSubstr("--no-yarn-correction-range-round-to-int"),
                    HasSubstr("--padded-vocab-size 104"), HasSubstr("--bf16")));
}

TEST(MegatronLaunch, RefusesWhatMegatronWouldComputeDifferently) {
  const auto check = [](const std::string& changes, const MegatronLaunch& launch) {
    return [=] { check_megatron_can_run(small("llama", changes), launch); };
  };
  EXPECT_THAT(check(R"({"attention_bias": true})", {}), fails_with("mlp_bias is false"));
  EXPECT_THAT(check(R"({"mlp_bias": true})", {}), fails_with("attention_bias is false"));
  EXPECT_THAT(check(R"({"rope_scaling": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 2,
                        "high_freq_factor": 4, "original_max_position_embeddings": 8192}})",
                    kBridgeLaunch),
              fails_with("low_freq_factor"));
  for (const char* fraction : {R"({"rope_theta": 1000.5})",
                               R"({"rope_scaling": {"rope_type": "linear", "factor": 1.5}})"}) {
    EXPECT_THAT(check(fraction, {}), fails_with("only integers"));
    EXPECT_NO_THROW(check(fraction, kBridgeLaunch)());
  }
}

TEST(MegatronLaunch, SlimeGetsAProviderOnlyWhereItsOwnFallsShort) {
  EXPECT_THAT(flags(small("qwen3_moe"), kSlimeLaunch), Not(HasSubstr("provider")));
  EXPECT_THAT(flags(small("gpt_oss"), kSlimeLaunch),
              AllOf(HasSubstr("reloom.slime.model_provider"), Not(HasSubstr("yarn"))));
}

TEST(MegatronLaunch, NotesSayWhatFlagsCannot) {
  const Model llama = small("llama", R"({"rope_scaling": {"rope_type": "llama3",
    "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4,
    "original_max_position_embeddings": 8192}})");
  EXPECT_THAT(megatron_launch_notes(llama, kBridgeLaunch), IsEmpty());
  EXPECT_THAT(megatron_launch_notes(llama, {}), Contains(HasSubstr("that of 0.15 does not")));
  EXPECT_THAT(megatron_launch_notes(small("qwen2", R"({"vocab_size": 101})"), kBridgeLaunch),
              Contains(HasSubstr("should_pad_vocab")));
}

TEST(MegatronLaunch, RunConfigStatesTheWholeModel) {
  for (const std::string& preset : preset_names()) {
    const Json config = find_preset(preset).value_or(Json());
    const Model model(read_config(config));
    if (!model.settings().family->megatron.lacking.empty()) continue;
    const MegatronLaunch launch{MegatronFlavor::kBridge,
                                default_layer_keys(model, MegatronFlavor::kBridge)};
    const auto stated = settings_from_run_config(bridge_run_config(model, config, launch), preset);
    // Only a config names the later families.
    const bool guessed =
        std::ranges::count(guessable_families(), model.model_type(), &Family::model_type) > 0;
    const auto given = guessed ? std::nullopt : std::optional(StatedSettings{preset, config});
    const Settings read = resolve_megatron_model({stated}, given, Prefer::kNeither).settings;
    // Only a config tells Kimi-K2 from DeepSeek-V3.
    EXPECT_EQ(read.family->model_type,
              model.model_type() == "kimi_k2" ? "deepseek_v3" : model.model_type());
    EXPECT_THAT(compare_settings(read, model.settings()), IsEmpty()) << preset;
  }
}

TEST(MegatronLaunch, YamlKeepsTypesAndQuotesText) {
  const Json value = {{"eps", 1e-5}, {"text", "true"}, {"theta", 1e6}, {"trick", "a\nb: [c"}};
  EXPECT_EQ(yaml_text(value),
            "eps: 1.0e-05\ntext: \"true\"\ntheta: 1000000.0\ntrick: \"a\\nb: [c\"\n");
  EXPECT_EQ(parse_yaml(yaml_text(value)), value);
}

}  // namespace
}  // namespace reloom

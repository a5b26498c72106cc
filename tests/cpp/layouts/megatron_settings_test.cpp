#include <random>

#include "layouts/megatron/settings.h"
#include "layouts/megatron/yaml.h"
#include "models/comparing.h"
#include "models/config.h"
#include "models/family.h"
#include "models/modules/attention.h"
#include "models/modules/moe.h"
#include "models/modules/rope.h"
#include "support/testing.h"

namespace reloom {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// A Qwen3-MoE as Megatron-LM stores it, with the parser's defaults for features that are off.
Json qwen_args(const std::string& changes = "{}") {
  Json args = parse_json(R"({
    "__class__": "argparse.Namespace", "num_layers": 4, "hidden_size": 64, "ffn_hidden_size": 480,
    "num_attention_heads": 8, "group_query_attention": true, "num_query_groups": 4,
    "kv_channels": 16, "vocab_size": 100, "padded_vocab_size": 128, "seq_length": 24,
    "max_position_embeddings": 512, "normalization": "RMSNorm", "layernorm_epsilon": 1e-6,
    "untie_embeddings_and_output_weights": true, "add_bias_linear": false, "add_qkv_bias": false,
    "qk_layernorm": true, "swiglu": true, "position_embedding_type": "rope",
    "rotary_base": 1000000, "rotary_percent": 1.0, "use_rope_scaling": false, "num_experts": 4,
    "moe_ffn_hidden_size": 96, "moe_router_topk": 2, "moe_layer_freq": 1,
    "moe_router_pre_softmax": false, "moe_router_score_function": "softmax",
    "moe_router_load_balancing_type": "aux_loss", "rope_scaling_factor": 8.0,
    "rotary_scaling_factor": 1.0, "mscale": 1.0, "mscale_all_dim": 0.0, "kv_lora_rank": 32,
    "mhc_num_residual_streams": 4, "mtp_num_layers": null, "yarn_beta_fast": null,
    "yarn_beta_slow": null, "yarn_original_max_position_embeddings": null,
    "yarn_correction_range_round_to_int": null})");
  args.update(parse_json(changes));
  return args;
}

Json gpt_oss_args(const std::string& changes = "{}") {
  Json args = qwen_args(R"({
    "add_bias_linear": true, "qk_layernorm": false, "swiglu": false, "quick_geglu": true,
    "glu_linear_offset": 1.0, "activation_func_clamp_value": 7.0, "softmax_type": "learnable",
    "window_size": [7, 0], "window_attn_skip_freq": 2, "position_embedding_type": "yarn"})");
  args.update(parse_json(changes));
  return args;
}

MegatronModel resolve(const Json& args, const std::optional<Json>& config = {},
                      Prefer prefer = Prefer::kNeither) {
  std::optional<StatedSettings> stated;
  if (config) stated = StatedSettings{"my.json", *config};
  return resolve_megatron_model({settings_from_args(args, "the args")}, stated, prefer);
}

Json qwen_config(const std::string& changes = "{}") {
  Json config = resolve(qwen_args()).config;
  config.update(parse_json(changes));
  return config;
}

MegatronModel resolve_yaml(const std::string& yaml) {
  return resolve_megatron_model({settings_from_run_config(yaml, "run.yaml")}, {}, Prefer::kNeither);
}

std::string bridge_yaml() {
  return read_file(fixture("megatron/gptoss_square_ep2/megatron/iter_0000000/run_config.yaml"),
                   1 << 20);
}

MegatronModel resolve_patched_run(const std::string& patch) {
  Json run = parse_yaml(bridge_yaml());
  run.merge_patch(parse_json(patch));
  return resolve_yaml(yaml_text(run));
}

TEST(MegatronSettings, BridgesRunConfigGivesItsSourceModel) {
  const Json source = read_json_object(fixture("megatron/gptoss_square_ep2/hf/config.json"));
  const MegatronModel model = resolve_yaml(bridge_yaml());
  EXPECT_EQ(model.settings.family->model_type, "gpt_oss");
  EXPECT_THAT(compare_settings(model.settings, read_config(source)), IsEmpty());
}

TEST(MegatronSettings, ArgsAloneGiveAConfig) {
  const Json config = resolve(qwen_args()).config;
  const Json expected = parse_json(R"({
    "model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 64, "head_dim": 16,
    "num_key_value_heads": 4, "vocab_size": 100, "rms_norm_eps": 1e-6, "rope_theta": 1000000,
    "num_experts": 4, "moe_intermediate_size": 96, "num_experts_per_tok": 2,
    "norm_topk_prob": true, "tie_word_embeddings": false, "max_position_embeddings": 512})");
  for (const auto& [key, value] : expected.items()) EXPECT_EQ(config.at(key), value) << key;
}

TEST(MegatronSettings, FamilyFollowsFromTheSettings) {
  const auto family = [](const std::string& changes) {
    return resolve(qwen_args(changes)).settings.family->model_type;
  };
  EXPECT_EQ(family(R"({"num_experts": null})"), "qwen3");
  EXPECT_EQ(family(R"({"num_experts": null, "qk_layernorm": false})"), "llama");
  EXPECT_EQ(family(R"({"num_experts": null, "qk_layernorm": false, "add_qkv_bias": true})"),
            "qwen2");
  EXPECT_EQ(family(R"({"qk_layernorm": false})"), "mixtral");
  EXPECT_THAT([&] { family(R"({"rotary_percent": 0.5})"); }, fails_with("no supported family"));
}

TEST(MegatronSettings, ReadsArgsAsMegatronDoes) {
  const Settings model = resolve(qwen_args(R"({
    "layernorm_epsilon": null, "norm_epsilon": 1e-4, "group_query_attention": false,
    "num_query_groups": 1, "kv_channels": null, "moe_ffn_hidden_size": null, "moe_layer_freq": 2,
    "position_embedding_type": "learned_absolute", "use_rotary_position_embeddings": true,
    "moe_router_pre_softmax": true, "use_rope_scaling": true})"))
                             .settings;
  EXPECT_EQ(model[kNormEps], 1e-4);
  EXPECT_EQ(model[kKvHeads], 8);
  EXPECT_EQ(model[kHeadDim], 8);
  EXPECT_EQ(model[kExpertWidth], 480);
  EXPECT_EQ(model[kMoeLayers], (PerLayer{1, 0, 1, 0}));
  EXPECT_FALSE(model[kNormalizeTopK]);
  EXPECT_EQ(model[kRopeType], "llama3");
  EXPECT_EQ(model[kRopeFactor], 8);
  EXPECT_EQ(model[kOriginalPositions], 8192);
}

TEST(MegatronSettings, AsksForWhatNobodyStates) {
  EXPECT_THAT([] { resolve(gpt_oss_args()); },
              AllOf(fails_with("rope_scaling.factor"), fails_with("rope_scaling.truncate"),
                    fails_with("--config")));
  EXPECT_THAT([] { resolve(qwen_args(R"({"vocab_size": null})")); },
              AllOf(fails_with("state vocab_size"), fails_with("padded_vocab_size, 128")));
  EXPECT_THAT([] { resolve(qwen_args(R"({"layernorm_epsilon": null, "rotary_base": null})")); },
              fails_with("rms_norm_eps, rope_theta"));
  EXPECT_THAT([] { resolve_megatron_model({}, {}, Prefer::kNeither); }, fails_with("--config"));
}

TEST(MegatronSettings, APartialConfigSuppliesOnlyWhatItNames) {
  Json config = parse_json(R"({"eos_token_id": 5, "rope_parameters": {
    "factor": 16, "original_max_position_embeddings": 32, "beta_fast": 8, "beta_slow": 2}})");
  EXPECT_THAT([&] { resolve(gpt_oss_args(), config); }, fails_with("state rope_scaling.truncate."));
  config["rope_parameters"]["truncate"] = false;
  const MegatronModel model = resolve(gpt_oss_args(), config);
  EXPECT_EQ(rope_of(model.settings).factor, 16);
  EXPECT_EQ(rope_of(model.settings).theta, 1e6);
  EXPECT_FALSE(rope_of(model.settings).truncate);
  EXPECT_EQ(model.settings[kWindow], 8);
  EXPECT_EQ(model.config.at("eos_token_id"), 5);
  for (const char* other :
       {R"({"num_local_experts": 8})", R"({"mlp_only_layers": [3]})", R"({"attention_bias": true})",
        R"({"rope_scaling": {"type": "yarn"}})"}) {
    EXPECT_THAT([&] { resolve(qwen_args(), parse_json(other)); }, fails_with("disagree")) << other;
  }
}

TEST(MegatronSettings, YarnByFlagsTakesMegatronsDefaults) {
  const Rope rope =
      rope_of(resolve(gpt_oss_args(R"({"rotary_scaling_factor": 4.0, "mscale": 2.0})")).settings);
  EXPECT_EQ(rope.original_positions, 4096);
  EXPECT_TRUE(rope.truncate);
  EXPECT_NEAR(rope.magnitude(), 1.2772589, 1e-6);  // 1 + 0.2 ln 4
}

TEST(MegatronSettings, ADisagreementShowsBothSidesAndHowToChoose) {
  const Json config = qwen_config(R"({"rope_theta": 5000})");
  EXPECT_THAT([&] { resolve(qwen_args(), config); },
              AllOf(fails_with("rope_theta is 5000 in my.json, but 1000000 in the args"),
                    fails_with("--prefer config or --prefer checkpoint")));
  EXPECT_EQ(resolve(qwen_args(), config, Prefer::kConfig).config.at("rope_theta"), 5000);
  const MegatronModel trained = resolve(qwen_args(), config, Prefer::kCheckpoint);
  EXPECT_EQ(trained.config.at("rope_theta"), 1000000);
  EXPECT_THAT(trained.notes, Contains(HasSubstr("rope_theta")));
}

TEST(MegatronSettings, KindsOfRopeScalingAreNotMixed) {
  const Json config = qwen_config(R"({"rope_scaling": {"rope_type": "yarn", "factor": 4,
                                      "original_max_position_embeddings": 128}})");
  const Json args = qwen_args(R"({"use_rope_scaling": true, "rope_scaling_factor": null})");
  EXPECT_THAT([&] { resolve(args, config, Prefer::kCheckpoint); },
              fails_with("state rope_scaling.factor"));
  EXPECT_EQ(resolve(qwen_args(), config, Prefer::kCheckpoint).settings[kRopeType], "default");
}

TEST(MegatronSettings, HarmlessDifferencesTakeTheConfigsValue) {
  const Json config = qwen_config(R"({"max_position_embeddings": 40960, "intermediate_size": 7,
                                      "vocab_size": 120, "rms_norm_eps": 9.999999974752427e-7})");
  const MegatronModel model = resolve(qwen_args(), config);
  EXPECT_EQ(model.config, config);
  EXPECT_THAT(model.notes, IsEmpty());
}

TEST(MegatronSettings, AVocabularyOutsideThePaddingIsADisagreement) {
  for (const char* size : {R"({"vocab_size": 99})", R"({"vocab_size": 129})"}) {
    EXPECT_THAT([&] { resolve(qwen_args(), qwen_config(size)); }, fails_with("vocab_size is"));
  }
}

TEST(MegatronSettings, APreferenceCannotForceAFamilyToHoldWhatItCannot) {
  EXPECT_THAT(
      [] { resolve(qwen_args(R"({"qk_layernorm": false})"), qwen_config(), Prefer::kCheckpoint); },
      fails_with("cannot state query and key norms"));
}

TEST(MegatronSettings, OtherMathsIsRefusedByNameWhateverTheConfigSays) {
  const Json settings = parse_json(R"({
    "normalization": "LayerNorm", "apply_layernorm_1p": true, "layernorm_zero_centered_gamma": true,
    "apply_residual_connection_post_layernorm": true, "rotary_interleaved": true,
    "no_rope_freq": [0, 0, 0, 1], "softmax_scale": 1.0, "qk_l2_norm": true,
    "softmax_type": "off-by-one", "attention_output_gate": true, "moe_shared_expert_gate": true,
    "use_mup": true, "position_embedding_type": "learned_absolute",
    "window_size": [4, 4], "glu_linear_offset": 1.0, "activation_func_clamp_value": 7.0,
    "squared_relu": true, "moe_router_score_function": "sigmoid", "moe_router_group_topk": 1,
    "moe_router_topk_scaling_factor": 2.5, "moe_router_enable_expert_bias": true,
    "moe_router_load_balancing_type": ["aux_loss", "sinkhorn"], "moe_apply_probs_on_input": true,
    "moe_shared_expert_intermediate_size": 8, "moe_mlp_glu_interleave_size": 32, "lora_rank": 8,
    "spec": ["my.module", "spec"], "attn_logit_softcapping": 50.0})");
  const Json config = qwen_config();
  for (const auto& setting : settings.items()) {
    Json args = qwen_args();
    args[setting.key()] = setting.value();
    EXPECT_THAT([&] { resolve(args, config, Prefer::kConfig); },
                fails_with("the args: " + setting.key() + " is"));
  }
}

TEST(MegatronSettings, SettingsWithNoEffectAreAccepted) {
  EXPECT_EQ(resolve(qwen_args(R"({"softmax_scale": 0.25, "moe_router_topk_scaling_factor": 1.0,
    "no_rope_freq": [0, 0, 0, 0], "mtp_num_layers": 0, "moe_router_num_groups": 2,
    "spec": ["local"], "apply_query_key_layer_scaling": true, "window_attn_skip_freq": 2,
    "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"]})"))
                .config,
            qwen_config());
  EXPECT_NO_THROW(
      resolve(qwen_args(R"({"num_experts": null, "moe_router_score_function": "sigmoid"})")));
}

TEST(MegatronSettings, RunConfigsAreHonouredOrRefused) {
  EXPECT_NO_THROW(resolve_patched_run(R"({"model": {"moe_mlp_glu_interleave_size": 32}})"));
  EXPECT_THAT([] { resolve_patched_run(R"({"peft": {"dim": 8}})"); }, fails_with("peft is"));
  EXPECT_THAT([] { resolve_patched_run(R"({"model": {"_target_": "my.Provider"}})"); },
              fails_with("my.Provider"));
  EXPECT_THAT([] { resolve_patched_run(R"({"model": {"activation_func": "gelu"}})"); },
              fails_with("activation_func is"));
  EXPECT_THAT([] { resolve_patched_run(R"({"model": {"position_embedding_type": "rope"}})"); },
              fails_with("yarn_rotary_scaling_factor is"));
}

TEST(MegatronSettings, MegatronLmsRunConfigHoldsThePaddedVocabulary) {
  const char* writer =
      R"("_target_": "megatron.training.config.container.PretrainConfigContainer")";
  EXPECT_THAT([&] { resolve_patched_run(fmt::format("{{{}}}", writer)); },
              fails_with("padded_vocab_size, 96"));
  EXPECT_EQ(resolve_patched_run(fmt::format(R"({{{}, "tokenizer": {{"vocab_size": 90}}}})", writer))
                .settings[kVocab],
            90);
}

TEST(MegatronSettings, AConfigMayCountRowsThatBridgePadded) {
  Json run = parse_yaml(bridge_yaml());
  run["model"].update({{"vocab_size", 90}, {"should_pad_vocab", true}});
  const auto vocab = [&](int wanted) {
    return resolve_megatron_model({settings_from_run_config(yaml_text(run), "run.yaml")},
                                  StatedSettings{"my.json", {{"vocab_size", wanted}}},
                                  Prefer::kNeither)
        .settings[kVocab];
  };
  EXPECT_EQ(vocab(96), 96);
  EXPECT_THAT([&] { vocab(97); }, fails_with("vocab_size is 97"));
}

TEST(MegatronSettings, BadYamlIsAnErrorThatNamesTheFile) {
  std::string doubling = "a0: &a0 [x, x]\n";
  for (int i = 1; i < 40; ++i) doubling += fmt::format("a{0}: &a{0} [*a{1}, *a{1}]\n", i, i - 1);
  for (const std::string& yaml : std::vector<std::string>{
           "", "model: [", "model: 3", "model: &m {self: *m}", doubling, std::string(9000, '['),
           "model: {num_layers: 2, num_layers: 3}", "model: {num_layers: 99999999999}",
           "model: {num_layers: two}", "model: {num_attention_heads: 0, hidden_size: 8}",
           "model: {normalization: \"\xff\"}",
           "model: {num_layers: 2, num_moe_experts: 2, moe_layer_freq: 0}",
           "model: {num_layers: 2, num_moe_experts: 2, moe_layer_freq: [1]}"}) {
    EXPECT_THAT([&] { resolve_yaml(yaml); }, fails_with("run.yaml: ")) << yaml.substr(0, 80);
  }
}

TEST(MegatronSettings, ValuesOfAnyTypeGiveAModelOrAnError) {
  const Json values = parse_json(R"([null, true, -1, 0, 3, 0.5, 1e300, 9223372036854775807, "x",
                                     [], [1, 0], [[]], {}, {"_target_": 1}])");
  const Json sound = gpt_oss_args(R"({"rotary_scaling_factor": 4.0})");
  std::mt19937 random(7);
  int refused = 0;
  for (int trial = 0; trial < 400; ++trial) {
    Json args = sound;
    *std::next(args.begin(), random() % args.size()) = values[random() % values.size()];
    try {
      EXPECT_THAT(resolve(args).settings[kMoeLayers], Not(IsEmpty()));
    } catch (const Error&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace reloom

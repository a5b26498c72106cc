// Describes Qwen3.5 in rows alone, and holds them against what Megatron-Bridge and transformers
// saved of one model. It has sections, a shifted norm, convolutions, doubled layers, MTP under
// names of its own and a vision tower.

#include "models/families/rows.h"
#include "base/made_once.h"
#include "containers/dcp.h"
#include "containers/safetensors.h"
#include "layouts/hf.h"
#include "layouts/megatron/layout.h"
#include "layouts/megatron/shard.h"
#include "layouts/megatron/stated.h"
#include "layouts/mtp.h"
#include "models/builder.h"
#include "models/comparing.h"
#include "models/config.h"
#include "models/modules/attention_gate.h"
#include "models/modules/shared_gate.h"
#include "source/gatherer.h"
#include "support/testing.h"

namespace reloom {
namespace {

constexpr Size kKeyHeads("linear_num_key_heads");
constexpr Size kKeySize("linear_key_head_dim");
constexpr Size kValueHeads("linear_num_value_heads");
constexpr Size kValueSize("linear_value_head_dim");
constexpr Size kConvWidth("linear_conv_kernel_dim");
constexpr Size kVisionHeads("vision heads", 2);

void build_delta_net(const Settings& s, ModelBuilder& model) {
  const int64_t keys = s[kKeyHeads] * s[kKeySize];
  const int64_t values = s[kValueHeads] * s[kValueSize];
  model.norm("attention.norm", s[kHidden]);
  for (const auto& [name, rows] : {std::pair{"q", keys}, {"k", keys}, {"v", values}}) {
    model.matrix(fmt::format("delta.{}", name), rows, s[kHidden]);
    model.tensor(fmt::format("delta.conv_{}", name), {rows, 1, s[kConvWidth]}, Use::kMatrix);
  }
  model.matrix("delta.z", values, s[kHidden]);
  model.matrix("delta.beta", s[kValueHeads], s[kHidden]);
  model.matrix("delta.alpha", s[kValueHeads], s[kHidden]);
  model.tensor("delta.a_log", {s[kValueHeads]}, Use::kVector);
  model.tensor("delta.dt_bias", {s[kValueHeads]}, Use::kVector);
  model.norm("delta.out_norm", s[kValueSize]);
  model.matrix("delta.out", s[kHidden], values);
}

Module delta_net() {
  return {
      .name = "DeltaNet",
      .in_layer = [](const Settings& s,
                     int layer) { return s.at(kLayerTypes, layer) == kLinearAttention; },
      .build = build_delta_net,
      .settings = {{&kConvWidth, "linear_conv_kernel_dim", "--linear-conv-kernel-dim"}},
      .megatron = {{"self_attention.in_proj.layer_norm_weight", "attention.norm"},
                   {.names = "self_attention.in_proj.*",
                    .parts = "delta.q delta.k delta.v delta.z delta.beta delta.alpha",
                    .split = Split::kEachPart,
                    .sections = "query key value z beta alpha"},
                   {.names = "self_attention.conv1d.*",
                    .parts = "delta.conv_q delta.conv_k delta.conv_v",
                    .split = Split::kEachPart,
                    .sections = "query key value"},
                   {"self_attention.A_log", "delta.a_log", Split::kRows},
                   {"self_attention.dt_bias", "delta.dt_bias", Split::kRows},
                   {.names = "self_attention.out_norm.*", .parts = "delta.out_norm", .shift = -1},
                   {"self_attention.out_proj.*", "delta.out", Split::kColumns}},
  };
}

void build_vision(const Settings& s, ModelBuilder& model) {
  constexpr int64_t kWidth = 16;
  const auto with_bias = [&](const std::string& name, const Dims& shape, Use use) {
    model.tensor(name, shape, use);
    model.tensor(name + ".bias", {shape[0]}, use).bias = true;
  };
  model.enter(Tower::kVision, kNoLayer);
  with_bias("vision.patch", {kWidth, 3, 2, 4, 4}, Use::kMatrix);
  model.matrix("vision.positions", 16, kWidth, {Use::kEmbedding});
  with_bias("vision.merger.norm", {kWidth}, Use::kNorm);
  with_bias("vision.merger.up", {4 * kWidth, 4 * kWidth}, Use::kMatrix);
  with_bias("vision.merger.down", {s[kHidden], 4 * kWidth}, Use::kMatrix);
  for (int layer = 0; layer < 2; ++layer) {
    model.enter(Tower::kVision, layer);
    for (const char* name : {"norm1", "norm2"}) with_bias(name, {kWidth}, Use::kNorm);
    for (const char* name : {"q", "k", "v", "out"}) with_bias(name, {kWidth, kWidth}, Use::kMatrix);
    with_bias("up", {24, kWidth}, Use::kMatrix);
    with_bias("down", {kWidth, 24}, Use::kMatrix);
  }
}

Module vision() {
  return {.name = "vision tower",
          .build = build_vision,
          .megatron = {{"patch_embed.proj.*", "vision.patch"},
                       {"pos_embed.*", "vision.positions"},
                       {"merger.patch_norm.*", "vision.merger.norm"},
                       {"merger.linear_fc1.*", "vision.merger.up", Split::kRows},
                       {"merger.linear_fc2.*", "vision.merger.down", Split::kColumns},
                       {"self_attention.linear_qkv.layer_norm_*", "norm1"},
                       {"self_attention.linear_qkv.*", "q k v", Split::kRows, &kVisionHeads},
                       {"self_attention.linear_proj.*", "out", Split::kColumns},
                       {"mlp.linear_fc1.layer_norm_*", "norm2"},
                       {"mlp.linear_fc1.*", "up", Split::kRows},
                       {"mlp.linear_fc2.*", "down", Split::kColumns}}};
}

void read_layers(const Json& config, Settings& s) {
  PerLayer types;
  for (const Json& type : config.at("layer_types")) {
    types.push_back(type == "linear_attention" ? kLinearAttention : kFullAttention);
  }
  s.set(kLayerTypes, types);
  s.set(kMoeLayers, in_every_layer(s, 1));
}

Places hf_names() {
  Places places = {
      {"model.embed_tokens.* model.language_model.embed_tokens.*", "embedding"},
      {"model.norm.* model.language_model.norm.*", "final_norm"},
      {.names = "self_attn.q_proj.*", .parts = "attention.q attention.gate", .groups = &kHeads},
      {"linear_attn.in_proj_qkv.*", "delta.q delta.k delta.v"},
      {"linear_attn.in_proj_z.*", "delta.z"},
      {"linear_attn.in_proj_b.*", "delta.beta"},
      {"linear_attn.in_proj_a.*", "delta.alpha"},
      {"linear_attn.conv1d.*", "delta.conv_q delta.conv_k delta.conv_v"},
      {"linear_attn.A_log", "delta.a_log"},
      {"linear_attn.dt_bias", "delta.dt_bias"},
      {"linear_attn.norm.*", "delta.out_norm"},
      {"linear_attn.out_proj.*", "delta.out"},
      {"mlp.shared_expert.gate_proj.*", "shared.gate"},
      {"mlp.shared_expert.up_proj.*", "shared.up"},
      {"mlp.shared_expert.down_proj.*", "shared.down"},
      {"mlp.shared_expert_gate.*", "shared.weigher"},
      {"/mtp.fc.*", "mtp.merge"},
      {"/mtp.pre_fc_norm_embedding.*", "mtp.embedding_norm"},
      {"/mtp.pre_fc_norm_hidden.*", "mtp.hidden_norm"},
      {"/mtp.norm.*", "mtp.final_norm"},
      {"patch_embed.proj.*", "vision.patch"},
      {"pos_embed.*", "vision.positions"},
      {"merger.norm.*", "vision.merger.norm"},
      {"merger.linear_fc1.*", "vision.merger.up"},
      {"merger.linear_fc2.*", "vision.merger.down"},
      {"norm1.*", "norm1"},
      {"norm2.*", "norm2"},
      {"attn.qkv.*", "q k v"},
      {"attn.proj.*", "out"},
      {"mlp.linear_fc1.*", "up"},
      {"mlp.linear_fc2.*", "down"},
  };
  std::ranges::copy(usual_names(), std::back_inserter(places));
  return places;
}

const Family& qwen3_5() {
  return made_once([] {
    return Family{
        .model_type = "qwen3_5_moe",
        .class_name = "Qwen3_5MoeForConditionalGeneration",
        .modules = {&modules::decoder(), &made_once([] { return delta_net(); }),
                    &modules::attention(), &modules::attention_gate(), &modules::rope(),
                    &modules::moe(), &modules::shared_gate(), &made_once([] { return vision(); }),
                    &modules::mtp()},
        .config_root = "text_config",
        .config = {key(kLayers), key(kVocab), key(kHidden), key(kMaxPositions), key(kNormEps),
                   head_keys(), rope_keys(0.25), ConfigRow{read_layers}, fixed(kQkNorm, true),
                   fixed(kOutputGate, true), key(kExperts), key(kExpertWidth),
                   key(kExpertsPerToken), key(kSharedWidth), key(kKeyHeads), key(kKeySize),
                   key(kValueHeads), key(kValueSize), key(kConvWidth)},
        .hf = hf_names(),
        .experts = usual_experts(),
        .stems = {{{.layers = "model.layers. model.language_model.layers."},
                   {.layers = "mtp.layers."},
                   {.layers = "blocks.", .root = "model.visual."}}},
        .megatron = {.hybrid = FamilyInMegatron::Hybrid::kDoubled, .root = "language_model."},
    };
  });
}

class Qwen35 : public testing::Test {
 protected:
  static std::vector<float> values_of(const Source& source, size_t index) {
    const Parameter& parameter = source.model()[index];
    const auto& size = parameter.size;
    std::vector<float> values(parameter.values());
    const Request request{index,
                          parameter.whole(),
                          reinterpret_cast<std::byte*>(values.data()),
                          {size[kRow] * size[kColumn], size[kColumn], 1}};
    CheckedReader reader(source);
    Gatherer(reader).gather({&request, 1});
    return values;
  }

  fs::path home_ = fixture("families/qwen3_5_moe");
  Json config_ = read_json_object(home_ / "hf/config.json");
  Container hf_ = read_safetensors(open_blob(home_ / "hf/model.safetensors")).tensors;
  Container megatron_ = read_dcp(home_ / "megatron/iter_0000000", [](std::string_view key) {
                          return megatron_set_aside_rule(key).empty();
                        }).tensors;
  HasTensor in_hf_ = [this](std::string_view name) { return hf_.contains(name); };
  std::shared_ptr<const Model> model_ =
      std::make_shared<Model>(with_stored_mtp(read_config(config_, qwen3_5()), in_hf_));
};

TEST_F(Qwen35, FindEveryValueWhereBridgeAndTransformersPutIt) {
  ASSERT_EQ(model_->layers(Tower::kMtp), 1);
  const MegatronOptions options = detect_megatron_options(*model_, [&](std::string_view key) {
    const auto found = megatron_.find(key);
    return found == megatron_.end() ? nullptr : &found->second.shape;
  });
  const Layout theirs = megatron_layout(*model_, options);
  const Layout ours = stored_hf_layout(*model_, in_hf_).layout;
  check_layout(*model_, theirs);
  check_layout(*model_, ours);
  const Source saved(model_, theirs, megatron_);
  const Source released(model_, ours, hf_);
  for (size_t index = 0; index < model_->parameters().size(); ++index) {
    const bool shifted = (*model_)[index].local_name() == "delta.out_norm";
    EXPECT_THAT(values_of(saved, index), testing::Pointwise(testing::FloatNear(shifted ? 1e-6 : 0),
                                                            values_of(released, index)))
        << (*model_)[index].name;
  }
}

TEST_F(Qwen35, GiveARankItsShareOfEachSection) {
  EXPECT_EQ(megatron_layers(*model_, LayerKeys::kPerLayer), 8);
  const MegatronPlace place{.tensor = {1, 2}, .expert_tensor = {}, .expert = {}, .layers = {2, 3}};
  std::map<std::string, std::string> shapes;
  for (const StoredTensor& tensor : default_megatron_shard_layout(*model_, place)) {
    shapes[tensor.name] = to_string(tensor.declared.value_or(tensor.shape));
  }
  const std::string layers = "language_model.decoder.layers.";
  EXPECT_EQ(shapes[layers + "0.self_attention.in_proj.weight"], "[84, 48]");
  EXPECT_EQ(shapes[layers + "0.self_attention.conv1d.weight"], "[56, 1, 4]");
  EXPECT_EQ(shapes[layers + "1.mlp.router.weight"], "[4, 48]");
  EXPECT_EQ(shapes["vision_model.decoder.layers.1.mlp.linear_fc2.weight"], "[16, 12]");
}

TEST_F(Qwen35, DriveTheConfigComparingAndMegatronsFields) {
  Settings wider = model_->settings();
  wider.set(kConvWidth, 5);
  const Json written = write_config(wider, config_);
  EXPECT_EQ(written["text_config"]["linear_conv_kernel_dim"], 5);
  EXPECT_THAT(compare_settings(model_->settings(), read_config(written, qwen3_5())),
              testing::ElementsAre(testing::Field(&SettingDifference::setting, kConvWidth.name)));

  const Json fields = {{"attention_output_gate", true}, {"linear_conv_kernel_dim", 3}};
  EXPECT_EQ(stated_by_fields(fields, &qwen3_5())[kConvWidth], 3);
  EXPECT_THAT([&] { stated_by_fields(fields, find_family("qwen3_moe")); },
              fails_with("attention_output_gate is true"));
}

TEST_F(Qwen35, NameTheModuleThatMegatronHasNoRowsFor) {
  Module bare = delta_net();
  bare.megatron.clear();
  Family family = qwen3_5();
  family.modules[1] = &bare;
  const Model model(read_config(config_, family));
  EXPECT_THAT([&] { megatron_layout(model, {.layer_keys = LayerKeys::kPerLayer}); },
              fails_with("no Megatron layout for the DeltaNet of qwen3_5_moe"));
}

}  // namespace
}  // namespace reloom

// Holds Qwen3.5's rows against what Megatron-Bridge and transformers saved of one model. It has
// sections, a shifted norm, convolutions, doubled layers, MTP under names of its own and a tower.

#include "base/json.h"
#include "containers/dcp.h"
#include "containers/safetensors.h"
#include "layouts/hf.h"
#include "layouts/megatron/layout.h"
#include "layouts/megatron/shard.h"
#include "layouts/megatron/stated.h"
#include "layouts/mtp.h"
#include "models/comparing.h"
#include "models/config.h"
#include "models/modules/delta_net.h"
#include "source/gatherer.h"
#include "support/testing.h"

namespace reloom {
namespace {

const Family& qwen3_5() { return *find_family("qwen3_5_moe"); }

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
  wider.set(kDeltaConvWidth, 5);
  const Json written = write_config(wider, config_);
  EXPECT_EQ(written["text_config"]["linear_conv_kernel_dim"], 5);
  EXPECT_THAT(
      compare_settings(model_->settings(), read_config(written, qwen3_5())),
      testing::ElementsAre(testing::Field(&SettingDifference::setting, kDeltaConvWidth.name)));

  const Json fields = {{"attention_output_gate", true}, {"linear_conv_kernel_dim", 3}};
  EXPECT_EQ(stated_by_fields(fields, &qwen3_5())[kDeltaConvWidth], 3);
  EXPECT_THAT([&] { stated_by_fields(fields, find_family("qwen3_moe")); },
              fails_with("attention_output_gate is true"));
}

TEST_F(Qwen35, NameTheModuleThatMegatronHasNoRowsFor) {
  Module bare = modules::delta_net();
  bare.megatron.clear();
  Family family = qwen3_5();
  *std::ranges::find(family.modules, &modules::delta_net()) = &bare;
  const Model model(read_config(config_, family));
  EXPECT_THAT([&] { megatron_layout(model, {.layer_keys = LayerKeys::kPerLayer}); },
              fails_with("no Megatron layout for the Gated DeltaNet of qwen3_5_moe"));
}

}  // namespace
}  // namespace reloom

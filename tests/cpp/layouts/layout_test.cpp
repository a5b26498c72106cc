#include "layouts/megatron/layout.h"
#include "layouts/hf.h"
#include "layouts/megatron/records.h"
#include "layouts/mtp.h"
#include "layouts/openai.h"
#include "models/config.h"
#include "models/family.h"
#include "models/modules/decoder.h"
#include "models/presets.h"
#include "support/testing.h"
#include "tensor/tiling.h"

namespace reloom {
namespace {

Model preset(std::string_view name) {
  return Model(read_config(find_preset(name).value_or(Json())));
}

TEST(Layouts, GiveThePublishedTensorCounts) {
  EXPECT_EQ(hf_layout(preset("gpt-oss-20b")).size(), 411);
  EXPECT_EQ(hf_layout(preset("gpt-oss-120b")).size(), 615);
  EXPECT_EQ(hf_layout(preset("qwen3-30b-a3b")).size(), 18'867);

  int64_t tensors = 0;
  int64_t bytes = 0;
  for (const StoredTensor& tensor : hf_layout(preset("gpt-oss-20b"), {ExpertForm::kPacked})) {
    tensors += tensor.codec ? 2 : 1;
    bytes += tensor.codec ? volume(tensor.shape) / 32 * 17 : volume(tensor.shape) * 2;
  }
  EXPECT_EQ(tensors, 459);
  EXPECT_EQ(bytes, 13'761'264'768);
}

TEST(Layouts, GiveDeepSeekV3ItsPublishedSizeWithItsMtpLayer) {
  const Json config = find_preset("deepseek-v3").value_or(Json());
  const Model model(with_declared_mtp(read_config(config), config));
  const Layout layout = hf_layout(model);
  int64_t values = 0;
  for (const StoredTensor& tensor : layout) values += volume(tensor.shape);
  EXPECT_EQ(layout.size(), 46'183);
  EXPECT_EQ(values, 684'489'845'504);
}

TEST(Layouts, LeaveOutAllOfAnMtpLayerOrNone) {
  const Json config = find_preset("tiny-glm-4.5").value_or(Json());
  const Model model(with_declared_mtp(read_config(config), config));
  EXPECT_NO_THROW(check_layout(model, hf_layout(model, {.mtp = false})));
  Layout layout = hf_layout(model);
  layout.pop_back();
  EXPECT_THAT([&] { check_layout(model, layout); }, fails_with("layers.4.mtp.head"));
}

TEST(Layouts, CheckFindsAMisplacedPiece) {
  const Model model = preset("tiny-gpt-oss");
  const auto gate_up = [](Layout& layout) {
    return std::ranges::find(layout, "model.layers.0.mlp.experts.gate_up_proj",
                             &StoredTensor::name);
  };
  Layout layout = hf_layout(model);
  gate_up(layout)->pieces[1].origin[2] = 0;
  EXPECT_THAT([&] { check_layout(model, layout); }, fails_with("gate_up_proj[0, 0, 0] 2 times"));
  layout.erase(gate_up(layout));
  EXPECT_THAT([&] { check_layout(model, layout); }, fails_with("experts.gate[0, 0, 0] 0 times"));
}

TEST(MegatronRecords, TileEachTensor) {
  for (const std::string& name : preset_names()) {
    if (!name.starts_with("tiny")) continue;
    const Model model = preset(name);
    if (!model.settings().family->megatron.lacking.empty()) continue;
    for (const LayerKeys keys : {LayerKeys::kStacked, LayerKeys::kPerLayer}) {
      if (layers_differ(model) && keys == LayerKeys::kStacked) continue;
      const Layout layout = megatron_layout(model, {.layer_keys = keys});
      std::vector<std::vector<Lattice>> boxes(layout.size());
      for (const auto& [tensor, box] : megatron_records(model, layout)) {
        const Dims steps(std::vector<int64_t>(box.shape.size(), 1));
        boxes[tensor].push_back({box.origin, box.shape, steps});
      }
      for (size_t tensor = 0; tensor < layout.size(); ++tensor) {
        EXPECT_FALSE(find_tiling_fault(layout[tensor].shape, boxes[tensor])) << layout[tensor].name;
      }
    }
  }
}

TEST(MegatronRecords, EndWhereRanksSharesDo) {
  const Model model = preset("gpt-oss-20b");
  const Layout layout = megatron_layout(model, {});
  std::map<std::string, std::string> shapes;
  for (const auto& [tensor, box] : megatron_records(model, layout)) {
    shapes[layout[tensor].name] = to_string(box.shape);
  }
  EXPECT_EQ(shapes["decoder.layers.mlp.experts.experts.linear_fc1.weight"], "[1, 1, 2880, 2880]");
  EXPECT_EQ(shapes["decoder.layers.self_attention.linear_qkv.weight"], "[1, 640, 2880]");
  EXPECT_EQ(shapes["decoder.layers.self_attention.linear_proj.weight"], "[1, 2880, 512]");
  EXPECT_EQ(shapes["output_layer.weight"], "[25136, 2880]");
}

TEST(MegatronKeys, OnlyStateIsSetAside) {
  EXPECT_EQ(megatron_set_aside_rule("chained_1.optimizer.state.exp_avg.output_layer.weight"),
            "optimizer state");
  EXPECT_EQ(megatron_set_aside_rule("decoder.layers.mlp.linear_fc1._extra_state/shard_0_2"),
            "extra state");
  EXPECT_EQ(megatron_set_aside_rule("decoder.layers.mlp.linear_fc1.adapter.linear_in.weight"), "");
}

TEST(OpenAiConfig, RefusesASettingThatItCannotState) {
  Settings settings = preset("tiny-gpt-oss").settings();
  settings.set(kNormEps, 1e-6);
  EXPECT_THAT([&] { openai_config(Model(settings)); }, fails_with("rms_norm_eps"));
}

}  // namespace
}  // namespace reloom

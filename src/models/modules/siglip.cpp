#include "models/modules/siglip.h"

#include "base/error.h"
#include "base/made_once.h"
#include "models/builder.h"
#include "models/launch.h"
#include "models/modules/tower_keys.h"

namespace reloom {
namespace {

constexpr Size kSiglipLayers("vision_config.num_hidden_layers", 12);
constexpr Size kSiglipWidth("vision_config.hidden_size", 768);
constexpr Size kSiglipMlpWidth("vision_config.intermediate_size", 3072);
constexpr Size kSiglipHeads("vision_config.num_attention_heads", 12);
constexpr Size kSiglipChannels("vision_config.num_channels", 3);
constexpr Size kSiglipImage("vision_config.image_size", 224);
constexpr Size kSiglipPatch("vision_config.patch_size", 16);
constexpr Text kSiglipActivation("vision_config.hidden_act", "gelu_pytorch_tanh");
constexpr Real kSiglipNormEps("vision_config.layer_norm_eps", 1e-6);
constexpr Size kSiglipTokens("mm_tokens_per_image", 256);
constexpr Count kSiglipImageToken("image_token_id", 262144);

void build_siglip(const Settings& s, ModelBuilder& model) {
  const int64_t width = s[kSiglipWidth];
  const auto with_bias = [&](const std::string& name, const Dims& shape, Use use = Use::kMatrix) {
    model.tensor(name, shape, use);
    model.tensor(name + ".bias", {shape[0]}, use).bias = true;
  };
  const auto add_mlp = [&](const std::string& start) {
    with_bias(start + "norm2", {width}, Use::kNorm);
    with_bias(start + "up", {s[kSiglipMlpWidth], width});
    with_bias(start + "down", {width, s[kSiglipMlpWidth]});
  };
  const int64_t side = s[kSiglipImage] / s[kSiglipPatch];
  model.enter(Tower::kVision, kNoLayer);
  with_bias("vision.patch", {width, s[kSiglipChannels], s[kSiglipPatch], s[kSiglipPatch]});
  model.matrix("vision.positions", side * side, width, {Use::kEmbedding});
  for (int layer = 0; layer < s[kSiglipLayers]; ++layer) {
    model.enter(Tower::kVision, layer);
    with_bias("norm1", {width}, Use::kNorm);
    for (const char* name : {"q", "k", "v", "out"}) with_bias(name, {width, width});
    add_mlp("");
  }
  model.enter(Tower::kVision, kNoLayer);
  with_bias("vision.final_norm", {width}, Use::kNorm);
  model.norm("vision.projector.norm", width).centred = true;
  model.matrix("vision.projector", s[kHidden], width, {Use::kMatrix});
  if (!s[kSiglipHead] || s[kTrainedAlone]) return;
  model.tensor("vision.head.probe", {1, 1, width}, Use::kVector);
  with_bias("vision.head.qkv", {3 * width, width});
  with_bias("vision.head.out", {width, width});
  add_mlp("vision.head.");
}

void check_siglip(const Settings& s) {
  in_context("vision_config", [&] { checked_layer_count(s[kSiglipLayers]); });
}

// Megatron-Bridge holds transformers' own tower, whole on each rank, and builds no head.
Places siglip_places(const Place& norm, const Place& projector) {
  return {norm,
          projector,
          {"embeddings.patch_embedding.*", "vision.patch"},
          {"embeddings.position_embedding.*", "vision.positions"},
          {"layer_norm1.*", "norm1"},
          {"self_attn.q_proj.*", "q"},
          {"self_attn.k_proj.*", "k"},
          {"self_attn.v_proj.*", "v"},
          {"self_attn.out_proj.*", "out"},
          {"layer_norm2.*", "norm2"},
          {"mlp.fc1.*", "up"},
          {"mlp.fc2.*", "down"},
          {"post_layernorm.*", "vision.final_norm"},
          {"head.probe", "vision.head.probe", Split::kNoRank},
          {"head.attention.in_proj_*", "vision.head.qkv", Split::kNoRank},
          {"head.attention.out_proj.*", "vision.head.out", Split::kNoRank},
          {"head.layernorm.*", "vision.head.norm2", Split::kNoRank},
          {"head.mlp.fc1.*", "vision.head.up", Split::kNoRank},
          {"head.mlp.fc2.*", "vision.head.down", Split::kNoRank}};
}

void read_siglip_fields(const Json& fields, Settings& stated) {
  const Json* own = find_value(fields, "vision_config");
  if (own == nullptr || !own->is_object()) return;
  read_keys_by_path(fields, modules::siglip(), stated);
  stated.erase(kSiglipHead);  // Bridge turns it off in any model, so the tensors tell.
}

void write_siglip_fields(const Settings& s, Launch& launch) {
  Json tower =
      part_for_bridge(s, "vision_config", "siglip.configuration_siglip.SiglipVisionConfig");
  tower["vision_use_head"] = false;
  launch.provider.update(
      {{"vision_config", tower},
       {"mm_tokens_per_image", s[kSiglipTokens]},
       {"vision_projector_config",
        {{"_target_",
          "megatron.bridge.models.gemma_vl.modeling_gemma3_vl.Gemma3VLMultimodalProjectorConfig"},
         {"input_size", s[kSiglipWidth]},
         {"hidden_size", s[kHidden]},
         {"image_size", s[kSiglipImage]},
         {"patch_dim", s[kSiglipPatch]},
         {"tokens_per_image", s[kSiglipTokens]},
         {"layernorm_epsilon", s[kSiglipNormEps]}}}});
  if (!s[kSiglipHead] || s[kTrainedAlone]) return;
  launch.notes.emplace_back(
      "Gemma 3 never uses its vision tower's pooling head, and Megatron-Bridge builds none; it is "
      "stored beside the tower, and a trainer's save will lack it");
}

}  // namespace

Places siglip_names(bool in_memory) {
  const std::string_view norm = in_memory ? "/model.multi_modal_projector.mm_soft_emb_norm.*"
                                          : "/multi_modal_projector.mm_soft_emb_norm.* "
                                            "/model.multi_modal_projector.mm_soft_emb_norm.*";
  const std::string_view matrix = in_memory
                                      ? "/model.multi_modal_projector.mm_input_projection_weight"
                                      : "/multi_modal_projector.mm_input_projection_weight "
                                        "/model.multi_modal_projector.mm_input_projection_weight";
  return siglip_places({norm, "vision.projector.norm"},
                       {.names = matrix, .parts = "vision.projector", .transposed = true});
}

const Module& modules::siglip() {
  return made_once([] {
    return Module{
        .name = "SigLIP tower",
        .feeds = true,
        .build = build_siglip,
        .check = check_siglip,
        .settings = {{&kSiglipLayers},
                     {&kSiglipWidth},
                     {&kSiglipMlpWidth},
                     {&kSiglipHeads},
                     {&kSiglipChannels},
                     {&kSiglipImage},
                     {&kSiglipPatch},
                     {&kSiglipActivation},
                     {&kSiglipNormEps},
                     {&kSiglipTokens},
                     {&kSiglipImageToken},
                     {.setting = &kSiglipHead, .traits = SettingRow::kKept, .when = never}},
        .read_fields = read_siglip_fields,
        .write_fields = write_siglip_fields,
        .megatron =
            siglip_places({"/multi_modal_projector.mm_soft_embed_norm.*", "vision.projector.norm"},
                          {"/multi_modal_projector.proj.*", "vision.projector", Split::kRows}),
        .extra_state = {{"/multi_modal_projector.mm_soft_embed_norm", "vision.projector.norm"},
                        {"/multi_modal_projector.proj", "vision.projector"}},
    };
  });
}

}  // namespace reloom

#include "models/modules/clipped_towers.h"

#include <array>
#include <initializer_list>
#include <list>
#include <string>

#include "base/made_once.h"
#include "models/builder.h"
#include "models/launch.h"
#include "models/modules/tower_keys.h"

namespace reloom {
namespace {

constexpr Size kSightLayers("vision_config.num_hidden_layers", 16);
constexpr Size kSightWidth("vision_config.hidden_size", 768);
constexpr Size kSightMlpWidth("vision_config.intermediate_size", 3072);
constexpr Size kSightHeads("vision_config.num_attention_heads", 12);
constexpr Size kSightKvHeads("vision_config.num_key_value_heads", 12);
constexpr Size kSightHeadDim("vision_config.head_dim", 64);
constexpr Size kSightPatch("vision_config.patch_size", 16);
constexpr Size kSightPositions("vision_config.position_embedding_size", 10240);
constexpr Size kSightPooling("vision_config.pooling_kernel_size", 3);
constexpr Switch kSightClips("vision_config.use_clipped_linears");
constexpr Switch kSightStandardized("vision_config.standardize");
constexpr Text kSightActivation("vision_config.hidden_activation", "gelu_pytorch_tanh");
constexpr Real kSightNormEps("vision_config.rms_norm_eps", 1e-6);
constexpr Real kSightTheta("vision_config.rope_parameters.rope_theta", 100);
constexpr Count kSightImageToken("image_token_id", 258880);
constexpr Count kSightVideoToken("video_token_id", 258884);

constexpr Size kSoundLayers("audio_config.num_hidden_layers", 12);
constexpr Size kSoundWidth("audio_config.hidden_size", 1024);
constexpr Size kSoundHeads("audio_config.num_attention_heads", 8);
constexpr Size kSoundFirstChannels("audio_config.subsampling_conv_channels.0", 128);
constexpr Size kSoundSecondChannels("audio_config.subsampling_conv_channels.1", 32);
constexpr Size kSoundTaps("audio_config.conv_kernel_size", 5);
constexpr Size kSoundOutput("audio_config.output_proj_dims", 1536);
constexpr Switch kSoundClips("audio_config.use_clipped_linears", 1);
constexpr Text kSoundActivation("audio_config.hidden_act", "silu");
constexpr Real kSoundNormEps("audio_config.rms_norm_eps", 1e-6);
constexpr Real kSoundResidual("audio_config.residual_weight", 0.5);
constexpr Size kSoundChunk("audio_config.attention_chunk_size", 12);
constexpr Count kSoundBefore("audio_config.attention_context_left", 13);
constexpr Count kSoundAfter("audio_config.attention_context_right");
constexpr Real kSoundCap("audio_config.attention_logit_cap", 50);
constexpr Real kSoundMasked("audio_config.attention_invalid_logits_value", -1e9);
constexpr Real kSoundLimit("audio_config.gradient_clipping", 1e10);
constexpr Count kSoundToken("audio_token_id", 258881);

constexpr std::array kClipBounds = {"input_min", "input_max", "output_min", "output_max"};

void add_clipped(ModelBuilder& model, bool clips, std::string_view name, int64_t rows,
                 int64_t columns) {
  model.matrix(name, rows, columns, {Use::kMatrix});
  if (!clips) return;
  for (const char* bound : kClipBounds) {
    model.tensor(fmt::format("{}.{}", name, bound), {}, Use::kVector).unbounded = true;
  }
}

// Rows, and the text that they point into.
struct ClippedRows {
  // Each of `linears` gives five.
  ClippedRows(Places plain, std::initializer_list<Place> linears) : places(std::move(plain)) {
    const auto joined = [&](std::string_view start, std::string_view end) -> std::string_view {
      return text.emplace_back(fmt::format("{}.{}", start, end));
    };
    for (const Place& linear : linears) {
      places.push_back({joined(linear.names, "linear.weight"), linear.parts});
      for (const char* bound : kClipBounds) {
        places.push_back({joined(linear.names, bound), joined(linear.parts, bound)});
      }
    }
  }

  std::list<std::string> text;
  Places places;
};

bool has_vision_tower(const Settings& s) { return s[kHasVisionTower]; }
bool has_audio_tower(const Settings& s) { return s[kHasAudioTower]; }

void build_clipped_vision(const Settings& s, ModelBuilder& model) {
  if (!has_vision_tower(s)) return;
  const int64_t width = s[kSightWidth];
  const int64_t head = s[kSightHeadDim];
  const bool clips = s[kSightClips];
  model.enter(Tower::kVision, kNoLayer);
  model.matrix("vision.patch", width, 3 * s[kSightPatch] * s[kSightPatch], {Use::kMatrix});
  model.tensor("vision.positions", {2, s[kSightPositions], width}, Use::kEmbedding);
  for (int layer = 0; layer < checked_layer_count(s[kSightLayers]); ++layer) {
    model.enter(Tower::kVision, layer);
    for (const char* name : {"norm1", "post_norm1", "norm2", "post_norm2"}) model.norm(name, width);
    for (const char* name : {"q_norm", "k_norm"}) model.norm(name, head);
    add_clipped(model, clips, "q", s[kSightHeads] * head, width);
    for (const char* name : {"k", "v"}) {
      add_clipped(model, clips, name, s[kSightKvHeads] * head, width);
    }
    add_clipped(model, clips, "out", width, s[kSightHeads] * head);
    for (const char* name : {"gate", "up"})
      add_clipped(model, clips, name, s[kSightMlpWidth], width);
    add_clipped(model, clips, "down", width, s[kSightMlpWidth]);
  }
  model.enter(Tower::kVision, kNoLayer);
  if (s[kSightStandardized]) {
    model.tensor("vision.mean", {width}, Use::kVector).may_be_zero = true;
    model.tensor("vision.scale", {width}, Use::kVector);
  }
  model.matrix("vision.projector", s[kHidden], width, {Use::kMatrix});
}

ClippedRows clipped_vision_rows() {
  return {{{"vision_tower.patch_embedder.input_proj.*", "vision.patch"},
           {"vision_tower.patch_embedder.position_embedding_table", "vision.positions"},
           {"input_layernorm.*", "norm1"},
           {"post_attention_layernorm.*", "post_norm1"},
           {"pre_feedforward_layernorm.*", "norm2"},
           {"post_feedforward_layernorm.*", "post_norm2"},
           {"self_attn.q_norm.*", "q_norm"},
           {"self_attn.k_norm.*", "k_norm"},
           {"vision_tower.std_bias", "vision.mean"},
           {"vision_tower.std_scale", "vision.scale"},
           {"embed_vision.embedding_projection.*", "vision.projector"}},
          {{"self_attn.q_proj", "q"},
           {"self_attn.k_proj", "k"},
           {"self_attn.v_proj", "v"},
           {"self_attn.o_proj", "out"},
           {"mlp.gate_proj", "gate"},
           {"mlp.up_proj", "up"},
           {"mlp.down_proj", "down"}}};
}

void build_conformer_layer(const Settings& s, ModelBuilder& model) {
  const int64_t width = s[kSoundWidth];
  const int64_t head = width / s[kSoundHeads];
  const bool clips = s[kSoundClips];
  for (const std::string mlp : {"first", "second"}) {
    for (const char* norm : {".norm", ".post_norm"}) model.norm(mlp + norm, width);
    add_clipped(model, clips, mlp + ".up", 4 * width, width);
    add_clipped(model, clips, mlp + ".down", width, 4 * width);
  }
  for (const char* name :
       {"mix.norm", "mix.post_norm", "conv.norm", "conv.post_norm", "out_norm"}) {
    model.norm(name, width);
  }
  for (const char* name : {"mix.q", "mix.k", "mix.v"}) {
    add_clipped(model, clips, name, s[kSoundHeads] * head, width);
  }
  model.matrix("mix.positions", s[kSoundHeads] * head, width, {Use::kMatrix});
  model.tensor("mix.scale", {head}, Use::kVector).may_be_zero = true;
  add_clipped(model, clips, "mix.out", width, width);
  add_clipped(model, clips, "conv.in", 2 * width, width);
  model.tensor("conv.taps", {width, 1, s[kSoundTaps]}, Use::kMatrix);
  add_clipped(model, clips, "conv.out", width, width);
}

void build_clipped_audio(const Settings& s, ModelBuilder& model) {
  if (!has_audio_tower(s)) return;
  const int64_t first = s[kSoundFirstChannels];
  const int64_t second = s[kSoundSecondChannels];
  model.enter(Tower::kAudio, kNoLayer);
  model.tensor("audio.conv0", {first, 1, 3, 3}, Use::kMatrix);
  model.norm("audio.norm0", first);
  model.tensor("audio.conv1", {second, first, 3, 3}, Use::kMatrix);
  model.norm("audio.norm1", second);
  model.matrix("audio.in", s[kSoundWidth], first / 4 * second, {Use::kMatrix});
  for (int layer = 0; layer < checked_layer_count(s[kSoundLayers]); ++layer) {
    model.enter(Tower::kAudio, layer);
    build_conformer_layer(s, model);
  }
  model.enter(Tower::kAudio, kNoLayer);
  model.matrix("audio.out", s[kSoundOutput], s[kSoundWidth], {Use::kMatrix, true});
  model.matrix("audio.projector", s[kHidden], s[kSoundOutput], {Use::kMatrix});
}

ClippedRows clipped_audio_rows() {
  return {{{"audio_tower.subsample_conv_projection.layer0.conv.*", "audio.conv0"},
           {"audio_tower.subsample_conv_projection.layer0.norm.*", "audio.norm0"},
           {"audio_tower.subsample_conv_projection.layer1.conv.*", "audio.conv1"},
           {"audio_tower.subsample_conv_projection.layer1.norm.*", "audio.norm1"},
           {"audio_tower.subsample_conv_projection.input_proj_linear.*", "audio.in"},
           {"feed_forward1.pre_layer_norm.*", "first.norm"},
           {"feed_forward1.post_layer_norm.*", "first.post_norm"},
           {"feed_forward2.pre_layer_norm.*", "second.norm"},
           {"feed_forward2.post_layer_norm.*", "second.post_norm"},
           {"norm_pre_attn.*", "mix.norm"},
           {"norm_post_attn.*", "mix.post_norm"},
           {"self_attn.relative_k_proj.*", "mix.positions"},
           {"self_attn.per_dim_scale", "mix.scale"},
           {"lconv1d.pre_layer_norm.*", "conv.norm"},
           {"lconv1d.conv_norm.*", "conv.post_norm"},
           {"lconv1d.depthwise_conv1d.*", "conv.taps"},
           {"norm_out.*", "out_norm"},
           {"audio_tower.output_proj.*", "audio.out"},
           {"embed_audio.embedding_projection.*", "audio.projector"}},
          {{"feed_forward1.ffw_layer_1", "first.up"},
           {"feed_forward1.ffw_layer_2", "first.down"},
           {"feed_forward2.ffw_layer_1", "second.up"},
           {"feed_forward2.ffw_layer_2", "second.down"},
           {"self_attn.q_proj", "mix.q"},
           {"self_attn.k_proj", "mix.k"},
           {"self_attn.v_proj", "mix.v"},
           {"self_attn.post", "mix.out"},
           {"lconv1d.linear_start", "conv.in"},
           {"lconv1d.linear_end", "conv.out"}}};
}

// A provider of text alone has no such field, and says nothing of the towers.
void read_clipped_fields(const Json& fields, const char* name, const Switch& present,
                         const Module& tower, Settings& stated) {
  const Json* own = find_value(fields, name);
  if (own != nullptr ? !own->is_object() : !fields.contains(name)) return;
  if (own != nullptr) read_keys_by_path(fields, tower, stated);
  stated.set(present, own != nullptr);
  // A live model keeps only the tokens that it uses.
  for (const Count* token : {&kSightImageToken, &kSightVideoToken, &kSoundToken}) {
    if (find_value(fields, token->name) == nullptr) stated.erase(*token);
  }
}

void write_clipped_vision(const Settings& s, Launch& launch) {
  launch.provider["vision_config"] =
      part_for_bridge(s, "vision_config", "gemma4.configuration_gemma4.Gemma4VisionConfig");
  Json& text = launch.provider["text_config"] =
      part_for_bridge(s, "text_config", "gemma4.configuration_gemma4.Gemma4TextConfig");
  // Bridge's loader refuses what is no field of that class, and has these sizes in its own.
  for (const char* key : {"global_head_dim", "num_global_key_value_heads", "per_layer_config"})
    text.erase(key);
  launch.provider.emplace("audio_config", nullptr);
}

void write_clipped_audio(const Settings& s, Launch& launch) {
  launch.provider["audio_config"] =
      part_for_bridge(s, "audio_config", "gemma4.configuration_gemma4.Gemma4AudioConfig");
}

}  // namespace

const Module& modules::clipped_vision() {
  return made_once([] {
    return Module{
        .name = "vision tower",
        .when = has_vision_tower,
        .feeds = true,
        .build = build_clipped_vision,
        .settings = {{.setting = &kHasVisionTower, .when = always},
                     {&kSightLayers},
                     {&kSightWidth},
                     {&kSightMlpWidth},
                     {&kSightHeads},
                     {&kSightKvHeads},
                     {&kSightHeadDim},
                     {&kSightPatch},
                     {&kSightPositions},
                     {&kSightPooling},
                     {&kSightClips},
                     {&kSightStandardized},
                     {&kSightActivation},
                     {&kSightNormEps},
                     {&kSightTheta},
                     {.setting = &kSightImageToken, .traits = SettingRow::kOptional},
                     {.setting = &kSightVideoToken, .traits = SettingRow::kOptional}},
        .read_fields =
            [](const Json& fields, Settings& stated) {
              read_clipped_fields(fields, "vision_config", kHasVisionTower, clipped_vision(),
                                  stated);
            },
        .write_fields = write_clipped_vision,
        .megatron = made_once([] { return clipped_vision_rows(); }).places,
    };
  });
}

const Module& modules::clipped_audio() {
  return made_once([] {
    return Module{
        .name = "audio tower",
        .when = has_audio_tower,
        .feeds = true,
        .build = build_clipped_audio,
        .settings = {{.setting = &kHasAudioTower, .when = always},
                     {&kSoundLayers},
                     {&kSoundWidth},
                     {&kSoundHeads},
                     {&kSoundFirstChannels},
                     {&kSoundSecondChannels},
                     {&kSoundTaps},
                     {&kSoundOutput},
                     {&kSoundClips},
                     {&kSoundActivation},
                     {&kSoundNormEps},
                     {&kSoundResidual},
                     {&kSoundChunk},
                     {&kSoundBefore},
                     {&kSoundAfter},
                     {&kSoundCap},
                     {&kSoundMasked},
                     {&kSoundLimit},
                     {.setting = &kSoundToken, .traits = SettingRow::kOptional}},
        .read_fields =
            [](const Json& fields, Settings& stated) {
              read_clipped_fields(fields, "audio_config", kHasAudioTower, clipped_audio(), stated);
            },
        .write_fields = write_clipped_audio,
        .megatron = made_once([] { return clipped_audio_rows(); }).places,
    };
  });
}

}  // namespace reloom

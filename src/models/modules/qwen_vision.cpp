#include "models/modules/qwen_vision.h"

#include <algorithm>

#include "base/checked.h"
#include "base/error.h"
#include "base/made_once.h"
#include "models/builder.h"
#include "models/config.h"
#include "models/family.h"
#include "models/launch.h"
#include "models/modules/mlp.h"
#include "models/modules/tower_keys.h"

namespace reloom {
namespace {

constexpr std::array kVitSizes = {&kVitLayers,   &kVitHidden,   &kVitMlpWidth, &kVitHeads,
                                  &kVitChannels, &kVitPatch,    &kVitFrames,   &kVitMerge,
                                  &kVitOutput,   &kVitPositions};
// transformers takes these for the settings beside them.
constexpr std::array<std::pair<const char*, const Size*>, 2> kVitAliases = {
    {{"num_hidden_layers", &kVitLayers}, {"num_attention_heads", &kVitHeads}}};
constexpr MatrixTraits kVitLinear{.use = Use::kMatrix, .bias = true};

std::string_view vit_key(const AnySetting& setting) {
  return setting.name.substr(setting.name.rfind('.') + 1);
}

void add_with_bias(ModelBuilder& model, const std::string& name, const Dims& shape, Use use) {
  model.tensor(name, shape, use);
  model.tensor(name + ".bias", {shape[0]}, use).bias = true;
}

int64_t merged_width(const Settings& s) {
  return checked_mul(s[kVitHidden], s[kVitMerge] * s[kVitMerge]);
}

void add_merger(const Settings& s, ModelBuilder& model, const std::string& name, int64_t normed) {
  add_with_bias(model, name + ".norm", {normed}, Use::kNorm);
  model.matrix(name + ".up", merged_width(s), merged_width(s), kVitLinear);
  model.matrix(name + ".down", s[kVitOutput], merged_width(s), kVitLinear);
}

void build_qwen_vision(const Settings& s, ModelBuilder& model) {
  const int64_t width = s[kVitHidden];
  model.enter(Tower::kVision, kNoLayer);
  add_with_bias(model, "vision.patch",
                {width, s[kVitChannels], s[kVitFrames], s[kVitPatch], s[kVitPatch]}, Use::kMatrix);
  model.matrix("vision.positions", s[kVitPositions], width, {Use::kMatrix});
  for (int layer = 0; layer < s[kVitLayers]; ++layer) {
    model.enter(Tower::kVision, layer);
    add_with_bias(model, "attn.norm", {width}, Use::kNorm);
    for (const char* name : {"attn.q", "attn.k", "attn.v", "attn.out"}) {
      model.matrix(name, width, width, kVitLinear);
    }
    add_with_bias(model, "ffn.norm", {width}, Use::kNorm);
    model.matrix("ffn.up", s[kVitMlpWidth], width, kVitLinear);
    model.matrix("ffn.down", width, s[kVitMlpWidth], kVitLinear);
  }
  model.enter(Tower::kVision, kNoLayer);
  add_merger(s, model, "vision.merger", width);
}

void build_deepstack(const Settings& s, ModelBuilder& model) {
  const auto count = std::ssize(parse_json(s[kDeepstackLayers]));
  for (int merger = 0; merger < count; ++merger) {
    model.enter(Tower::kVision, merger);
    add_merger(s, model, "deepstack", merged_width(s));
  }
}

void check_qwen_vision(const Settings& s) {
  in_context(std::string(kVitLayers.name), [&] { checked_layer_count(s[kVitLayers]); });
  if (s[kVitHidden] % s[kVitHeads] != 0) {
    fail("'{}' ({}) is not a multiple of '{}' ({})", kVitHidden.name, s[kVitHidden], kVitHeads.name,
         s[kVitHeads]);
  }
  if (s[kVitHeads] * s[kVitLayers] > 1 << 17) {
    fail("the vision tower's {} layers of {} heads are too many", s[kVitLayers], s[kVitHeads]);
  }
}

std::string read_deepstack_layers(const Json& layers) {
  const std::string_view key = vit_key(kDeepstackLayers);
  if (!layers.is_array()) fail("'{}' should be a list of layers, not {}", key, json_brief(layers));
  if (!layers.empty()) checked_layer_count(std::ssize(layers));
  Json numbers = Json::array();
  for (const Json& item : layers) numbers.push_back(json_as<int64_t>(item, key));
  return numbers.dump();
}

void read_vit_sizes(const Json& vision, Settings& s) {
  for (const Size* size : kVitSizes) {
    if (find_value(vision, vit_key(*size))) s.set(*size, read_size(vision, vit_key(*size)));
  }
  for (const auto& [alias, size] : kVitAliases) {
    if (find_value(vision, alias) == nullptr) continue;
    const int64_t value = read_size(vision, alias);
    if (find_value(vision, vit_key(*size)) != nullptr && value != s[*size]) {
      fail("'{}' is {} but '{}' is {}", vit_key(*size), s[*size], alias, value);
    }
    s.set(*size, value);
  }
}

void read_qwen_vision_fields(const Json& fields, Settings& stated) {
  const Json* vision = find_value(fields, kVitConfig);
  if (vision == nullptr) return;
  read_vit_config(*vision, false, stated);
  if (!stated.has(kVitLayers)) return;
  // Megatron-Bridge ran with these, whatever the object says.
  stated.set_value(kVitActivation, kVitActivation.off_value());
  stated.set_value(kVitTheta, kVitTheta.off_value());
}

void read_deepstack_fields(const Json& fields, Settings& stated) {
  const Json* vision = find_value(fields, kVitConfig);
  const Json* layers = vision ? find_value(*vision, vit_key(kDeepstackLayers)) : nullptr;
  if (layers != nullptr) stated.set(kDeepstackLayers, read_deepstack_layers(*layers));
}

void write_qwen_vision_fields(const Settings& s, Launch& launch) {
  const std::string_view model = s.family->class_name;
  Json& vision = launch.provider[kVitConfig];
  vision["_target_"] = fmt::format("transformers.models.{0}.configuration_{0}.{1}VisionConfig",
                                   s.family->model_type, model.substr(0, model.rfind("For")));
  write_vit_config(s, vision);
  // Bridge's strict loader takes only the keys that the class declares.
  if (!s.family->has(modules::deepstack())) vision.erase(vit_key(kDeepstackLayers));
  // The language model places an image's tokens by copies of its own.
  for (const Size* size : {&kVitPatch, &kVitFrames, &kVitMerge}) {
    launch.provider[vit_key(*size)] = s[*size];
  }
  launch.beyond_flags.emplace_back("a vision tower");
  launch.beyond_provider = true;
  if (s.family->megatron.hybrid != FamilyInMegatron::Hybrid::kNo && !launch.hybrid &&
      launch.flavor == MegatronFlavor::kBridge) {
    launch.refusals.push_back(fmt::format(
        "Megatron-Bridge builds {} only with doubled layers; leave out --layer-keys, or use --to "
        "megatron",
        s.family->model_type));
  }
  for (const AnySetting* fixed : std::array<const AnySetting*, 2>{&kVitActivation, &kVitTheta}) {
    if (s.value(*fixed) == fixed->off_value()) continue;
    launch.refusals.push_back(fmt::format("{} is {}, but Megatron-Bridge's tower always has {}",
                                          fixed->name, fixed->text(s.value(*fixed)),
                                          fixed->text(fixed->off_value())));
  }
}

void write_deepstack_fields(const Settings& s, Launch& launch) {
  if (!has_moe_layers(s) || !has_dense_layers(s)) return;
  launch.refusals.push_back(fmt::format(
      "layers {} are dense, but Megatron-Bridge gives every layer of this model experts",
      show_dense_layers(s[kMoeLayers])));
}

std::vector<SettingRow> qwen_vision_rows() {
  std::vector<SettingRow> rows = {{&kVitActivation}, {&kVitTheta}};
  for (const Size* size : kVitSizes) rows.push_back({size});
  for (const Count* token : {&kVitImageToken, &kVitVideoToken, &kVitStartToken, &kVitEndToken}) {
    rows.push_back({token, token->name});
  }
  return rows;
}

}  // namespace

void read_vit_config(const Json& vision, bool deepstack, Settings& settings) {
  if (!vision.is_object()) {
    fail("'{}' should be an object, not {}", kVitConfig, json_brief(vision));
  }
  in_context(std::string(kVitConfig), [&] {
    read_vit_sizes(vision, settings);
    copy_setting(vision, vit_key(kVitActivation), kVitActivation, settings);
    for (const Json* rope : {&vision, find_value(vision, "rope_parameters")}) {
      if (rope != nullptr) copy_setting(*rope, vit_key(kVitTheta), kVitTheta, settings);
    }
    const Json* layers = find_value(vision, vit_key(kDeepstackLayers));
    if (deepstack && layers) settings.set(kDeepstackLayers, read_deepstack_layers(*layers));
  });
}

void write_vit_config(const Settings& settings, Json& vision) {
  for (const Size* size : kVitSizes) vision[vit_key(*size)] = settings[*size];
  for (const auto& alias : kVitAliases) vision.erase(alias.first);
  vision[vit_key(kVitActivation)] = settings[kVitActivation];
  if (!settings.foreign.contains(std::string(kTowerRope))) {
    vision.erase(vit_key(kVitTheta));
    vision.erase("rope_parameters");
    if (settings[kVitTheta] != kVitTheta.off) {
      vision["rope_parameters"] = {{"rope_type", "axial"}, {"rope_theta", settings[kVitTheta]}};
    }
  }
  // Engines assume some where the key is absent.
  vision[vit_key(kDeepstackLayers)] = settings.family->has(modules::deepstack())
                                          ? parse_json(settings[kDeepstackLayers])
                                          : Json::array();
}

const Module& modules::qwen_vision() {
  return made_once([] {
    return Module{
        .name = "vision tower",
        .feeds = true,
        .build = build_qwen_vision,
        .check = check_qwen_vision,
        .settings = qwen_vision_rows(),
        .read_fields = read_qwen_vision_fields,
        .write_fields = write_qwen_vision_fields,
        .megatron =
            {
                {"patch_embed.proj.*", "vision.patch"},
                {"pos_embed.*", "vision.positions"},
                {"self_attention.linear_qkv.layer_norm_*", "attn.norm"},
                {"self_attention.linear_qkv.*", "attn.q attn.k attn.v", Split::kRows, &kVitHeads},
                {"self_attention.linear_proj.*", "attn.out", Split::kColumns},
                {"mlp.linear_fc1.layer_norm_*", "ffn.norm"},
                {"mlp.linear_fc1.*", "ffn.up", Split::kRows},
                {"mlp.linear_fc2.*", "ffn.down", Split::kColumns},
                {"merger.patch_norm.*", "vision.merger.norm"},
                {"merger.linear_fc1.*", "vision.merger.up", Split::kRows},
                {"merger.linear_fc2.*", "vision.merger.down", Split::kColumns},
            },
        .extra_state = {{"self_attention.linear_qkv", "attn.q"},
                        {"self_attention.core_attention", "attn.out"},
                        {"self_attention.linear_proj", "attn.out"},
                        {"mlp.linear_fc1", "ffn.up"},
                        {"mlp.linear_fc2", "ffn.down"},
                        {"merger.patch_norm", "vision.merger.norm"},
                        {"merger.linear_fc1", "vision.merger.up"},
                        {"merger.linear_fc2", "vision.merger.down"}},
    };
  });
}

const Module& modules::deepstack() {
  return made_once([] {
    return Module{
        .name = "deepstack",
        .aside = true,
        .feeds = true,
        .build = build_deepstack,
        .settings = {{&kDeepstackLayers}},
        .read_fields = read_deepstack_fields,
        .write_fields = write_deepstack_fields,
        .megatron = {{"patch_norm.*", "deepstack.norm"},
                     {"linear_fc1.*", "deepstack.up", Split::kRows},
                     {"linear_fc2.*", "deepstack.down", Split::kColumns}},
        .extra_state = {{"patch_norm", "deepstack.norm"},
                        {"linear_fc1", "deepstack.up"},
                        {"linear_fc2", "deepstack.down"}},
    };
  });
}

}  // namespace reloom

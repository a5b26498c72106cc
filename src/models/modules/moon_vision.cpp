#include "models/modules/moon_vision.h"

#include <array>

#include "base/checked.h"
#include "base/made_once.h"
#include "models/builder.h"
#include "models/launch.h"

namespace reloom {
namespace {

constexpr MatrixTraits kBiasedMatrix{.use = Use::kMatrix, .bias = true};

void add_moon_norm(ModelBuilder& model, const std::string& name, int64_t size) {
  model.norm(name, size);
  model.tensor(name + ".bias", {size}, Use::kVector).bias = true;
}

void build_moon_layer(const Settings& s, ModelBuilder& model) {
  const int64_t hidden = s[kMoonHidden];
  add_moon_norm(model, "moon.attention.norm", hidden);
  for (const char* name : {"moon.q", "moon.k", "moon.v", "moon.out"}) {
    model.matrix(name, hidden, hidden, kBiasedMatrix);
  }
  add_moon_norm(model, "moon.mlp.norm", hidden);
  model.matrix("moon.up", s[kMoonWidth], hidden, kBiasedMatrix);
  model.matrix("moon.down", hidden, s[kMoonWidth], kBiasedMatrix);
}

void build_moon_vision(const Settings& s, ModelBuilder& model) {
  const int64_t hidden = s[kMoonHidden];
  const int64_t merged = checked_mul(s[kMergedRows] * s[kMergedColumns], hidden);
  model.enter(Tower::kVision, kNoLayer);
  model.tensor("vision.patches", {hidden, 3, s[kMoonPatch], s[kMoonPatch]}, Use::kMatrix);
  model.tensor("vision.patches.bias", {hidden}, Use::kMatrix).bias = true;
  model.tensor("vision.positions", {s[kMoonRows], s[kMoonColumns], hidden}, Use::kMatrix);
  for (int layer = 0; layer < s[kMoonLayers]; ++layer) {
    model.enter(Tower::kVision, layer);
    build_moon_layer(s, model);
  }
  model.enter(Tower::kVision, kNoLayer);
  add_moon_norm(model, "vision.final_norm", hidden);
  add_moon_norm(model, "vision.projector.norm", hidden);
  model.matrix("vision.projector.in", merged, merged, kBiasedMatrix);
  model.matrix("vision.projector.out", s[kHidden], merged, kBiasedMatrix);
}

void check_moon_vision(const Settings& s) {
  in_context("vision_config", [&] { checked_layer_count(s[kMoonLayers]); });
  if (s[kMoonHidden] % (2 * s[kMoonHeads]) != 0) {
    fail("a vision tower {} wide does not make {} heads of an even size", s[kMoonHidden],
         s[kMoonHeads]);
  }
}

constexpr std::string_view kMoonField = "vision_config";
constexpr auto kMoonSettings = std::to_array<const AnySetting*>(
    {&kMoonLayers, &kMoonHidden, &kMoonWidth, &kMoonHeads, &kMoonPatch, &kMoonRows, &kMoonColumns,
     &kMoonFrames, &kMoonActivation, &kProjectorEps});

std::string_view moon_key(const AnySetting& setting) {
  return setting.name.substr(kMoonField.size() + 1);
}

std::vector<SettingRow> moon_vision_rows() {
  std::vector<SettingRow> rows = {{&kMergedRows}, {&kMergedColumns}, {&kMoonTheta}};
  for (const AnySetting* setting : kMoonSettings) rows.push_back({setting});
  for (SettingRow& row : rows) row.traits = SettingRow::kOptional;
  return rows;
}

// Megatron-Bridge saves the release's vision config with its own.
void read_moon_fields(const Json& fields, Settings& stated) {
  const Json* tower = find_value(fields, kMoonField);
  if (tower == nullptr) return;
  stated.set(kMoonTheta, kMoonTheta.off);
  for (const AnySetting* setting : kMoonSettings)
    copy_setting(*tower, moon_key(*setting), *setting, stated);
  const Json* merged = find_value(*tower, "merge_kernel_size");
  if (merged == nullptr || !merged->is_array() || merged->size() != 2) return;
  stated.set(kMergedRows, json_as<int64_t>(merged->front(), "merge_kernel_size"));
  stated.set(kMergedColumns, json_as<int64_t>(merged->back(), "merge_kernel_size"));
}

void write_moon_fields(const Settings& s, Launch& launch) {
  Json& tower = launch.provider[kMoonField];
  for (const AnySetting* setting : kMoonSettings)
    tower[moon_key(*setting)] = as_json(s.value(*setting));
  tower["merge_kernel_size"] = {s[kMergedRows], s[kMergedColumns]};
  launch.beyond_flags.emplace_back("a vision tower");
  launch.beyond_provider = true;
  if (same_value(s[kMoonTheta], kMoonTheta.off)) return;
  launch.refusals.push_back(
      fmt::format("Megatron-Bridge's tower rotates with a base of {}, but {} is {}", kMoonTheta.off,
                  kMoonTheta.name, s[kMoonTheta]));
}

}  // namespace

Places moon_vision_names() {
  return {
      {"vision_tower.patch_embed.proj.*", "vision.patches"},
      {"vision_tower.patch_embed.pos_emb.weight", "vision.positions"},
      {"norm0.*", "moon.attention.norm"},
      {"wqkv.*", "moon.q moon.k moon.v"},
      {"wo.*", "moon.out"},
      {"norm1.*", "moon.mlp.norm"},
      {"mlp.fc0.*", "moon.up"},
      {"mlp.fc1.*", "moon.down"},
      {"vision_tower.encoder.final_layernorm.*", "vision.final_norm"},
      {"mm_projector.pre_norm.*", "vision.projector.norm"},
      {"mm_projector.proj.0.*", "vision.projector.in"},
      {"mm_projector.proj.2.*", "vision.projector.out"},
  };
}

const Module& modules::moon_vision() {
  return made_once([] {
    return Module{
        .name = "MoonViT",
        .feeds = true,
        .build = build_moon_vision,
        .check = check_moon_vision,
        .settings = moon_vision_rows(),
        .read_fields = read_moon_fields,
        .write_fields = write_moon_fields,
        .megatron = moon_vision_names(),
    };
  });
}

}  // namespace reloom

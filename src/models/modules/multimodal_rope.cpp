#include "models/modules/multimodal_rope.h"

#include <algorithm>

#include "base/error.h"
#include "base/made_once.h"
#include "models/launch.h"
#include "models/module.h"

namespace reloom {
namespace {

constexpr const char* kPositionTypeField = "position_embedding_type";

// To the RoPE module, it is the plain kind.
void respell_section_fields(Json& fields) {
  if (fields.value(kPositionTypeField, Json()) == "mrope") {
    fields[kPositionTypeField] = "rope";
    fields.erase("rope_scaling");  // Megatron-Bridge builds its table without it.
  } else {
    fields.erase(kRopeSections.name);  // A trainer of the language model alone needs none.
  }
}

void read_section_fields(const Json& fields, Settings& stated) {
  const Json* sections = find_value(fields, kRopeSections.name);
  if (sections == nullptr) return;
  stated.set(kRopeSections, read_rope_sections(*sections, kRopeSections.name));
  copy_setting(fields, kSectionsAlternate.name, kSectionsAlternate, stated);
}

void write_section_fields(const Settings& s, Launch& launch) {
  launch.fields[kPositionTypeField] = "mrope";
  launch.fields[kRopeSections.name] = parse_json(s[kRopeSections]);
  if (!s[kSectionsAlternate]) {
    launch.refusals.emplace_back(
        "mrope_interleaved is false, but Megatron-Bridge always interleaves the sections");
  }
  if (s[kRopeType] != "default") {
    launch.refusals.push_back(
        fmt::format("rope_type is {}, but Megatron-Bridge's multimodal RoPE ignores any scaling "
                    "but linear, which Reloom does not write for it",
                    s[kRopeType]));
  }
}

}  // namespace

std::string read_rope_sections(const Json& value, std::string_view key) {
  Json counts = Json::array();
  for (const Json& item : value) counts.push_back(json_as<int64_t>(item, key));
  const auto is_count = [](const Json& item) { return item >= 0; };
  if (!value.is_array() || value.size() != 3 || !std::ranges::all_of(counts, is_count)) {
    fail("'{}' should list three counts, for time, rows and columns, but is {}", key,
         json_brief(value));
  }
  return counts.dump();
}

const Module& modules::multimodal_rope() {
  return made_once([] {
    return Module{
        .name = "multimodal RoPE",
        .settings = {{.setting = &kRopeSections, .traits = SettingRow::kOptional},
                     {.setting = &kSectionsAlternate, .traits = SettingRow::kOptional}},
        .respell = respell_section_fields,
        .read_fields = read_section_fields,
        .write_fields = write_section_fields,
    };
  });
}

}  // namespace reloom

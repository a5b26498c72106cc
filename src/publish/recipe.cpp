#include "publish/recipe.h"

#include <set>

#include "base/json.h"
#include "base/text.h"
#include "containers/bytes.h"
#include "patches/patching.h"

namespace reloom {
namespace {

// Of the recipe and of all that lies beside it. See docs/clusters.md. A change to how any value is
// computed must raise it too, or old and new values would be mixed.
constexpr int64_t kFormat = 1;

std::uint32_t digest(const FolderPlan& plan) {
  std::string all;
  for (const PlannedFile& file : plan.weights) {
    std::string places = file.path + file.header;
    for (const Segment& segment : file.segments) {
      places += segment.tensor->name();
      for (const int64_t at : segment.box.origin) append_little_endian(places, at, 8);
      append_little_endian(places, segment.offset, 8);
    }
    append_little_endian(places, file.size(), 8);
    append_little_endian(all, crc32_of(places), 4);
  }
  return crc32_of(all);
}

std::string place_of(const Checkpoint* checkpoint) {
  return checkpoint == nullptr
             ? ""
             : printable(fs::weakly_canonical(fs::absolute(checkpoint->path)).string());
}

std::string listed(const std::vector<std::string>& patterns) {
  const std::set<std::string> distinct(patterns.begin(), patterns.end());
  return printable(join(std::vector(distinct.begin(), distinct.end()), "' and '"));
}

std::string changed_setting(const Json& earlier, const Json& now) {
  for (const Json* side : {&now, &earlier}) {
    for (const auto& item : side->items()) {
      const std::string was = earlier.value(item.key(), "");
      const std::string is = now.value(item.key(), "");
      if (was != is) return fmt::format("{} was '{}' and is now '{}'", item.key(), was, is);
    }
  }
  return "";
}

std::string changed_file(const Json& earlier, const Json& now) {
  std::vector<Json> odd;
  std::set_symmetric_difference(earlier.begin(), earlier.end(), now.begin(), now.end(),
                                std::back_inserter(odd));
  std::set<std::string> names;
  std::set<Json> contents;
  for (const Json& stamp : odd) {
    names.insert(stamp.at(0).get<std::string>());
    contents.insert(Json::array({stamp.at(0), stamp.at(1), stamp.at(2)}));
  }
  return fmt::format("the source has changed, in {}{}",
                     list_some(std::vector(names.begin(), names.end())),
                     2 * contents.size() == odd.size()
                         ? " (only in ctime, as after chmod or a copy that keeps times)"
                         : "");
}

}  // namespace

bool has_recipe(const Checkpoint& checkpoint) {
  return checkpoint.stamped.lock() == checkpoint.source;
}

std::string write_recipe(const Checkpoint& checkpoint, const Checkpoint* base,
                         const Checkpoint* release, const Target& target,
                         const SaveOptions& options, const FolderPlan& plan) {
  std::set<Json> files;
  for (const Checkpoint* source : {&checkpoint, base, release}) {
    if (source == nullptr) continue;
    for (const auto& [name, size, modified, changed] : source->stamps) {
      files.insert(Json::array({printable(name), size, modified, changed}));
    }
  }
  Json settings = {{"the source", place_of(&checkpoint)},
                   {"--base", place_of(base)},
                   {"--to", target.layout},
                   {"--dtype", target.dtype},
                   {"--quant", target.quant},
                   {"--layer-keys", target.layer_keys},
                   {"--max-shard-size", std::to_string(options.max_shard_size)}};
  const auto patches = checkpoint.details.find(kPatchesDetail);
  if (patches != checkpoint.details.end()) settings["--patch"] = patches->second;
  // One that is not given is not recorded, so a further option changes no recipe.
  for (const auto& [name, value] : {std::pair{"--like", place_of(release)},
                                    {"--quant-only", listed(target.quant_only)},
                                    {"--quant-except", listed(target.quant_except)}}) {
    if (!value.empty()) settings[name] = value;
  }
  return json_text({{"format", kFormat},
                    {"settings", settings},
                    {"files", files},
                    {"config", crc32_of(json_text(*checkpoint.config))},
                    {"plan", digest(plan)}});
}

std::string recipe_change(const std::string& earlier, const std::string& now) {
  if (earlier == now) return "";
  const Json after = parse_json(now);
  try {
    const Json before = parse_json(earlier);
    if (before.at("format") != kFormat) return "it is of a later version of Reloom";
    std::string setting = changed_setting(before.at("settings"), after.at("settings"));
    if (!setting.empty()) return setting;
    if (before.at("files") != after.at("files"))
      return changed_file(before.at("files"), after.at("files"));
    if (before.at("config") != after.at("config")) return "the model's config has changed";
    return before.at("plan") != after.at("plan") ? "the output's files are planned otherwise" : "";
  } catch (const std::exception&) {
    return "its record of the source and the options is damaged";
  }
}

}  // namespace reloom

#include "open/adapter_files.h"

#include <algorithm>

#include "adapters/settings.h"
#include "adapters/vocabulary.h"
#include "base/json.h"
#include "checkpoint/companions.h"
#include "checkpoint/folder.h"
#include "checkpoint/hub.h"
#include "checkpoint/inventory.h"

namespace reloom {
namespace {

constexpr const char* kStopKey = "eos_token_id";

void find_adapters(const fs::path& folder, int levels, std::vector<fs::path>& found) {
  std::error_code unreadable;
  bool holds_one = false;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, unreadable)) {
    const std::string name = entry.path().filename();
    holds_one |= is_adapter_file(name);
    if (std::error_code broken; levels > 0 && !is_hidden(name) && entry.is_directory(broken)) {
      find_adapters(entry.path(), levels - 1, found);
    }
  }
  if (holds_one) found.push_back(folder);
}

// In order of trust.
std::vector<fs::path> tokenizer_places(const fs::path& adapter) {
  const fs::path real = fs::canonical(adapter);
  const fs::path above = real.parent_path();
  std::vector<fs::path> places = {adapter};
  if (above.filename() == "weights")
    places.push_back(above.parent_path() / "tokenizer");                           // NeMo-RL
  if (real.filename() == "lora_adapter") places.push_back(above / "huggingface");  // verl
  // PEFT saves a named adapter in a subfolder of the one that a trainer saves the tokenizer in.
  if (is_present(above / "training_args.bin") || is_present(above / "adapter_config.json")) {
    places.push_back(above);
  }
  return places;
}

Json stop_token(const Companions& files) {
  for (const std::string_view name : {kTokenizerConfig, {"special_tokens_map.json"}}) {
    const Json settings = read_settings(files, name);
    if (const Json* token = find_value(settings, "eos_token")) {
      const Json* content = find_value(*token, "content");
      return content == nullptr ? *token : *content;
    }
  }
  return nullptr;
}

// transformers saves each special token as an added one.
Json id_of(const Json& token, const Companions& files) {
  const auto is_it = [&](const Json& entry) {
    const Json* content = find_value(entry, "content");
    return content != nullptr && *content == token;
  };
  for (const Json& entry : added_tokens(files)) {
    if (is_it(entry) && entry.contains("id")) return entry["id"];
  }
  const Json settings = read_settings(files, kTokenizerConfig);
  if (const Json* table = find_value(settings, "added_tokens_decoder")) {
    for (const auto& entry : table->items()) {
      if (const auto id = numbered(entry.key(), ""); id && is_it(entry.value())) return *id;
    }
  }
  return nullptr;
}

Json as_list(const Json* ids) {
  if (ids == nullptr) return Json::array();
  return ids->is_array() ? *ids : Json::array({*ids});
}

// False if it stops at all of them already.
bool add_stops(Json ids, Json& settings) {
  const Json earlier = as_list(find_value(settings, kStopKey));
  const auto lacks = [](const Json& list, const Json& id) {
    return std::find(list.begin(), list.end(), id) == list.end();
  };
  if (std::none_of(ids.begin(), ids.end(), [&](const Json& id) { return lacks(earlier, id); })) {
    return false;
  }
  for (const Json& id : earlier) {
    if (lacks(ids, id)) ids.push_back(id);
  }
  settings[kStopKey] = ids;
  return true;
}

// Trainer does this to the model in memory, and PEFT does not save it.
void stop_also_at(const Json& ids, Checkpoint& checkpoint) {
  Json config = *checkpoint.config;
  bool changed = add_stops(ids, config);
  checkpoint.config = std::make_shared<Json>(std::move(config));
  if (Json generation = read_settings(checkpoint.companions, kGenerationConfig);
      generation.is_object() && add_stops(ids, generation)) {
    const std::string name(kGenerationConfig);
    checkpoint.companions[name] = string_blob(name, json_text(generation));
    changed = true;
  }
  if (changed) {
    checkpoint.notes.push_back(
        fmt::format("generation also stops at the adapter's {} {}", kStopKey, json_brief(ids)));
  }
}

void keep_stops_of(const Companions& base, Companions& trained) {
  const std::string name(kGenerationConfig);
  const Json bases = read_settings(base, name);
  Json generation = read_settings(trained, name);
  if (add_stops(as_list(find_value(bases, kStopKey)), generation)) {
    trained[name] = string_blob(name, json_text(generation));
  }
}

void align_stops(const fs::path& adapter, const Json& bases_token, Checkpoint& checkpoint) {
  if (is_file(adapter / kConfigFile)) {
    stop_also_at(as_list(find_value(read_json_object(adapter / kConfigFile), kStopKey)),
                 checkpoint);
  }
  const Json token = stop_token(checkpoint.companions);
  if (token == bases_token) return;
  if (const Json id = id_of(token, checkpoint.companions); !id.is_null()) {
    stop_also_at(Json::array({id}), checkpoint);
  } else {
    checkpoint.notes.push_back(
        fmt::format("the adapter's eos_token {} is not one of its tokenizer's added tokens, so {} "
                    "is the base's",
                    json_brief(token), kStopKey));
  }
}

}  // namespace

void refuse_unmerged_adapter(const Checkpoint& checkpoint, const fs::path& given,
                             const fs::path& merged) {
  std::vector<fs::path> found;
  find_adapters(checkpoint.path, 3, found);
  for (const std::string& name : unfetched_files(checkpoint.path)) {
    if (is_adapter_file(name)) found.push_back(checkpoint.path / folder_part(name));
  }
  const bool is_inside = !found.empty();
  // A run's root may hold thousands of files in each of hundreds of steps.
  for (const std::string& name :
       given == checkpoint.path ? std::vector<std::string>() : list_folder(given)) {
    if (is_adapter_file(name)) found.push_back(given);
    if (is_present(given / name / "adapter_config.json")) found.push_back(given / name);
  }
  const auto is_merged = [&](const fs::path& folder) {
    std::error_code absent;
    return fs::equivalent(folder, merged, absent);
  };
  if (found.empty() || std::ranges::any_of(found, is_merged)) return;

  fs::path alone = is_inside ? "" : checkpoint.path;
  for (const std::string_view name : {kSingleWeightsFile, kIndexFile}) {
    if (is_present(checkpoint.path / name)) alone = checkpoint.path / name;
  }
  const std::string adapter = std::ranges::min(found).string();
  fail(
      "{} holds an adapter, which would be left out. To merge it, pass --lora {}. If it is merged "
      "already or not wanted, {}",
      adapter, adapter,
      alone.empty() ? "move it away" : fmt::format("give {} as the source", alone.string()));
}

void take_adapters_tokenizer(const fs::path& adapter, Checkpoint& checkpoint) {
  Companions trained;
  for (const fs::path& place : tokenizer_places(adapter)) {
    if (fs::weakly_canonical(place) == fs::weakly_canonical(checkpoint.path)) continue;
    Companions offered = take_inventory(place, {}).files;
    // Its README is about the adapter, and its licence does not replace the base's.
    std::erase_if(offered, [&](const auto& file) {
      const std::string& name = file.first;
      const bool wins = is_companion(name) || is_vocabulary(name) || name.ends_with(".py") ||
                        name.ends_with("processor_config.json");
      return !wins && (name == "README.md" || checkpoint.companions.contains(name));
    });
    for (const auto& [name, blob] : offered)
      checkpoint.inputs.push_back(fs::absolute(blob->name()));
    add_missing(std::move(offered), trained);
  }
  const int64_t vocab = count_tokens(checkpoint.model());
  if (const int64_t token = highest_added_token(trained);
      vocab > 0 && token >= vocab && token > highest_added_token(checkpoint.companions)) {
    fail(
        "the tokenizer of the adapter {} has token {}, but the embedding has only {} rows; save "
        "the adapter with save_embedding_layers=True, or give the base with its vocabulary resized",
        adapter.string(), token, vocab);
  }

  const auto holds = [&](std::string_view name) { return trained.contains(std::string(name)); };
  const bool states_stops =
      find_value(read_settings(trained, kGenerationConfig), kStopKey) != nullptr;
  if (holds(kGenerationConfig) && !states_stops) keep_stops_of(checkpoint.companions, trained);
  const bool states_tokens = holds(kTokenizerConfig) || holds("special_tokens_map.json");
  const Json bases_token = states_tokens ? stop_token(checkpoint.companions) : Json();
  if (std::ranges::any_of(trained, [](const auto& file) { return is_companion(file.first); })) {
    checkpoint.notes.push_back(fmt::format(
        "the tokenizer files of the adapter {} take the place of the base's", adapter.string()));
  }
  // transformers may let this one override the adapter's tokenizer_config.json.
  if (!stop_token(trained).is_null()) checkpoint.companions.erase("special_tokens_map.json");
  add_missing(std::move(checkpoint.companions), trained);
  checkpoint.companions = std::move(trained);
  if (!states_stops && !fs::equivalent(adapter, checkpoint.path)) {
    align_stops(adapter, states_tokens ? bases_token : stop_token(checkpoint.companions),
                checkpoint);
  }
}

}  // namespace reloom

#include "publish/overwriting.h"

#include <unistd.h>

#include <algorithm>
#include <set>

#include "base/json.h"
#include "base/text.h"
#include "checkpoint/companions.h"
#include "checkpoint/folder.h"
#include "codecs/dialects/modelopt_settings.h"
#include "publish/access.h"

namespace reloom {
namespace {

void list_files(const fs::path& folder, const std::string& prefix,
                std::vector<std::string>& files) {
  for (const std::string& name : contents_of(folder)) {
    if (is_folder(folder / name) && !fs::is_symlink(folder / name)) {
      list_files(folder / name, prefix + name + "/", files);
    } else {
      files.push_back(prefix + name);
    }
  }
}

// Null if it cannot be read.
Json read_config_if_any(const fs::path& file) {
  try {
    return read_json_object(file);
  } catch (const Error&) {
    return nullptr;
  }
}

// The checkpoint that is there.
class Earlier {
 public:
  explicit Earlier(const fs::path& folder) {
    if (is_present(folder / kTrackerFile)) {
      iteration_ = is_present(folder / "release") ? "release/" : "iter_0000000/";
      home_ = fmt::format("{}{}/", iteration_, kCarriedFolder);
    } else if (is_present(folder / kSingleWeightsFile) || is_present(folder / kIndexFile)) {
      safetensors_ = true;
      const bool carries = is_present(folder / kCarriedFolder / kConfigFile) &&
                           !read_config_if_any(folder / kConfigFile).contains("model_type");
      home_ = carries ? fmt::format("{}/", kCarriedFolder) : "";
    } else {
      home_ = fmt::format("{}/{}/", kAutomodelFolder, kAutomodelSettingsFolder);
    }
  }

  // Where its Hugging Face config and tokenizer are.
  [[nodiscard]] const std::string& home() const { return home_; }

  // Only of a starting point: a later iteration, or a second rank's file, comes from training.
  [[nodiscard]] bool has_as_weights_or_config(std::string_view name) const {
    if (name == home_ + std::string(kConfigFile)) return true;
    if (safetensors_) {
      return name == kSingleWeightsFile || name == kIndexFile || name == kConfigFile ||
             name == kModelOptFile || shard_count_of(name);
    }
    if (iteration_.empty()) {
      const std::string shard = fmt::format("{}/shard-00001-", kAutomodelFolder);
      return name == home_ + std::string(kAutomodelFileMap) ||
             (name.starts_with(shard) && shard_count_of(name.substr(shard.size())));
    }
    if (name == kTrackerFile || name == kTrainStateTrackerFile) return true;
    if (folder_part(name) != iteration_) return false;
    name = last_part(name);
    return name == kDcpIndexFile || name == kMegatronMarkerFile || name == kCommonStateFile ||
           name == kRunConfigFile || name == "train_state.pt" || name.ends_with(".distcp");
  }

 private:
  bool safetensors_ = false;
  std::string iteration_;  // Megatron's.
  std::string home_;
};

// As Earlier::home.
std::string home_of(const FolderPlan& plan) {
  std::string_view home;
  for (const auto& [name, content] : plan.small_files) {
    if (last_part(name) == kConfigFile) home = std::max(home, folder_part(name));
  }
  return std::string(home);
}

bool is_same_model(const Json& first, const Json& second) {
  const auto agree = [&](const char* key) {
    return first.value(key, Json()) == second.value(key, Json());
  };
  return first.is_object() && agree("model_type") && agree("vocab_size") && agree("hidden_size") &&
         agree("eos_token_id");
}

bool has_same(const Companions& incoming, const std::string& name, const fs::path& home) {
  const auto file = incoming.find(name);
  const auto found = File::identity_of(home / name);
  return file != incoming.end() && found && found->size == file->second->size() &&
         read_file(home / name, found->size) == file->second->read_string(0, found->size);
}

// Whether each of `incoming` that passes the test is there already.
bool changes_none(const Companions& incoming, bool (*test)(std::string_view),
                  const fs::path& home) {
  return std::ranges::all_of(incoming, [&](const auto& file) {
    return !test(file.first) || has_same(incoming, file.first, home);
  });
}

// Whether the only chat template is inside a file that the output replaces by one with none.
bool loses_template(const Companions& incoming, const fs::path& home) {
  return incoming.contains(std::string(kTokenizerConfig)) && !is_present(home / kTemplateFile) &&
         find_value(read_config_if_any(home / kTokenizerConfig), "chat_template") != nullptr &&
         chat_templates(incoming).empty();
}

// Whether an earlier file, which the output lacks, is right beside the new ones. A tokenizer's
// files only work as a set, and so do chat templates.
bool still_fits(const std::string& name, const Companions& incoming, const fs::path& home) {
  if (is_tokenizer_part(name)) return changes_none(incoming, is_tokenizer_part, home);
  if (is_chat_template(name)) return changes_none(chat_templates(incoming), is_chat_template, home);
  return is_model_file(name);
}

// A model card outlives the adapter that it describes. Nothing else is known to fit the new one.
std::map<std::string, std::string> kept_beside_adapter(const fs::path& folder,
                                                       const FolderPlan& plan) {
  std::vector<std::string> files;
  list_files(folder, "", files);
  std::map<std::string, std::string> kept;
  const bool has_adapter = std::ranges::any_of(files, is_adapter_file);
  std::erase_if(files, [&](const std::string& name) {
    if (!has_adapter) return false;
    if (plan.copies.contains(name) || (is_adapter_file(name) && folder_part(name).empty())) {
      return true;
    }
    return name == "README.md" && kept.emplace(name, name).second;
  });
  if (!files.empty()) {
    fail(
        "--overwrite deletes only an adapter and what the output replaces, but {} also holds {}; "
        "move them away or choose another destination",
        folder.string(), list_some(files));
  }
  return kept;
}

void link_or_copy(const fs::path& from, const fs::path& to, bool flush) {
  fs::create_directories(to.parent_path());
  if (::link(from.c_str(), to.c_str()) == 0) return;
  fs::copy(from, to, fs::copy_options::copy_symlinks);
  copy_access(from, to);
  if (flush) File::open(to).flush();
}

}  // namespace

std::vector<std::string> contents_of(const fs::path& folder) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [](const std::string& name) {
    return name == "lost+found" || name.starts_with(kStagingPrefix);
  });
  return names;
}

bool holds_tokenizer(const fs::path& folder) {
  return std::ranges::any_of(list_folder(folder / Earlier(folder).home()), is_vocabulary);
}

std::map<std::string, std::string> files_to_keep(const fs::path& folder, const FolderPlan& plan) {
  if (std::ranges::any_of(plan.weights, is_adapter_file, &PlannedFile::path)) {
    return kept_beside_adapter(folder, plan);
  }
  const Earlier earlier(folder);
  const std::string home = home_of(plan);
  Companions incoming;
  for (const auto& [name, blob] : plan.copies) incoming[name.substr(home.size())] = blob;
  std::vector<std::string> files;
  list_files(folder, "", files);
  const bool has_checkpoint = std::erase_if(files, [&](const std::string& name) {
                                return earlier.has_as_weights_or_config(name);
                              }) > 0;
  if (files.empty()) return {};
  const bool same_model = is_same_model(read_config_if_any(folder / earlier.home() / kConfigFile),
                                        parse_json(plan.small_files.at(home + "config.json")));

  std::map<std::string, std::string> kept;
  std::vector<std::string> in_the_way;
  for (const std::string& path : files) {
    const bool at_home = path.starts_with(earlier.home());
    const std::string name = at_home ? path.substr(earlier.home().size()) : path;
    const fs::path its_home = at_home ? folder / earlier.home() : folder;
    const bool is_inlined =
        is_chat_template(name) && has_same(chat_templates(incoming), name, its_home);
    const bool replaced =
        plan.copies.contains(path) || (at_home && (incoming.contains(name) || is_inlined));
    if (has_checkpoint && replaced) continue;
    const std::string place = name == path ? path : home + name;
    if (same_model && still_fits(name, incoming, its_home) &&
        (place == path || !fs::is_symlink(folder / path))) {
      kept[path] = place;
    } else {
      in_the_way.push_back(path);
    }
  }
  if (loses_template(incoming, folder / earlier.home())) {
    in_the_way.push_back(fmt::format("a chat template in {}{}", earlier.home(), kTokenizerConfig));
  }
  if (!in_the_way.empty()) {
    fail(
        "--overwrite deletes only weights and what the output replaces, but {} also holds {}, "
        "which may not belong with the new model; move them away or choose another destination",
        folder.string(), list_some(in_the_way));
  }
  return kept;
}

void inherit_from(const fs::path& folder, const FolderPlan& plan, const fs::path& output,
                  bool flush) {
  const auto kept = files_to_keep(folder, plan);
  const Earlier earlier(folder);
  const std::string home = home_of(plan);
  std::vector<std::string> files;
  list_files(folder, "", files);
  const auto weights = std::ranges::find_if(files, [&](const std::string& name) {
    return earlier.has_as_weights_or_config(name) &&
           (name.ends_with(".safetensors") || name.ends_with(".distcp"));
  });
  std::set<std::string> new_weights;
  for (const PlannedFile& file : plan.weights) new_weights.insert(file.path);

  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(output)) {
    const std::string path = entry.path().lexically_relative(output);
    fs::path replaced = folder / path;
    if (!is_present(replaced) && new_weights.contains(path) && weights != files.end()) {
      replaced = folder / *weights;
    } else if (!is_present(replaced) && path.starts_with(home)) {
      replaced = folder / earlier.home() / path.substr(home.size());
    }
    copy_access(replaced, entry.path());
  }
  for (const auto& [path, place] : kept) link_or_copy(folder / path, output / place, flush);
}

}  // namespace reloom

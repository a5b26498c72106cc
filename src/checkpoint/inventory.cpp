#include "checkpoint/inventory.h"

#include <unistd.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "base/text.h"
#include "checkpoint/custom_code.h"
#include "checkpoint/file_kinds.h"
#include "checkpoint/folder.h"
#include "checkpoint/hub.h"
#include "containers/patch_mark.h"
#include "containers/safetensors.h"

namespace reloom {
namespace {

using Names = std::set<std::string>;

// A folder with more is someone's workplace, and no model.
constexpr size_t kMostFiles = 10'000;

constexpr std::string_view kOfRun = "only known model files travel from a run's folder";
constexpr std::string_view kOfOtherFolder =
    "only known model files travel from a folder that is not one model's";
constexpr std::string_view kHidden = "hidden";
constexpr std::string_view kOtherWeights = "other weights";
constexpr std::string_view kCredential = "named like credentials";
constexpr std::string_view kEncoding = "about the source's encoding";
constexpr std::string_view kNotFetched = "not downloaded; `hf download` fetches them";
constexpr std::string_view kUnreadable = "unreadable, or Git LFS pointers";
constexpr std::string_view kLeadsOut = "links that lead out of the folder";

bool is_own(std::string_view name) {
  // Automodel's maps give each tensor's file and dtype in that save alone.
  const bool automodel_map = name == kAutomodelFileMap || name == "fqn_to_dtype_mapping.json";
  return name == kConfigFile || name == kIndexFile || automodel_map ||
         (folder_part(name).empty() && name.ends_with(".safetensors"));
}

// Of a distributed checkpoint, which its opener accounts for.
bool is_record_or_index(std::string_view name) {
  return name == kDcpIndexFile || name == kMegatronMarkerFile || name == kCommonStateFile ||
         (folder_part(name).empty() && name.ends_with(".distcp"));
}

// Files are copied as they are, so a link could smuggle any of the user's into the output. One is
// followed within the folder, into a store of blobs, or to its namesake in another model's folder.
// The namesake of `code` or of a known file may be anywhere.
bool may_follow(const fs::path& folder, const std::string& name, const fs::path& target,
                bool code = false) {
  if (is_hub_blob(target) || target.string().find("/.git/annex/objects/") != std::string::npos) {
    return true;
  }
  if (const fs::path top = fs::canonical(folder); lies_within(target, top)) {
    const std::string inner = target.lexically_relative(top);
    return !is_hidden(inner) && !is_credential(inner);
  }
  if (code || is_model_file(name) || name + "/" == kTemplatesFolder) {
    if (target.filename() == last_part(name)) return true;
  }
  const std::string& path = target.native();
  return path.ends_with("/" + name) &&
         is_file(path.substr(0, path.size() - name.size()) + std::string(kConfigFile));
}

// Adds the files in one subfolder, and returns its subfolders.
std::vector<std::string> list_level(const fs::path& folder, const std::string& prefix,
                                    Names& names) {
  std::vector<std::string> subfolders;
  std::error_code error;
  for (fs::directory_iterator entry(folder / prefix, error), end; !error && entry != end;
       entry.increment(error)) {
    std::string name = prefix + entry->path().filename().string();
    if (std::error_code broken; entry->is_directory(broken)) {
      subfolders.push_back(name + "/");
    } else {
      names.insert(std::move(name));
    }
  }
  if (error && !prefix.empty()) names.insert(prefix);
  return subfolders;
}

// Never by a link within the folder, which could loop and leads to nothing new.
bool may_enter(const fs::path& folder, std::string name) {
  if (is_hidden(name) || is_sign_of_run(name)) return false;
  name.pop_back();
  if (!fs::is_symlink(folder / name)) return true;
  const fs::path target = fs::canonical(folder / name);
  return !lies_within(target, fs::canonical(folder)) && may_follow(folder, name, target);
}

// Whether Reloom or a trainer fills this folder with a model's files, or it holds weights.
bool is_a_models(const fs::path& folder, const Names& names) {
  const fs::path last = folder.filename();
  return last == kCarriedFolder || last == kAutomodelSettingsFolder || is_hub_snapshot(folder) ||
         std::ranges::any_of(names, [](const std::string& name) {
           return folder_part(name).empty() && is_named_as_copy(name);
         });
}

// Why only known kinds of file travel. Empty if all do.
std::string_view restriction(const Names& names) {
  if (std::ranges::any_of(names, is_sign_of_run)) return kOfRun;
  return names.size() > kMostFiles ? kOfOtherFolder : "";
}

struct Listing {
  Names names;
  std::string_view restriction;
};

Listing list_tree(const fs::path& folder) {
  Listing listing;
  Names& names = listing.names;
  const std::vector<std::string> top = list_level(folder, "", names);
  const fs::path real = fs::canonical(folder);
  Names visible = names;
  visible.insert(top.begin(), top.end());
  listing.restriction = parse_step(real.filename().string()) ? kOfRun : restriction(visible);
  if (listing.restriction.empty() && !is_a_models(real, names)) {
    listing.restriction = kOfOtherFolder;
  }
  for (std::deque<std::string> waiting(top.begin(), top.end()); !waiting.empty();
       waiting.pop_front()) {
    const std::string& subfolder = waiting.front();
    const bool wanted = listing.restriction.empty() && names.size() <= kMostFiles;
    if ((wanted || subfolder == kTemplatesFolder) && may_enter(folder, subfolder)) {
      const std::vector<std::string> below = list_level(folder, subfolder, names);
      waiting.insert(waiting.end(), below.begin(), below.end());
    } else {
      names.insert(subfolder);
    }
  }
  for (std::string& name : unfetched_files(folder)) {
    if (!is_hidden(name)) names.insert(std::move(name));
  }
  if (listing.restriction.empty()) listing.restriction = restriction(names);
  return listing;
}

// The other copies of the weights, and adapters.
class OtherWeights {
 public:
  OtherWeights(const Names& names, const std::function<bool(const std::string&)>& is_copy) {
    for (const std::string& name : names) {
      const std::string folder(folder_part(name));
      if (folder.empty()) continue;
      const auto has = [&](std::string_view file) {
        return names.contains(folder + std::string(file));
      };
      if (is_adapter_file(name) || last_part(name) == kTrackerFile) {
        whole_.insert(folder);
      } else if (is_weights_file(name) && !partly_.contains(folder) && is_copy(name)) {
        partly_.insert(folder);
        if (has(kConfigFile) || has("params.json")) whole_.insert(folder);
      }
    }
    for (const char* folder : {"original/", "metal/", "onnx/", "openvino/", "coreml/", "gguf/"}) {
      const auto below = partly_.lower_bound(folder);
      if (below != partly_.end() && below->starts_with(folder)) whole_.insert(folder);
    }
  }

  [[nodiscard]] bool include(const std::string& name) const {
    const std::string folder(folder_part(name));
    if (folder.empty()) return is_named_as_copy(name) || is_adapter_file(name);
    if (partly_.contains(folder) && (is_weights_file(name) || is_named_as_copy(name))) return true;
    for (size_t end = name.find('/'); end != std::string::npos; end = name.find('/', end + 1)) {
      if (whole_.contains(name.substr(0, end + 1))) return true;
    }
    return false;
  }

 private:
  Names whole_;   // Subfolders that are a checkpoint.
  Names partly_;  // Subfolders whose weights are.
};

// A head or a projection is often a model.safetensors too, in a folder of its own.
bool is_copy_in(const fs::path& folder, const std::string& name) {
  if (!name.ends_with(".safetensors")) return is_named_as_copy(name);
  if (is_named_as_copy(name) && name.find("-of-") != std::string::npos) return true;
  try {
    const FileStamps unrecorded;
    return is_whole_model(read_safetensors(open_blob(folder / name)).tensors);
  } catch (const Error&) {
    return is_named_as_copy(name);
  }
}

// Empty if the name is no reason to stay.
std::string_view reason_to_stay(const std::string& name, const OtherWeights& others) {
  if (others.include(name)) return kOtherWeights;
  if (is_hidden(name)) return kHidden;
  if (is_credential(name)) return kCredential;
  return describes_encoding(name) ? kEncoding : "";
}

// Adds the file, or tells why it cannot. The model is of no use without a companion.
std::string_view add_file(const fs::path& folder, const std::string& name, bool code,
                          Companions& files) {
  const fs::path path = folder / name;
  if (!is_present(path)) return kNotFetched;
  const bool vital = is_companion(name);
  std::error_code error;
  const fs::path target = fs::canonical(path, error);
  if (error && vital) fail("cannot open {}: {}", path.string(), error.message());
  if (error) return kUnreadable;
  if (name.ends_with('/')) return ::access(path.c_str(), R_OK) == 0 ? kLeadsOut : kUnreadable;
  if (!may_follow(folder, name, target, code)) {
    if (!vital && !code && !is_vocabulary(name)) return kLeadsOut;
    fail("{} is a link that leads out of the checkpoint, to {}; replace it with a copy",
         path.string(), target.string());
  }
  // The rest are not in a conversion's recipe, so editing a README wastes no finished work.
  std::optional<FileStamps> unrecorded;
  if (!vital) unrecorded.emplace();
  if (!vital && (!is_file(path) || ::access(path.c_str(), R_OK) != 0 || is_lfs_pointer(path))) {
    return kUnreadable;
  }
  BlobPtr blob = open_blob(path);
  if (!vital && begins_as_patch(*blob)) return kOtherWeights;
  files[name] = std::move(blob);
  return "";
}

// The outermost subfolder from which nothing travels, or else the name itself.
std::string shortened(const std::string& name, const Companions& files) {
  for (size_t end = name.find('/'); end != std::string::npos; end = name.find('/', end + 1)) {
    std::string folder = name.substr(0, end + 1);
    const auto next = files.lower_bound(folder);
    if (next == files.end() || !next->first.starts_with(folder)) return folder;
  }
  return name;
}

}  // namespace

Inventory take_inventory(const fs::path& folder, std::span<const fs::path> elsewhere,
                         bool keeps_encoding) {
  if (!is_folder(folder)) return {};
  auto [names, restricted] = list_tree(folder);
  const Names code = files_of_custom_code(folder, names);
  names.insert(code.begin(), code.end());
  const OtherWeights others(names, [&](const auto& name) { return is_copy_in(folder, name); });
  const fs::path top = fs::absolute(folder).lexically_normal();
  const Names taken(elsewhere.begin(), elsewhere.end());
  const auto is_elsewhere = [&](const std::string& name) {
    if ((is_weights_file(name) || is_named_as_copy(name)) && taken.contains(top / name))
      return true;
    return !folder_part(name).empty() && std::ranges::any_of(elsewhere, [&](const fs::path& path) {
      // A subfolder that the weights were read from.
      if (is_weights_file(path.native()) && path.parent_path() / "" == top / name) return true;
      return path.native().size() > top.native().size() && lies_within(top / name, path);
    });
  };

  const bool is_distributed = names.contains(std::string(kDcpIndexFile)) &&
                              !names.contains(std::string(kIndexFile)) &&
                              !names.contains(std::string(kSingleWeightsFile));

  Inventory inventory;
  std::map<std::string_view, Names> staying;
  for (const std::string& name : names) {
    if (is_own(name) || name.starts_with(kStagingPrefix) || is_elsewhere(name)) continue;
    if (is_distributed && is_record_or_index(name)) continue;
    std::string_view reason = reason_to_stay(name, others);
    if (reason.empty() && !is_model_file(name) && !code.contains(name)) reason = restricted;
    if (keeps_encoding && describes_encoding(name)) reason = "";
    if (reason.empty()) reason = add_file(folder, name, code.contains(name), inventory.files);
    if (!reason.empty()) staying[reason].insert(name);
  }
  for (const auto& [reason, files] : staying) {
    Names shown;
    for (const std::string& name : files) shown.insert(shortened(name, inventory.files));
    inventory.left_behind.push_back(
        describe_left_behind(folder, std::vector(shown.begin(), shown.end()), reason));
  }
  return inventory;
}

std::vector<std::string> files_to_fetch(const std::vector<std::string>& names, bool weights) {
  const Names all(names.begin(), names.end());
  const OtherWeights others(all, [](const auto& name) { return is_named_as_copy(name); });
  const bool restricted = !restriction(all).empty();
  const bool has_code = std::ranges::any_of(all, is_custom_code);
  std::vector<std::string> wanted;
  for (const std::string& name : all) {
    if (weights && last_part(name) == "adapter_config.json" && !is_hidden(name)) {
      wanted.push_back(name);
    }
    // A carried model needs these.
    if (weights && describes_encoding(name)) wanted.push_back(name);
    if (!reason_to_stay(name, others).empty() || is_sign_of_run(name)) continue;
    const bool plain = !restricted || is_model_file(name) || (has_code && name.ends_with(".py"));
    if (is_own(name) ? weights && name.ends_with(".safetensors") : plain) wanted.push_back(name);
  }
  return wanted;
}

bool is_whole_model(const Container& tensors) {
  const auto has = [&](std::string_view prefix) {
    const auto next = tensors.lower_bound(prefix);
    return next != tensors.end() && next->first.starts_with(prefix);
  };
  return (has("model.embed_tokens.") && has("model.layers.0.")) ||
         ((has("embed") || has("tok_embed")) &&
          (has("layers.0.") || has("block.0.") || has("blocks.0.")));
}

std::string describe_left_behind(const fs::path& folder, std::span<const std::string> names,
                                 std::string_view reason) {
  constexpr size_t kShown = 40;
  const std::string more =
      names.size() > kShown ? fmt::format(" and {} more", names.size() - kShown) : "";
  return printable(fmt::format("{}{} in {} ({})",
                               join(names.first(std::min(kShown, names.size())), ", "), more,
                               folder.string(), reason));
}

}  // namespace reloom

#include "open/unindexed.h"

#include <algorithm>
#include <set>

#include "base/checked.h"
#include "base/text.h"
#include "checkpoint/file_kinds.h"
#include "checkpoint/folder.h"
#include "checkpoint/hub.h"
#include "checkpoint/inventory.h"
#include "containers/safetensors.h"
#include "layouts/mtp.h"
#include "open/opening.h"

namespace reloom {
namespace {

Container read_unrecorded(const fs::path& path) {
  const FileStamps unrecorded;
  return read_safetensors(open_blob(path)).tensors;
}

bool have_same_bytes(const ContainerTensor& first, const ContainerTensor& second) {
  if (first.dtype != second.dtype || first.shape != second.shape) return false;
  const FileStamps unrecorded;
  const Chunk& a = first.chunks.front();
  const Chunk& b = second.chunks.front();
  for (int64_t at = 0; at < a.length; at += kMiB) {
    const int64_t length = std::min(kMiB, a.length - at);
    if (a.blob->read_string(a.offset + at, length) != b.blob->read_string(b.offset + at, length)) {
      return false;
    }
  }
  return true;
}

bool is_parameter(std::string_view name) {
  return name.starts_with("model.") || name.starts_with("mtp.") || name.ends_with("weight") ||
         name.ends_with("bias") || name.find("lora_") != std::string_view::npos;
}

class Judge {
 public:
  Judge(const Settings& settings, const Container& model) : settings_(settings), model_(model) {}

  [[nodiscard]] int64_t count_known(const Container& tensors) const {
    return std::ranges::count_if(tensors, [&](const auto& t) { return model_.contains(t.first); });
  }

  // Whether they are multi-token prediction layers that the model lacks, and nothing else.
  [[nodiscard]] bool are_mtp(const Container& tensors) const {
    return can_have_mtp(settings_) && !tensors.empty() &&
           std::ranges::all_of(tensors, [&](const auto& tensor) {
             return is_mtp_name(settings_, tensor.first) && !model_.contains(tensor.first);
           });
  }

  // A whole model is another copy. Of a part, nothing tells whether it is older or newer.
  [[nodiscard]] bool are_dispensable(const Container& tensors) const {
    const bool whole = settings_.family == nullptr ? count_known(tensors) == std::ssize(model_)
                                                   : is_whole_model(tensors);
    return whole || std::ranges::all_of(tensors, [&](const auto& tensor) {
             const auto own = model_.find(tensor.first);
             return own == model_.end() ? !may_be_weight(tensor.first)
                                        : have_same_bytes(tensor.second, own->second);
           });
  }

 private:
  // A carried model's weights may have any name, but not that of a bare recording, like "logits".
  [[nodiscard]] bool may_be_weight(std::string_view name) const {
    return is_parameter(name) ||
           (settings_.family == nullptr && name.find('.') != std::string_view::npos);
  }

  const Settings& settings_;
  const Container& model_;
};

// The safetensors at the top, and in subfolders that are no checkpoints of their own.
std::vector<std::string> list_safetensors(const fs::path& folder) {
  std::vector<std::string> names;
  for (const std::string& name : list_folder(folder)) {
    if (is_hidden(name) || is_adapter_file(name)) continue;
    if (name.ends_with(".safetensors")) {
      names.push_back(name);
    } else if (!is_sign_of_run(name) && is_folder(folder / name) &&
               !is_present(folder / name / kConfigFile)) {
      std::error_code unreadable;
      for (const auto& entry : fs::directory_iterator(folder / name, unreadable)) {
        const fs::path file = entry.path().filename();
        if (file.extension() == ".safetensors") names.push_back(name / file);
      }
    }
  }
  std::ranges::sort(names);
  return names;
}

// Empty if it cannot be read.
Container read_leniently(const fs::path& path) {
  try {
    return read_unrecorded(path);
  } catch (const Error&) {
    return {};
  }
}

// The series that are other saves of the model. A name alone could hide a head or a layer.
std::set<std::string> find_copies(const fs::path& folder, std::span<const std::string> names,
                                  const Judge& judge) {
  std::set<std::string> copies;
  for (const std::string& name : names) {
    const std::string series = series_of(name);
    if (!is_named_as_copy(name) || copies.contains(series)) continue;
    const Container tensors = read_leniently(folder / name);
    if (tensors.empty() || name.starts_with("consolidated") || is_whole_model(tensors) ||
        (series != name && judge.count_known(tensors) > 0)) {
      copies.insert(series);
    }
  }
  return copies;
}

[[noreturn]] void fail_unindexed(const fs::path& folder, const std::string& name,
                                 std::string_view what) {
  const fs::path read = folder / (has_current_index(folder) ? kIndexFile : kSingleWeightsFile);
  fail("{} is not among the model's files, but {}. To leave it out, give {} as the source",
       (folder / name).string(), what, read.string());
}

}  // namespace

std::string series_of(const std::string& name) {
  const size_t of = name.find("-of-");
  if (of == std::string::npos || of == 0) return name;
  return name.substr(0, name.find_last_not_of("0123456789", of - 1) + 1) + name.substr(of);
}

void add_unindexed_weights(const Settings& settings, UnindexedChoice choice, Container& container,
                           Checkpoint& checkpoint) {
  const fs::path& folder = checkpoint.path;
  std::set<const Blob*> blobs;
  for (const auto& [name, tensor] : container) blobs.insert(tensor.chunks.front().blob.get());
  std::set<fs::path> read;
  for (const Blob* blob : blobs) read.insert(blob->name());
  std::vector<std::string> names = list_safetensors(folder);
  std::erase_if(names, [&](const std::string& name) { return read.contains(folder / name); });

  const Judge judge(settings, container);
  std::set<std::string> copies = find_copies(folder, names, judge);
  for (const fs::path& file : read) copies.erase(series_of(file.filename()));

  std::vector<fs::path> mtp;
  std::vector<std::string> left;
  for (const std::string& name : names) {
    const bool at_top = folder_part(name).empty();
    const bool is_copy = at_top && copies.contains(series_of(name));
    // One in a subfolder travels as it is, unless it completes the model.
    const bool may_stay = choice.leaves_rest || is_copy || is_sign_of_run(name) || !at_top;
    const Container tensors = (may_stay ? read_leniently : read_unrecorded)(folder / name);
    const bool is_mtp = !is_copy && judge.are_mtp(tensors);
    if (is_mtp && choice.takes_mtp) {
      mtp.push_back(folder / name);
    } else if (is_mtp && !choice.leaves_rest) {
      fail_unindexed(folder, name,
                     fmt::format("holds multi-token prediction. To take it in, pass --config {}",
                                 folder.string()));
    } else if (!may_stay && !judge.are_dispensable(tensors)) {
      fail_unindexed(
          folder, name,
          fmt::format("holds weights, such as {}. If they are the model's, name them in {}",
                      tensors.begin()->first, kIndexFile));
    } else if (at_top) {
      left.push_back(name);
    }
  }
  for (const std::string& name : files_to_fetch(unfetched_files(folder), true)) {
    if (choice.leaves_rest || !folder_part(name).empty() || !name.ends_with(".safetensors"))
      continue;
    fail_unindexed(folder, name, "may hold weights. To see, fetch it with `hf download`");
  }

  container.merge(read_safetensors_files(mtp));
  for (const fs::path& file : mtp) {
    read.insert(file);
    checkpoint.notes.push_back(
        printable(fmt::format("took multi-token prediction from {}", file.string())));
  }
  for (const fs::path& file : read) checkpoint.inputs.push_back(fs::absolute(file));
  if (!left.empty()) {
    checkpoint.left_behind.push_back(describe_left_behind(folder, left, "other tensors"));
  }
}

}  // namespace reloom

#include "containers/torch_search.h"

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/text.h"
#include "containers/torch_shards.h"

namespace reloom {
namespace {

using pickle::Kind;
using pickle::Value;

constexpr int kDeepestStateDict = 8;
constexpr size_t kMostStateDicts = 16;
constexpr size_t kLongestKeyShown = 64;

// Also the kinds that cannot be read, which must be refused and not passed over.
bool is_any_tensor(const Value& value) {
  if (value.kind != Kind::kInstance || value.instance->callable.kind != Kind::kGlobal) return false;
  return value.instance->callable.name().starts_with("_rebuild_");
}

// A module's names have a dot, unless it is a lone layer such as a head, and those in a scheduler's
// or a generator's state have none. Scores are scalars, which Lightning keeps under files' names.
bool is_modules_tensor(const DictEntry& entry) {
  if (entry.key.kind != Kind::kText || !is_any_tensor(entry.value)) return false;
  const std::string_view name = entry.key.as_text().substr(0, kLongestTensorName);
  if (name != "weight" && name.find('.') == std::string_view::npos) return false;
  if (!is_torch_tensor(entry.value)) return true;
  const auto has_axes = [&] { return !torch_view(entry.value).shape.empty(); };
  return in_context("tensor " + tensor_name(entry.key), has_axes);
}

bool is_pickled_module(const Value& value) {
  if (value.kind != Kind::kInstance || value.instance->state.kind != Kind::kDict) return false;
  const auto state = value.instance->state.entries();
  // A module sets these before any attribute of its own.
  return std::ranges::any_of(state.first(std::min<size_t>(state.size(), 64)), [](const Value& key) {
    return key.kind == Kind::kText && key.as_text() == "_parameters";
  });
}

// Dicts and lists may be shared, or hold themselves, so each is entered once.
class StateDictSearch {
 public:
  std::vector<std::string> places;
  Value dict;

  void enter(const Value& value, const std::string& place, int depth) {
    if (is_pickled_module(value)) {
      fail(
          "it holds a pickled module, {}, and Reloom runs no code to rebuild one. Save "
          "model.state_dict() instead",
          value.describe());
    }
    if (depth == kDeepestStateDict || places.size() == kMostStateDicts) return;
    if (is_dict(value)) {
      const void* identity =
          value.kind == Kind::kDict ? static_cast<const void*>(value.sequence) : value.instance;
      if (entered_.insert(identity).second) enter_dict(value, place, depth);
    } else if (value.kind == Kind::kList || value.kind == Kind::kTuple) {
      if (!entered_.insert(value.items().data()).second) return;
      for (size_t index = 0; index < value.items().size(); ++index) {
        enter_inner(value.items()[index], place, std::to_string(index), depth);
      }
    }
  }

 private:
  void enter_dict(const Value& value, const std::string& place, int depth) {
    const std::vector<DictEntry> entries = dict_entries(value);
    count(entries.size());
    if (std::ranges::any_of(entries, is_modules_tensor)) {
      places.push_back(place);
      dict = value;
    }
    for (const auto& [key, inner] : entries) {
      const std::string_view name = key.kind == Kind::kText ? key.as_text() : "?";
      const bool is_optimizer = name == "opt" || name.starts_with("optim");
      if (is_optimizer || is_extra_state(name)) continue;
      enter_inner(inner, place, name.substr(0, kLongestKeyShown), depth);
    }
  }

  void enter_inner(const Value& value, const std::string& place, std::string_view key, int depth) {
    if (value.kind < Kind::kTuple || is_any_tensor(value)) return;
    enter(value, fmt::format("{}{}{}", place, place.empty() ? "" : ".", key), depth + 1);
  }

  // Many OrderedDicts may be made from one list of pairs.
  void count(size_t entries) {
    constexpr size_t kMostEntries = size_t{1} << 24;
    entries_ += entries;
    if (entries_ > kMostEntries)
      fail("its dicts have more entries than the limit of {}", kMostEntries);
  }

  std::unordered_set<const void*> entered_;
  size_t entries_ = 0;
};

ContainerTensor whole_tensor(const TorchFile& file, const Value& value) {
  ContainerTensor tensor = torch_shard(file, value).tensor;
  const bool whole = tensor.chunks.size() == 1 && tensor.chunks[0].box.shape == tensor.shape;
  if (!whole) fail("this is one rank's part of it; save the model with its weights gathered");
  return tensor;
}

}  // namespace

FoundStateDict find_state_dict(const BlobPtr& blob) {
  return in_context(blob->name(), [&] {
    const TorchFile file(blob);
    StateDictSearch search;
    search.enter(file.root(), "", 0);
    if (search.places.empty()) fail("it holds no model's state dict");
    if (search.places.size() > 1) {
      fail("it holds several models, under '{}'; save the one you want alone",
           join(search.places, "', '"));
    }
    FoundStateDict found{{}, search.places.front()};
    if (!found.place.empty() && is_dict(file.root())) {
      found.others = std::ssize(dict_entries(file.root())) - 1;
    }
    for (const DictEntry& entry : dict_entries(search.dict)) {
      std::string name = tensor_name(entry.key);
      const bool is_modules = name.find('.') != std::string::npos;
      if (is_extra_state(name) || (!is_modules && !is_any_tensor(entry.value))) {
        ++found.others;
        continue;
      }
      ContainerTensor tensor =
          in_context("tensor " + name, [&] { return whole_tensor(file, entry.value); });
      found.tensors.insert_or_assign(std::move(name), std::move(tensor));
      check_tensor_count(found.tensors.size());
    }
    return found;
  });
}

}  // namespace reloom

#include "checkpoint/calibration.h"

#include <optional>
#include <set>
#include <tuple>

#include "base/json.h"
#include "codecs/registry.h"
#include "layouts/carried.h"
#include "models/carried.h"
#include "models/tensor_names.h"

namespace reloom {
namespace {

// What each of the source's modules is called in the output. Nothing, if that leaves it out.
using ModuleNames = std::map<std::string_view, std::optional<std::string_view>>;

std::string count_scales(const Checkpoint& checkpoint) {
  const size_t count = checkpoint.calibration.size();
  return fmt::format("{} scale{} of activations or the KV cache", count, count == 1 ? "" : "s");
}

auto start_of(const StoredTensor& tensor) {
  const Piece& first = tensor.pieces.front();
  return std::tuple(first.parameter, first.region[kExpert].begin, tensor.replica);
}

ModuleNames name_modules(const Source& source, const Layout& layout) {
  std::map<std::tuple<size_t, int64_t, bool>, const StoredTensor*> written;
  for (const StoredTensor& tensor : layout) written.emplace(start_of(tensor), &tensor);
  const bool without_mtp = omits_mtp(source.model(), layout);
  ModuleNames names;
  for (const StoredTensor& tensor : source.layout()) {
    const size_t first = tensor.pieces.front().parameter;
    if (first == Piece::kPadding) continue;
    const std::string_view module = parent_of(tensor.name);
    if (without_mtp && source.model()[first].is_mtp()) {
      names.emplace(module, std::nullopt);
      names.emplace(parent_of(module), std::nullopt);
      continue;
    }
    const auto twin = written.find(start_of(tensor));
    if (twin == written.end() || twin->second->pieces != tensor.pieces) {
      if (!tensor.codec) continue;
      fail(
          "tensor {} is joined or parted in this layout, so its calibrated scales have no place; "
          "name an encoding with --quant to leave them behind, or give --quant none",
          tensor.name);
    }
    // The KV cache's scales lie in the module that holds the projections.
    names[module] = parent_of(twin->second->name);
    names.emplace(parent_of(module), parent_of(parent_of(twin->second->name)));
  }
  return names;
}

// By the innermost module that is known.
std::optional<std::string> renamed(const std::string& name, const ModuleNames& modules) {
  for (std::string_view module = parent_of(name); !module.empty(); module = parent_of(module)) {
    const auto found = modules.find(module);
    if (found == modules.end()) continue;
    const std::optional<std::string_view>& now = found->second;
    return now ? std::optional(std::string(*now) + name.substr(module.size())) : std::nullopt;
  }
  return name;
}

}  // namespace

void take_calibration(std::span<const CodecPtr> declared, Container& container,
                      Checkpoint& checkpoint) {
  std::set<const Dialect*> asked;
  for (const CodecPtr& codec : declared) {
    const Dialect& dialect = dialect_of(*codec);
    if (!asked.insert(&dialect).second) continue;
    for (auto next = container.begin(); next != container.end();) {
      const auto entry = next++;
      if (!dialect.is_calibration(entry->first)) continue;
      checkpoint.calibration.insert(container.extract(entry));
    }
  }
  if (checkpoint.calibration.empty()) return;
  checkpoint.details["calibration"] = count_scales(checkpoint);
  std::set<const Blob*> blobs;
  for (const auto& [name, tensor] : checkpoint.calibration) {
    for (const Chunk& chunk : tensor.chunks) {
      if (blobs.insert(chunk.blob.get()).second) {
        checkpoint.inputs.push_back(fs::absolute(chunk.blob->name()));
      }
    }
  }
}

std::shared_ptr<const Source> calibration_source(const Checkpoint& checkpoint) {
  std::vector<CarriedTensor> tensors;
  for (const auto& [name, tensor] : checkpoint.calibration) tensors.push_back({name, tensor.shape});
  const auto model = carried_model(Json::object(), std::move(tensors));
  return std::make_shared<Source>(model, carried_layout(*model), checkpoint.calibration);
}

Container kept_calibration(const Checkpoint& checkpoint, const Layout& layout) {
  if (checkpoint.calibration.empty()) return {};
  // A merged or a mended source has names of its own.
  const auto opened = checkpoint.unmerged ? checkpoint.unmerged : checkpoint.stamped.lock();
  const ModuleNames modules = name_modules(opened ? *opened : *checkpoint.source, layout);
  Container kept;
  for (const auto& [name, tensor] : checkpoint.calibration) {
    const std::optional<std::string> now = renamed(name, modules);
    if (now && !kept.emplace(*now, tensor).second) {
      fail("tensor {} is a second scale for {}; remove the stale one", name, *now);
    }
  }
  return kept;
}

std::string lost_calibration_note(const Checkpoint& checkpoint) {
  return fmt::format("left behind: {}, which belong to the source's quantization",
                     count_scales(checkpoint));
}

}  // namespace reloom

#include "open/gptq_folders.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.h"
#include "checkpoint/folder.h"
#include "codecs/registry.h"
#include "models/carried.h"
#include "models/tensor_names.h"

namespace reloom {

std::optional<fs::path> gptq_weights_file(const fs::path& folder) {
  const fs::path settings = folder / "quantize_config.json";
  if (!is_present(settings)) return std::nullopt;
  const Json values = read_json_object(settings);
  const Json* base = find_value(values, "model_file_base_name");
  std::vector<fs::path> found;
  for (const std::string& name : list_folder(folder)) {
    if (base != nullptr && base->is_string() && name == base->get<std::string>() + ".safetensors") {
      return folder / name;
    }
    if (name.starts_with("gptq_model-") && name.ends_with(".safetensors")) {
      found.push_back(folder / name);
    }
  }
  return found.size() == 1 ? std::optional(found.front()) : std::nullopt;
}

void take_gptq_settings(const fs::path& folder, const Container& container, Json& config) {
  const auto is_packed = [](const auto& entry) { return entry.first.ends_with(".qweight"); };
  if (declares_quantization(config) || std::ranges::none_of(container, is_packed)) return;
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    if (!is_present(folder / name)) continue;
    Json settings = read_json_object(folder / name);
    settings.emplace("quant_method", settings.contains("w_bit") ? "awq" : "gptq");
    if (!is_known_quantization({{"quantization_config", settings}})) continue;
    config["quantization_config"] = std::move(settings);
    return;
  }
}

bool is_packed_embedding(std::string_view key) {
  return key.ends_with(".qweight") && is_embedding_name(std::string(parent_of(key)) + ".weight");
}

void set_aside_zero_biases(const Layout& layout, Container& container, Checkpoint& checkpoint) {
  std::set<std::string> biases;
  for (const StoredTensor& tensor : layout) {
    const std::string module(parent_of(tensor.name));
    if (tensor.codec && container.contains(module + ".qweight")) biases.insert(module + ".bias");
  }
  for (const StoredTensor& tensor : layout) biases.erase(tensor.name);
  for (const std::string& name : biases) {
    const auto found = container.find(name);
    if (found == container.end() || !holds_only_zeros(found->second)) continue;
    container.erase(found);
    ++checkpoint.set_aside["biases of zeros"];
  }
}

bool holds_only_zeros(const ContainerTensor& tensor) {
  const auto size = static_cast<size_t>(size_of(tensor.dtype));
  return std::ranges::all_of(tensor.chunks, [&](const Chunk& chunk) {
    const std::string bytes = chunk.blob->read_string(chunk.offset, chunk.length);
    for (size_t index = 0; index < bytes.size(); ++index) {
      const unsigned mask = index % size == size - 1 ? 0x7F : 0xFF;
      if ((static_cast<unsigned char>(bytes[index]) & mask) != 0) return false;
    }
    return true;
  });
}

}  // namespace reloom

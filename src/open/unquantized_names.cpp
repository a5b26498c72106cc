#include "open/unquantized_names.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "codecs/registry.h"
#include "models/carried.h"

namespace reloom {
namespace {

// The tensor whose codes have this name, if another of its planes is there too.
std::optional<std::string> tensor_of(const Codec& codec, const std::string& codes,
                                     const NameSet& names, bool is_declared) {
  std::optional<std::string> tensor = codec.tensor_with_codes(codes);
  for (size_t plane = 1; tensor && plane < codec.planes.size(); ++plane) {
    const std::string name = codec.plane_name(plane, *tensor);
    // Any float may be called a scale, so that name alone shows nothing.
    if (names.contains(name) && (is_declared || !name.ends_with(".scale"))) return tensor;
  }
  return std::nullopt;
}

bool is_calibration(const std::string& name) {
  return std::ranges::any_of(dialects(),
                             [&](const DialectPtr& each) { return each->is_calibration(name); });
}

}  // namespace

NameSet unquantized_names(NameSet names, const Json& config) {
  const bool is_declared = declares_quantization(config);
  NameSet tensors;
  NameSet planes;
  for (const std::string& name : names) {
    for (const CodecPtr& codec : codecs()) {
      std::optional<std::string> tensor = tensor_of(*codec, name, names, is_declared);
      if (!tensor) continue;
      for (size_t plane = 0; plane < codec->planes.size(); ++plane) {
        planes.insert(codec->plane_name(plane, *tensor));
      }
      tensors.insert(std::move(*tensor));
    }
  }
  // Options add planes that the usual codecs lack, such as weight_zero_point.
  const auto is_further_plane = [&](const std::string& name) {
    constexpr std::string_view kWeight = ".weight";
    const size_t at = name.rfind(kWeight);
    return at != std::string::npos && tensors.contains(name.substr(0, at + kWeight.size()));
  };
  std::erase_if(names, [&](const std::string& name) {
    return planes.contains(name) || is_further_plane(name) || is_calibration(name);
  });
  names.merge(tensors);
  return names;
}

}  // namespace reloom

#include "open/carried_codecs.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <string_view>
#include <utility>

#include "base/json.h"
#include "base/text.h"
#include "codecs/registry.h"
#include "models/carried.h"
#include "models/family.h"
#include "models/quantization.h"
#include "models/tensor_names.h"
#include "open/gptq_folders.h"
#include "source/coded_tensor.h"
#include "tensor/fold.h"

namespace reloom {
namespace {

constexpr std::string_view kWeight = "weight";

// The module's weight that has a plane of this name, if any could.
std::optional<std::string> weight_with(const Codec& codec, size_t plane, std::string_view name) {
  const std::string leaf = "." + codec.plane_name(plane, kWeight);
  if (!name.ends_with(leaf)) return std::nullopt;
  return std::string(name.substr(0, name.size() - leaf.size() + 1)).append(kWeight);
}

bool is_calibration(const CarriedCodecs& found, std::string_view name) {
  return dialect_of(*found.declared.front()).is_calibration(name);
}

// One that lies beside a quantized tensor's planes and may bear on its values.
std::optional<std::string> stranger_beside(const std::string& tensor, const CarriedCodecs& found,
                                           const Container& container) {
  const std::string stem =
      tensor.ends_with(kWeight) ? tensor.substr(0, tensor.size() - kWeight.size()) : tensor + "_";
  for (auto next = container.lower_bound(stem);
       next != container.end() && next->first.starts_with(stem); ++next) {
    const std::string& name = next->first;
    if (!found.planes.contains(name) && !name.ends_with("bias") && !is_calibration(found, name)) {
      return name;
    }
  }
  return std::nullopt;
}

// Any float may be called a scale, so that name alone shows nothing.
void refuse_orphan(const Container::value_type& entry, const CarriedCodecs& found) {
  const auto& [name, stored] = entry;
  if (name.ends_with(".scale") && is_weight_dtype(stored.dtype)) return;
  for (const CodecPtr& codec : found.declared) {
    for (size_t plane = 1; plane < codec->planes.size(); ++plane) {
      const std::optional<std::string> weight = weight_with(*codec, plane, name);
      if (!weight || std::ranges::count(codec->planes[plane].dtypes, stored.dtype) == 0) continue;
      fail("tensor {} is a plane of {}, but no tensor {} holds its codes", name, codec->name,
           codec->plane_name(0, *weight));
    }
  }
}

// What keeps a tensor whose planes are all there from being decoded. Sets its shape.
std::string find_shape(const std::string& name, const Json& config, const Container& container,
                       CarriedCodecs::Tensor& tensor) {
  const Codec& codec = *tensor.codec;
  if (is_conv1d(config, name)) return fmt::format("{} is a Conv1D's, which is [in, out]", name);
  if (is_packed_embedding(codec.plane_name(0, name))) {
    return fmt::format("{} is an embedding, which {} packs in another way", name, codec.name);
  }
  std::string misfit = fmt::format("the planes of {} are not those of {}", name, codec.name);
  const auto stored = [&](size_t plane) -> const ContainerTensor& {
    return container.find(codec.plane_name(plane, name))->second;
  };
  for (size_t plane = 0; plane < codec.planes.size(); ++plane) {
    if (std::ranges::count(codec.planes[plane].dtypes, stored(plane).dtype) == 0) return misfit;
  }
  const Dims shape = tensor.shape = values_shape(codec, container, name);
  if (shape.size() < 2 || volume(shape) == 0) return misfit;
  const auto folded = fold(shape);
  if (shape.size() > 2 && (shape != Dims(folded) || folded[kExpert] == 1)) return misfit;
  const CodecPtr bound = codec.bound_to(shape, held_planes(codec, container, name));
  for (size_t plane = 0; plane < codec.planes.size(); ++plane) {
    if (!(bound ? *bound : codec).accepts(plane, stored(plane).shape, shape)) return misfit;
  }
  return "";
}

// Whether a tensor that no codec has claimed holds codes. Masks and positions do not.
bool looks_coded(const Container::value_type& entry, const Container& container) {
  const auto& [name, stored] = entry;
  if (!may_hold_codes(stored.dtype)) return false;
  return name.ends_with(kWeight) || name.ends_with("_packed") || name.ends_with("_blocks") ||
         container.contains(name + "_scale") || container.contains(name + "_scales") ||
         (is_narrow_float(stored.dtype) && name.find("scale") == std::string::npos);
}

std::string find_tensors(const Json& config, const Container& container, CarriedCodecs& found) {
  auto& planes = found.planes;
  for (const auto& [codes, stored] : container) {
    if (planes.contains(codes)) continue;  // NF4's scales may have scales of their own.
    for (const CodecPtr& each : found.declared) {
      const std::optional<std::string> name = each->tensor_with_codes(codes);
      const CodecPtr codec = name ? find_codec(found.declared, container, *name) : nullptr;
      if (!codec) continue;
      found.tensors[*name].codec = codec;
      for (std::string& key : StoredTensor{*name, {}, {}, codec}.keys())
        planes.insert(std::move(key));
      break;
    }
  }
  std::vector<std::string> missing;
  for (const auto& [name, tensor] : found.tensors) {
    if (const auto stranger = stranger_beside(name, found, container)) {
      return fmt::format("{} is no plane of {}", *stranger, tensor.codec->name);
    }
  }
  std::ranges::copy_if(planes, std::back_inserter(missing),
                       [&](const std::string& name) { return !container.contains(name); });
  if (!missing.empty()) fail("{}. Check that the checkpoint is complete", name_faults(missing, {}));
  for (const auto& entry : container) {
    const std::string& name = entry.first;
    if (planes.contains(name)) continue;
    if (looks_coded(entry, container)) return fmt::format("its config gives {} no encoding", name);
    // AWQ divides an activation by these, and the plain model has no place for them.
    if (name.ends_with(".scales") &&
        !container.contains(fmt::format("{}.qzeros", parent_of(name)))) {
      return fmt::format("{} scales no quantized tensor", name);
    }
  }
  for (const auto& entry : container) {
    if (!planes.contains(entry.first)) refuse_orphan(entry, found);
  }
  for (auto& [name, tensor] : found.tensors) {
    std::string obstacle = find_shape(name, config, container, tensor);
    if (!obstacle.empty()) return obstacle;
  }
  return "";
}

}  // namespace

CarriedCodecs find_carried_codecs(const Json& config, const Container& container) {
  const Json stated = with_quantization_on_top(config);
  if (!is_known_quantization(stated)) return {};
  CarriedCodecs found{declared_codecs(stated), {}, {}, {}};
  // Only a family knows which way round packed experts are.
  if (found.declared.empty() || std::ranges::any_of(found.declared, &Codec::needs_rows)) return {};
  const Family* family =
      find_family(optional_value<std::string>(config, "model_type").value_or(""));
  if (family != nullptr && family->has_other_planes != nullptr &&
      family->has_other_planes(container, stated["quantization_config"])) {
    return {};
  }
  std::string obstacle = find_tensors(config, container, found);
  if (obstacle.empty() && !found.tensors.empty()) return found;
  return {{}, {}, {}, std::move(obstacle)};
}

}  // namespace reloom

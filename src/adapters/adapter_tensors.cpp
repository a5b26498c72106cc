#include "adapters/adapter_tensors.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "adapters/plain_names.h"
#include "base/error.h"

namespace reloom {

std::string without_layer_wrappers(std::string name) {
  for (size_t at = 0; (at = name.find(kLayerWrapper, at)) != std::string::npos;) {
    name.erase(at, kLayerWrapper.size());
  }
  return name;
}

std::string adapted_module(const std::string& name) {
  const std::string plain = without_layer_wrappers(name);
  const size_t factor = plain.find(".lora_");
  return factor == std::string::npos ? module_of(plain) : plain.substr(0, factor);
}

AdapterTensors::AdapterTensors(const Container& tensors) {
  if (tensors.empty()) fail("it holds no tensors");
  for (const Entry& entry : tensors) {
    const std::string& name = entry.first;
    if (volume(entry.second.shape) == 0) {
      fail(
          "tensor {} has no values. ZeRO-3 saves such placeholders unless its parameters are "
          "gathered first; save the adapter again",
          name);
    }
    if (entry.second.shape.size() == 1 && name.ends_with(".lora_A.weight")) {
      fail(
          "tensor {} has the shape {}, so it is one rank's flat piece. Gather the parameters, and "
          "save the adapter again",
          name, to_string(entry.second.shape));
    }
    unused_.emplace(name.substr(kModelWrapper.size()), &entry);
  }
}

const AdapterTensors::Entry* AdapterTensors::take(const std::string& name) {
  const auto node = unused_.extract(name);
  return node ? node.mapped() : nullptr;
}

AdapterTensors::Pair AdapterTensors::take_pair(const std::string& a, const std::string& b) {
  const std::pair pair{take(a), take(b)};
  if ((pair.first == nullptr) != (pair.second == nullptr)) {
    fail("missing tensor {}; the adapter is incomplete", pair.first == nullptr ? a : b);
  }
  return pair;
}

void require_shape(const AdapterTensors::Entry& entry, const Dims& shape, std::string_view advice) {
  const auto& [name, tensor] = entry;
  if (!is_weight_dtype(tensor.dtype)) {
    fail("tensor {} is {}, but an adapter must be bf16, f16 or f32", name, name_of(tensor.dtype));
  }
  if (tensor.shape == shape) return;
  fail(
      "tensor {} has shape {}, but the model and the adapter's config imply {}. Check that the "
      "adapter was trained on this model{}",
      name, to_string(tensor.shape), to_string(shape), advice);
}

// lora_A has the kernel's shape, and lora_B is a convolution of width 1.
std::pair<AdapterTensors::Entry, AdapterTensors::Entry> flattened_factors(
    AdapterTensors::Pair factors, const Dims& kernel) {
  const auto flattened = [](const AdapterTensors::Entry& entry, const Dims& shape) {
    require_shape(entry, shape, ", and that this is no grouped convolution");
    AdapterTensors::Entry flat = entry;
    flat.second.shape = {shape[0], volume(shape) / shape[0]};
    return flat;
  };
  const Dims& found = factors.first->second.shape;
  Dims a_shape = kernel;
  a_shape[0] = found.empty() ? 0 : found[0];
  Dims b_shape = {kernel[0], a_shape[0]};
  while (b_shape.size() < kernel.size()) b_shape.push_back(1);
  return {flattened(*factors.first, a_shape), flattened(*factors.second, b_shape)};
}

Factor view_factor(const AdapterTensors::Entry& entry, Packing packing, int64_t experts,
                   int64_t length, int64_t rank, std::string_view advice) {
  const int64_t joined = checked_mul(experts, rank);
  const int64_t each = checked_mul(length, rank);
  const auto with = [&](const Dims& shape, int64_t by_expert, int64_t by_index, int64_t by_rank) {
    require_shape(entry, shape, advice);
    const Chunk& chunk = entry.second.chunks.front();
    return Factor{entry.first, chunk.blob, entry.second.dtype, chunk.offset, experts,
                  length,      rank,       by_expert,          by_index,     by_rank};
  };
  if (packing == Packing::kLoraA) return with({joined, length}, each, 1, length);
  if (packing == Packing::kLoraB) return with({length, joined}, 1, joined, experts);
  if (packing == Packing::kGroupedB) return with({length, joined}, rank, joined, 1);
  if (packing == Packing::kStackedA) return with({experts, length, rank}, each, rank, 1);
  if (packing == Packing::kStackedB) return with({experts, rank, length}, each, 1, length);
  return with({length}, 0, 1, 0);
}

std::pair<Factor, Factor> view_stacks(AdapterTensors::Pair factors, int64_t experts, int64_t rows,
                                      int64_t columns) {
  const auto [a, b] = factors;
  const int64_t rank = a->second.shape.size() == 3 ? a->second.shape[1] : 0;
  const auto is_single = [](const AdapterTensors::Entry& entry) {
    return entry.second.shape.size() == 3 && entry.second.shape[0] == 1;
  };
  const auto view = [&](const AdapterTensors::Entry& entry, Packing packing, int64_t length,
                        bool shared) {
    Factor factor = view_factor(entry, packing, shared ? 1 : experts, length, rank);
    factor.experts = experts;
    if (shared) factor.expert_step = 0;
    return factor;
  };
  return {view(*b, Packing::kStackedA, rows, is_single(*b) && !is_single(*a)),
          view(*a, Packing::kStackedB, columns, is_single(*a))};
}

std::optional<Magnitudes> take_magnitudes(AdapterTensors& tensors, const AdapterSettings& settings,
                                          const std::string& layer, int64_t length,
                                          bool of_columns) {
  const std::string name = layer + ".lora_magnitude_vector";
  const AdapterTensors::Entry* found = tensors.take(name);
  if (!settings.has_magnitudes) {
    if (found == nullptr) return std::nullopt;
    fail("it holds DoRA's {}, but the config's use_dora is off; set that to what training used",
         name);
  }
  if (found == nullptr)
    fail("missing tensor {}, which use_dora implies; the adapter is incomplete", name);
  AdapterTensors::Entry entry = *found;
  // A convolution's is [1, out, 1, ...].
  Dims& shape = entry.second.shape;
  if (shape.size() > 2 && shape[1] == volume(shape)) shape = {shape[1]};
  return Magnitudes{view_factor(entry, Packing::kVector, 1, length, 1), of_columns};
}

void refuse_dora_on_fused(const AdapterSettings& settings, const std::string& name) {
  if (settings.has_magnitudes) {
    fail(
        "the config has use_dora, which PEFT does not define for fused experts such as {}. Merge "
        "this adapter with its trainer",
        name);
  }
}

Factor just_one() {
  static constexpr float kOne = 1;
  return {"one", memory_blob("one", std::as_bytes(std::span(&kOne, 1)), {}), DType::kF32, 0, 1, 1,
          1};
}

float scale_of(const AdapterSettings& settings, const std::string& key, int64_t found,
               int64_t divisor) {
  std::vector<double> ranks = settings.ranks(key);
  for (double& rank : ranks)
    rank = divisor > 1 ? std::floor(rank / static_cast<double>(divisor)) : rank;
  const auto rank = static_cast<double>(found);
  if (found < 1 || std::ranges::count(ranks, rank) == 0) {
    fail(
        "the tensors for {} have rank {} but the config gives {}, so the scale that they were "
        "trained with is unknown. Check that the adapter is this model's, then state it in "
        "rank_pattern and alpha_pattern",
        key, found, ranks.front());
  }
  // PEFT takes the first pattern that matches, but sorts the patterns when it saves them.
  const std::vector<double> alphas = settings.alphas(key);
  if (alphas.size() > 1) {
    fail("alpha_pattern gives {} both {} and {}; keep the pattern that came first in training", key,
         alphas[0], alphas[1]);
  }
  const double scale = alphas[0] / (settings.rank_stabilized ? std::sqrt(rank) : rank);
  if (std::abs(scale) > std::numeric_limits<float>::max())
    fail("the alpha of {} is too large", key);
  if (static_cast<float>(scale) == 0) {
    fail(
        "the alpha of {} is {}, so its factors would change nothing. Set lora_alpha and "
        "alpha_pattern in adapter_config.json to what training used",
        key, alphas[0]);
  }
  return static_cast<float>(scale);
}

}  // namespace reloom

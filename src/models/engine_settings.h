#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "models/comparing.h"
#include "models/model.h"

// Where the inference engines' own models depart from a family, as their source shows.
namespace reloom {

enum class Engine : std::uint8_t { kVllm, kSglang };

// The settings in which a model, the first side, departs from what the engine's model of its family
// has built in. The engine reads no key for those, and drops a bias that it does not expect.
std::vector<SettingDifference> ignored_by(Engine engine, const Settings& settings);

// Whether vLLM's layerwise reload loses a tensor of this model, or stops at one.
bool breaks_vllm_reload(const Settings& settings);

struct SglangUpdate {
  bool from_disk = false;            // One request then loads every tensor.
  bool fused_fp8_attention = false;  // The server has HPC-Ops attention and an FP8 cache.
};
// Why SGLang would not hold these weights after such an update, and the way out. Empty if it would.
std::string_view sglang_fault(const Model& model, const SglangUpdate& update);

// The pairs of parameters that SGLang joins within one request.
std::vector<std::pair<size_t, size_t>> joined_by_sglang(const Model& model);

}  // namespace reloom

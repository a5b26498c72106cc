#include "open/megatron_modules.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "base/text.h"
#include "checkpoint/folder.h"
#include "layouts/megatron/layout.h"
#include "models/family.h"
#include "models/module.h"

namespace reloom {
namespace {

constexpr std::string_view kModelKey = "model.";

// The endings of each kind of tensor that may be saved in sections, the longest list first.
std::vector<std::vector<std::string>> section_endings(const Family& family) {
  std::vector<std::vector<std::string>> lists = {{"_w", "_v"}};
  for (const Module* module : family.modules) {
    for (const Place& place : module->megatron) {
      if (place.sections.empty()) continue;
      std::vector<std::string>& endings = lists.emplace_back();
      for (const std::string_view word : words_of(place.sections)) {
        endings.push_back(fmt::format(".{}", word));
      }
    }
  }
  std::ranges::stable_sort(lists, std::greater{}, [](const auto& list) { return list.size(); });
  return lists;
}

void append_rows(ContainerTensor& whole, const Container::node_type& section) {
  const ContainerTensor& part = section.mapped();
  Dims expected = whole.shape;
  if (!expected.empty() && !part.shape.empty()) expected[0] = part.shape[0];
  if (part.shape.empty() || part.shape != expected || part.dtype != whole.dtype) {
    fail("tensor {} is {} {}, which does not fit the sections before it", printable(section.key()),
         name_of(part.dtype), to_string(part.shape));
  }
  const int64_t before = std::exchange(whole.shape[0], checked_add(whole.shape[0], expected[0]));
  for (Chunk chunk : part.chunks) {
    chunk.box.origin[0] += before;
    whole.chunks.push_back(std::move(chunk));
  }
}

// Megatron gives grouped experts' weights their numbers among all ranks, but not their biases.
void refuse_overwritten_biases(const fs::path& folder, const Container& tensors) {
  constexpr std::string_view kModule = ".mlp.experts.linear_fc2.";
  for (const auto& [name, tensor] : tensors) {
    const size_t at = name.find(kModule);
    if (at == std::string::npos) continue;
    const std::string module = name.substr(0, at + kModule.size());
    const std::optional<int64_t> expert = numbered(name.substr(module.size()), "weight");
    if (!expert || !tensors.contains(module + "bias0")) continue;
    if (tensors.contains(fmt::format("{}bias{}", module, *expert))) continue;
    fail(
        "{} lacks {}bias{}. In this format, expert-parallel ranks save their experts' biases under "
        "the same names, so all but one rank's are lost; save as torch_dist",
        folder.string(), printable(module), *expert);
  }
}

// The one that all sources agree on, of those that state it.
std::optional<int64_t> stated_size(std::span<const StatedSettings> trainer, std::string_view key) {
  std::optional<int64_t> size;
  for (const StatedSettings& source : trainer) {
    const auto stated =
        in_context(source.origin, [&] { return optional_value<int64_t>(source.values, key); });
    if (size && stated && size != stated) {
      fail("'{}' is {} in {}, but {} in {}", key, *size, trainer.front().origin, *stated,
           source.origin);
    }
    if (stated) size = stated;
  }
  return size;
}

}  // namespace

DcpCheckpoint read_megatron_modules(const fs::path& folder, Checkpoint& checkpoint) {
  DcpCheckpoint dcp = read_dcp(folder, [](std::string_view key) {
    return key == kArgsKey || (key.starts_with(kModelKey) && megatron_set_aside_rule(key).empty());
  });
  for (const std::string& key : dcp.unwanted) {
    if (key.starts_with("model0.")) {
      fail("{} holds virtual pipeline stages, which number their layers alike; save as torch_dist",
           folder.string());
    }
    const std::string_view rule = megatron_set_aside_rule(key);
    ++checkpoint.set_aside[std::string(rule.empty() ? "trainer state" : rule)];
  }
  Container tensors;
  for (auto& [key, tensor] : dcp.tensors) {
    const std::string name = unwrapped_name(key.substr(key.find('.') + 1));
    if (!tensors.emplace(name, std::move(tensor)).second) {
      fail("{} holds the tensor {} under two names", folder.string(), printable(name));
    }
  }
  refuse_overwritten_biases(folder, tensors);
  dcp.tensors = std::move(tensors);
  return dcp;
}

std::set<std::string, std::less<>> join_sections(const Family& family, Container& tensors) {
  std::set<std::string, std::less<>> joined;
  for (const std::vector<std::string>& endings : section_endings(family)) {
    std::vector<std::string> names;
    for (const auto& [key, tensor] : tensors) {
      if (!key.ends_with(endings.front())) continue;
      const std::string name = key.substr(0, key.size() - endings.front().size());
      const auto is_there = [&](const std::string& end) { return tensors.contains(name + end); };
      if (!tensors.contains(name) && std::ranges::all_of(endings, is_there)) names.push_back(name);
    }
    for (const std::string& name : names) {
      ContainerTensor whole = std::move(tensors.extract(name + endings.front()).mapped());
      for (size_t index = 1; index < endings.size(); ++index) {
        append_rows(whole, tensors.extract(name + endings[index]));
      }
      tensors.emplace(name, std::move(whole));
      joined.insert(name);
    }
  }
  return joined;
}

TensorRanks stated_tensor_ranks(std::span<const StatedSettings> trainer) {
  if (const int64_t stages = stated_size(trainer, "pipeline_model_parallel_size").value_or(1);
      stages > 1) {
    fail(
        "it was saved by {} pipeline stages, whose layers have the same names in this format and "
        "overwrite one another; save as torch_dist",
        stages);
  }
  const std::optional<int64_t> dense = stated_size(trainer, "tensor_model_parallel_size");
  const std::optional<int64_t> experts = stated_size(trainer, "expert_tensor_parallel_size");
  return {dense, experts ? experts : dense};
}

}  // namespace reloom

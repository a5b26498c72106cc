#include "plan/fusing.h"

#include <algorithm>
#include <array>
#include <map>
#include <string_view>

#include "codecs/codec.h"
#include "models/place.h"

namespace reloom {
namespace {

// Sibling modules. The first row that finds all its `needed` takes them.
struct Fusion {
  std::string_view needed;
  std::string_view optional{};
};

constexpr std::array<Fusion, 22> kFusions = {{
    {"gate_proj up_proj"},
    {"w1 w3"},
    // Delta rules, whose gates are part of the same product.
    {"q_proj k_proj v_proj b_proj", "f_a_proj g_a_proj g_proj"},
    {"in_proj_qkv in_proj_z"},
    {"in_proj_b in_proj_a"},
    // Where the keys are the values too, there is no v_proj.
    {"q_proj k_proj", "v_proj"},
    {"k_proj v_proj"},
    {"wq wk wv"},
    {"query key value"},
    {"q k v"},
    {"wq_du wk_dv wv_dv", "wr_du"},
    {"key_proj value_proj"},
    // Latent and compressed attention.
    {"q_a_proj kv_a_proj_with_mqa", "g_proj"},
    {"wq_a wkv_a_with_mqa"},
    {"q_a_proj kv_proj"},
    {"wq_a wkv"},
    {"kv_proj gate_proj"},
    {"wkv wgate"},
    {"wk weights_proj"},
    // Rarer names for gate and up.
    {"fc1 fc3"},
    {"c_fc_0 c_fc_1"},
    {"gate_proj dense_h_to_4h"},
}};

using Siblings = std::map<std::string_view, size_t>;

std::map<std::string_view, Siblings> by_parent(std::span<const std::string_view> tensors) {
  std::map<std::string_view, Siblings> parents;
  for (size_t index = 0; index < tensors.size(); ++index) {
    std::string_view module = tensors[index];
    // Gemma 4's towers wrap each linear module in one that clips.
    for (const std::string_view suffix : {".weight", ".linear"}) {
      if (module.ends_with(suffix)) module.remove_suffix(suffix.size());
    }
    const size_t leaf = module.rfind('.') + 1;
    parents[module.substr(0, leaf)].emplace(module.substr(leaf), index);
  }
  return parents;
}

bool can_fuse(const StoredTensor& a, const StoredTensor& b) {
  return a.codec->decodes_like(*b.codec) &&
         std::equal(a.shape.begin(), a.shape.end() - 2, b.shape.begin(), b.shape.end() - 2);
}

}  // namespace

std::vector<std::vector<size_t>> fused_names(std::span<const std::string_view> tensors) {
  std::vector<std::array<std::vector<std::string_view>, 2>> rows;
  rows.reserve(kFusions.size());
  for (const Fusion& row : kFusions) rows.push_back({words_of(row.needed), words_of(row.optional)});
  std::vector<std::vector<size_t>> groups;
  for (auto& entry : by_parent(tensors)) {
    Siblings& siblings = entry.second;
    const auto has = [&](std::string_view name) { return siblings.contains(name); };
    for (const auto& row : rows) {
      if (siblings.size() < 2 || !std::ranges::all_of(row[0], has)) continue;
      std::vector<size_t> group;
      for (const std::vector<std::string_view>& names : row) {
        for (const std::string_view name : names) {
          if (const auto found = siblings.extract(name)) group.push_back(found.mapped());
        }
      }
      groups.push_back(std::move(group));
    }
  }
  return groups;
}

std::vector<std::vector<size_t>> fused_groups(std::span<const StoredTensor* const> tensors) {
  std::vector<std::string_view> names;
  names.reserve(tensors.size());
  for (const StoredTensor* tensor : tensors) names.emplace_back(tensor->name);
  std::vector<std::vector<size_t>> groups = fused_names(names);
  for (std::vector<size_t>& group : groups) {
    const StoredTensor& first = *tensors[group.front()];
    std::erase_if(group, [&](size_t index) { return !can_fuse(first, *tensors[index]); });
  }
  return groups;
}

}  // namespace reloom

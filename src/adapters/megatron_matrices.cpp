#include "adapters/megatron_matrices.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "layouts/megatron/hybrid.h"
#include "layouts/megatron/layout.h"

namespace reloom {
namespace {

constexpr std::string_view kWeightEnding = ".weight";

void add_matrices(const Model& model, LayerKeys keys, const StoredTensor& tensor,
                  std::string_view section, LinearLayer& linear) {
  if (tensor.stacked) linear.layers = tensor.shape[0];
  for (const Piece& piece : tensor.pieces) {
    if (piece.parameter == Piece::kPadding) continue;
    FusedMatrix& matrix = linear.matrices[tensor.stacked ? piece.origin[0] : 0];
    if (matrix.rows.empty()) {
      matrix.split = megatron_place_of(model, piece.parameter, keys).place.split;
    }
    const int64_t position =
        matrix.rows.empty() ? 0 : matrix.rows.back().position + matrix.rows.back().rows.size;
    matrix.rows.push_back({piece.parameter, piece.region[kRow], position});
    if (!section.empty()) matrix.sections.emplace_back(section);
  }
}

// The keys as one way of naming the layers places them.
struct KeyReading {
  AdaptedLayers found;
  std::vector<std::string> unplaced;

  [[nodiscard]] std::vector<size_t> parameters() const {
    std::vector<size_t> firsts;
    for (const auto& [key, linear] : found.linear) {
      for (const auto& [at, matrix] : linear.matrices) firsts.push_back(matrix.rows[0].parameter);
    }
    for (const StoredTensor& tensor : found.whole) firsts.push_back(tensor.pieces[0].parameter);
    return firsts;
  }
};

KeyReading read_keys(const Model& model, const Container& tensors, LayerKeys keys) {
  std::set<std::string> adapted;
  std::set<std::string> plain;
  for (const auto& [key, tensor] : tensors) {
    const size_t end = key.find(kBridgeAdapter);
    (end == std::string::npos ? plain : adapted).insert(key.substr(0, end));
  }
  const auto has = [&](std::string_view key) { return tensors.contains(key); };
  MegatronOptions options = detect_megatron_options(model, [&](std::string_view key) {
    return has(key) ? &tensors.find(key)->second.shape : nullptr;
  });
  const std::string_view root = megatron_stem(model, Tower::kMain, keys).root;
  options.layer_keys = keys;
  options.rootless = std::ranges::none_of(
      tensors, [&](const auto& entry) { return entry.first.starts_with(root); });

  KeyReading reading;
  std::set<std::string> names;
  for (StoredTensor& tensor : megatron_layout(model, options)) {
    names.insert(tensor.name);
    const Piece& first = tensor.pieces.front();
    const size_t end = tensor.name.rfind(kWeightEnding);
    const std::string layer = tensor.name.substr(0, end);
    if (end != std::string::npos && adapted.contains(layer) && model[first.parameter].is_matrix() &&
        !tensor.declared && !first.transposed()) {
      add_matrices(model, keys, tensor, tensor.name.substr(end + kWeightEnding.size()),
                   reading.found.linear[layer]);
    }
    if (plain.erase(tensor.name) > 0) reading.found.whole.push_back(std::move(tensor));
  }
  for (auto& [layer, linear] : reading.found.linear) {
    adapted.erase(layer);
    linear.has_post_norm = names.contains(layer + ".post_layernorm.weight");
  }
  reading.unplaced.assign(adapted.begin(), adapted.end());
  reading.unplaced.insert(reading.unplaced.end(), plain.begin(), plain.end());
  return reading;
}

bool has_both_numberings(const Model& model) {
  return is_hybrid(model, LayerKeys::kPerLayer) && !is_hybrid(model, LayerKeys::kUndoubled);
}

std::vector<LayerKeys> possible_keys(const Model& model, const Json& fields) {
  std::vector<LayerKeys> all;
  const auto states = [&](std::string_view field) { return find_value(fields, field) != nullptr; };
  const bool hybrid = states("hybrid_layer_pattern") || states("hybrid_override_pattern");
  const bool plain = !hybrid && (states("num_layers") || fields.contains("hybrid_layer_pattern"));
  if (!has_both_numberings(model) || !plain) all.push_back(LayerKeys::kPerLayer);
  if (has_both_numberings(model) && !hybrid) all.push_back(LayerKeys::kUndoubled);
  if (!layers_differ(model)) all.push_back(LayerKeys::kStacked);
  return all;
}

}  // namespace

AdaptedLayers find_adapted_layers(const Model& model, const Container& tensors,
                                  const BridgeSettings& settings) {
  std::vector<KeyReading> readings;
  for (const LayerKeys keys : possible_keys(model, settings.model)) {
    readings.push_back(read_keys(model, tensors, keys));
  }
  std::ranges::stable_sort(readings, {},
                           [](const KeyReading& each) { return each.unplaced.size(); });
  if (!readings[0].unplaced.empty()) {
    fail("the model has no place for {}. Check that the adapter was trained on this model",
         list_some(readings[0].unplaced));
  }
  if (readings.size() > 1 && readings[1].unplaced.empty() &&
      readings[0].parameters() != readings[1].parameters()) {
    settings.fail_unstated(
        "model", "hybrid_layer_pattern",
        "which layers the keys mean depends on the pattern of a hybrid model, which is null for a "
        "GPT model");
  }
  return std::move(readings[0].found);
}

Rows rows_as_saved(Rows rows, const RowOrder& order) {
  const auto share_of = [](int64_t size, int64_t parts) {
    if (size % parts != 0) fail("{} rows cannot have been saved in {} equal parts", size, parts);
    return size / parts;
  };
  int64_t total = 0;
  Rows by_rank;
  const int64_t turns = order.each_part ? order.ranks : 1;
  for (int64_t rank = 0; rank < turns; ++rank) {
    for (const RowRun& run : rows) {
      const int64_t size = share_of(run.rows.size, turns);
      by_rank.push_back({run.parameter, {run.rows.begin + rank * size, size}, total});
      total += size;
    }
  }
  if (!order.halved) return by_rank;
  const int64_t half = share_of(total, 2 * order.ranks);
  rows.clear();
  for (const RowRun& run : by_rank) {
    for (int64_t done = 0; done < run.rows.size; done += rows.back().rows.size) {
      const int64_t at = run.position + done;
      const int64_t chunk = at / half % 2 * order.ranks + at / half / 2;
      rows.push_back({run.parameter,
                      {run.rows.begin + done, std::min(run.rows.size - done, half - at % half)},
                      chunk * half + at % half});
    }
  }
  return rows;
}

}  // namespace reloom

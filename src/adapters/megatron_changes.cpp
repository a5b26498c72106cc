#include "adapters/megatron_changes.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "adapters/megatron_factors.h"
#include "adapters/megatron_matrices.h"
#include "adapters/tying.h"
#include "base/error.h"
#include "base/text.h"
#include "layouts/idle.h"

namespace reloom {
namespace {

constexpr std::string_view kLinearIn = "linear_in.weight";
constexpr std::string_view kLinearOut = "linear_out.weight";
constexpr std::string_view kMagnitude = "weight_magnitude";
// The parts of a fused matrix to which CanonicalLoRA gives adapters of their own.
constexpr auto kCanonicalParts = std::to_array<std::string_view>({"q", "k", "v", "gate", "up"});

// Into how many chunks an axis is cut, counted from the last.
int64_t cuts_of(const ContainerTensor& tensor, size_t from_last) {
  const size_t axis = tensor.shape.size() - 1 - from_last;
  return ceil_div(tensor.shape[axis], tensor.chunks.front().box.shape[axis]);
}

int64_t count_rows(const Rows& rows) { return rows.back().position + rows.back().rows.size; }

// One pair of factors, in one layer.
struct BridgeAdapter {
  std::string stem;  // What its keys start with.
  std::string_view module;
  const LinearLayer* linear = nullptr;
  std::optional<int64_t> layer;
  FusedMatrix matrix;
  bool is_part = false;  // Of the module's matrix.
  // These are read from the chunks of linear_in, which is cut along its rank or its inputs.
  int64_t ranks = 1;
  bool inputs_are_shared = false;

  [[nodiscard]] std::string key(std::string_view name) const { return stem + std::string(name); }
  [[nodiscard]] size_t first() const { return matrix.rows.front().parameter; }
  [[nodiscard]] bool is_fc1() const { return module.ends_with("linear_fc1"); }
};

class BridgeFinder {
 public:
  // `held` is `model` with the weights that Megatron keeps but never uses.
  BridgeFinder(const Model& model, const Model& held, const BridgeSettings& settings,
               const Container& tensors)
      : model_(model), held_(held), settings_(settings), tensors_(tensors), factors_(tensors) {}

  Changes find(std::vector<std::string>& notes) && {
    AdaptedLayers layers = find_adapted_layers(held_, tensors_, settings_);
    for (const auto& [module, linear] : layers.linear) {
      const std::string stem = module + std::string(kBridgeAdapter);
      add_layers({stem, module, &linear, {}, {}}, "");
      for (const std::string_view part : kCanonicalParts) {
        add_layers({fmt::format("{}adapter_{}.", stem, part), module, &linear, {}, {}}, part);
      }
    }
    add_replacements(idle_as_padding(std::move(layers.whole), held_, model_));
    std::vector<std::string> unknown;
    for (const auto& [key, tensor] : tensors_) {
      if (!used_.contains(key)) unknown.push_back(key);
    }
    if (!unknown.empty()) fail("{} is part of no adapter that Reloom knows", list_some(unknown));
    std::move(factors_).bind();
    notes.insert(notes.end(), notes_.begin(), notes_.end());
    return std::move(changes_);
  }

 private:
  void add_layers(BridgeAdapter adapter, std::string_view part) {
    const auto in = tensors_.find(adapter.key(kLinearIn));
    if (in == tensors_.end()) return;
    std::set<int64_t> saved;  // A stack has no chunks for a layer that has no adapter.
    for (const Chunk& chunk : in->second.chunks) {
      if (!chunk.box.origin.empty()) saved.insert(chunk.box.origin[0]);
    }
    for (const auto& [at, matrix] : adapter.linear->matrices) {
      if (adapter.linear->layers) adapter.layer = at;
      if (adapter.layer && !saved.contains(at)) continue;
      adapter.matrix = matrix;
      in_context("the adapter of " + std::string(adapter.module), [&] {
        if (!part.empty()) keep_part(part, adapter);
        add(adapter);
      });
    }
  }

  void keep_part(std::string_view part, BridgeAdapter& adapter) const {
    Rows& rows = adapter.matrix.rows;
    const bool is_fused = rows.front().parameter != rows.back().parameter;
    std::erase_if(rows, [&](const RowRun& run) {
      return !held_[run.parameter].name.ends_with(fmt::format(".{}", part));
    });
    if (rows.empty() || !is_fused) {
      fail("CanonicalLoRA has adapted its '{}', but it has no such part, so none can be merged",
           part);
    }
    for (RowRun& run : rows) run.position = run.rows.begin;
    adapter.is_part = true;
  }

  // Checks its shape, which is `last` after an axis for the layers and perhaps one for the experts.
  GatheredFactors::Leading take(const BridgeAdapter& adapter, const std::string& key,
                                const Dims& last) {
    const auto found = tensors_.find(key);
    if (found == tensors_.end() || found->second.chunks.empty()) {
      fail("missing tensor {}; the adapter is incomplete", key);
    }
    const ContainerTensor& tensor = found->second;
    const Parameter& parameter = held_[adapter.first()];
    GatheredFactors::Leading leading{adapter.layer, {}};
    Dims shape;
    if (adapter.linear->layers) shape.push_back(*adapter.linear->layers);
    if (parameter.per_expert && tensor.shape.size() > shape.size() + last.size()) {
      leading.experts = parameter.size[kExpert];
      shape.push_back(parameter.size[kExpert]);
    }
    for (const int64_t size : last) shape.push_back(size);
    if (tensor.shape != shape) {
      fail(
          "tensor {} has shape {}, but the model implies {}. Check that it was trained on this "
          "model",
          key, to_string(tensor.shape), to_string(shape));
    }
    if (!is_weight_dtype(tensor.dtype)) {
      fail("tensor {} is {}; factors must be bf16, f16 or f32", key, name_of(tensor.dtype));
    }
    used_.insert(key);
    return leading;
  }

  [[nodiscard]] int64_t rank_of(const BridgeAdapter& adapter) const {
    const Dims& shape = tensors_.at(adapter.key(kLinearIn)).shape;
    const int64_t rank = shape.size() < 2 ? 0 : shape[shape.size() - 2];
    // normalize_moe_lora gives the experts a lower one, by which alpha is then divided.
    if (settings_.rank && rank != settings_.rank && !held_[adapter.first()].per_expert) {
      fail("its rank is {}, but {} says {}", rank, settings_.file, *settings_.rank);
    }
    return rank;
  }

  void add(BridgeAdapter& adapter) {
    const Parameter& first = held_[adapter.first()];
    const int64_t rank = rank_of(adapter);
    const std::string in = adapter.key(kLinearIn);
    const auto leading = take(adapter, in, {rank, first.size[kColumn]});
    adapter.inputs_are_shared = cuts_of(tensors_.at(in), 0) > 1;
    adapter.ranks = cuts_of(tensors_.at(in), adapter.inputs_are_shared ? 0 : 1);
    refuse_unmergeable(adapter);

    const Factor columns = transposed(factors_.add(leading, {{in, {0, rank}, 0}}));
    const std::map<size_t, Factor> lengths = magnitudes_of(adapter);
    for (const auto& [parameter, rows] : factors_by_part(adapter, kLinearOut, rank)) {
      const auto own = model_.find(held_[parameter].name);
      if (!own) continue;
      Update update{*own,
                    {0, first.size[kExpert]},
                    static_cast<float>(settings_.alpha / static_cast<double>(rank)),
                    rows,
                    columns};
      if (!updated_.insert(*own).second) fail("two adapters change {}", model_[*own].name);
      if (lengths.contains(parameter)) update.magnitudes = {lengths.at(parameter)};
      if (first.per_expert) share_among_experts(update);
      if (adapter.inputs_are_shared) follow_partial_sums(adapter, update);
      changes_.updates.push_back(std::move(update));
    }
  }

  void refuse_unmergeable(const BridgeAdapter& adapter) const {
    if (adapter.linear->has_post_norm) {
      fail(
          "Megatron-Bridge adds it after the norm that follows this layer, so no change to the "
          "weights computes what was trained. Train with this layer left out of target_modules");
    }
    const bool splits_groups = adapter.is_part && !adapter.is_fc1() &&
                               std::ssize(adapter.matrix.rows) % adapter.ranks != 0;
    if (splits_groups) {
      fail(
          "with {} ranks for {} KV heads, CanonicalLoRA mixes up the tokens, so no change to the "
          "weights computes what was trained",
          adapter.ranks, adapter.matrix.rows.size());
    }
    const char* field = is_shared_expert(adapter) ? "moe_shared_expert_glu_interleave_size"
                                                  : "moe_mlp_glu_interleave_size";
    if (adapter.is_fc1() && optional_value<int64_t>(settings_.model, field).value_or(0) != 0) {
      fail("it was trained with {}, which leaves its rows in an order that is not supported",
           field);
    }
  }

  static bool is_shared_expert(const BridgeAdapter& adapter) {
    return adapter.module.find("shared_experts.") != std::string_view::npos;
  }

  // Of a tensor with a row for each of the matrix's. With no `rank`, it is a vector.
  std::map<size_t, Factor> factors_by_part(const BridgeAdapter& adapter, std::string_view name,
                                           std::optional<int64_t> rank) {
    const auto shape_for = [&](int64_t rows) { return rank ? Dims{rows, *rank} : Dims{rows}; };
    const FusedMatrix& matrix = adapter.matrix;
    const std::string key = adapter.key(name);
    GatheredFactors::Leading leading;
    std::map<size_t, std::vector<GatheredFactors::Run>> runs;
    if (!matrix.sections.empty() && tensors_.contains(key + matrix.sections.front())) {
      for (size_t part = 0; const RowRun& run : matrix.rows) {
        const std::string section = key + matrix.sections.at(part++);
        leading = take(adapter, section, shape_for(run.rows.size));
        runs[run.parameter].push_back({section, run.rows, 0});
      }
    } else {
      leading = take(adapter, key, shape_for(padded_rows(adapter, key)));
      const RowOrder order = order_of(adapter, cuts_of(tensors_.at(key), rank ? 1 : 0));
      for (const RowRun& run : rows_as_saved(matrix.rows, order)) {
        runs[run.parameter].push_back({key, run.rows, run.position});
      }
    }
    std::map<size_t, Factor> factors;
    for (const auto& [parameter, own] : runs) factors[parameter] = factors_.add(leading, own);
    return factors;
  }

  [[nodiscard]] int64_t padded_rows(const BridgeAdapter& adapter, const std::string& key) const {
    const int64_t rows = count_rows(adapter.matrix.rows);
    const auto found = tensors_.find(key);
    const bool pads = adapter.matrix.split == Split::kVocabulary && found != tensors_.end() &&
                      !found->second.shape.empty();
    return pads ? std::max(rows, found->second.shape[0]) : rows;
  }

  // Megatron-Bridge cuts in two what it takes for SwiGLU's, even CanonicalLoRA's gate or up alone.
  // DeltaNet's parts it leaves as each rank has them.
  [[nodiscard]] RowOrder order_of(const BridgeAdapter& adapter, int64_t cuts) const {
    const RowOrder order{adapter.ranks, adapter.matrix.split == Split::kEachPart,
                         adapter.is_fc1() && cuts == 2 * adapter.ranks};
    if (!order.each_part || (order.halved && adapter.matrix.rows.size() == 2)) return order;
    const Parameter& first = held_[adapter.first()];
    const auto stated = first.is_text() && !first.per_expert
                            ? optional_value<int64_t>(settings_.model, "tensor_model_parallel_size")
                            : std::nullopt;
    if ((!order.halved && cuts != order.ranks) || stated.value_or(order.ranks) != order.ranks) {
      fail(
          "the order of its rows depends on the tensor parallel size, but its chunks are not those "
          "of {} such ranks",
          stated.value_or(order.ranks));
    }
    return order;
  }

  std::map<size_t, Factor> magnitudes_of(const BridgeAdapter& adapter) {
    if (!tensors_.contains(adapter.key(kMagnitude))) return {};
    if (adapter.inputs_are_shared || (held_[adapter.first()].per_expert && adapter.ranks > 1)) {
      fail(
          "under DoRA each of its {} tensor parallel ranks trained magnitudes of its own, and only "
          "the first rank's were saved",
          adapter.ranks);
    }
    // The others leave their bias to the next step.
    const bool adds_bias = !adapter.module.ends_with("linear_proj") && !adapter.is_fc1() &&
                           !adapter.module.ends_with("linear_fc2");
    if (adds_bias && held_.bias_of(adapter.first())) {
      fail("Megatron-Bridge's DoRA scales this layer's bias too, which is not supported");
    }
    return factors_by_part(adapter, kMagnitude, std::nullopt);
  }

  // A factor with no axis for the experts serves them all.
  void share_among_experts(Update& update) const {
    const int64_t experts = update.experts.size;
    if (update.rows.experts != experts && update.columns.experts != experts) {
      constexpr std::string_view kField = "expert_model_parallel_size";
      constexpr std::string_view kReason =
          "it is saved once for all experts, which is right only at an expert parallel size of 1";
      if (const auto ranks = settings_.needed<int64_t>(kField, kReason); ranks != 1) {
        fail(
            "each of {} expert parallel ranks trained its own, and this older form of checkpoint "
            "holds only the first rank's. To give that to all experts, as Megatron-Bridge would, "
            "set {} to 1 in {}",
            ranks, kField, settings_.file);
      }
    }
    for (Factor* factor : {&update.rows, &update.columns}) {
      if (factor->experts == experts) continue;
      factor->experts = experts;
      factor->expert_step = 0;
    }
  }

  // Where Megatron sums the ranks' outputs outside the layer, each rank adds the adapter's whole
  // output. A routed expert's adapter does not sum over its inputs either, so that each rank's
  // outputs see only that rank's inputs.
  void follow_partial_sums(const BridgeAdapter& adapter, Update& update) {
    if (held_[adapter.first()].per_expert) {
      if (update.rows.expert_step == 0 || update.columns.expert_step == 0) {
        fail("what this form of it computed over {} tensor parallel ranks is not known",
             adapter.ranks);
      }
      update.rows = in_blocks(update.rows, adapter.ranks);
      update.columns = in_blocks(update.columns, adapter.ranks);
      notes_.insert(
          fmt::format("over {0} expert tensor parallel ranks, Megatron-Bridge trains only the "
                      "diagonal blocks of "
                      "the update to the experts' linear_fc2, {0} times over; Reloom takes it as "
                      "it was trained",
                      adapter.ranks));
    } else if (is_shared_expert(adapter) &&
               settings_.needed<bool>(
                   "moe_shared_expert_overlap",
                   "its scale depends on whether shared experts overlapped communication")) {
      notes_.insert(fmt::format(
          "with moe_shared_expert_overlap, Megatron-Bridge adds the update to the shared experts' "
          "linear_fc2 on each of {} tensor parallel ranks; Reloom takes it as it was trained",
          adapter.ranks));
    } else {
      return;
    }
    update.scale *= static_cast<float>(adapter.ranks);
  }

  // The routers' corrections, and whatever else was trained in full.
  void add_replacements(Layout whole) {
    for (StoredTensor& place : whole) {
      used_.insert(place.name);
      if (place.replica) continue;
      const ContainerTensor& values = tensors_.at(place.name);
      std::erase_if(place.pieces, [](const Piece& p) { return p.parameter == Piece::kPadding; });
      place.name += " (adapter)";
      if (!place.pieces.empty()) changes_.replacements.push_back({std::move(place), values});
    }
  }

  const Model& model_;
  const Model& held_;
  const BridgeSettings& settings_;
  const Container& tensors_;
  GatheredFactors factors_;
  std::set<std::string> used_;
  std::set<size_t> updated_;
  std::set<std::string> notes_;
  Changes changes_;
};

}  // namespace

FittedAdapter fit_bridge_adapter(Checkpoint base, const BridgeSettings& settings,
                                 const Container& tensors) {
  const auto has = [&](std::string_view part) {
    return std::ranges::any_of(
        tensors, [&](const auto& entry) { return entry.first.find(part) != std::string::npos; });
  };
  if (base.model().is_tied() && has("output_layer.adapter.")) {
    if (has("embedding.word_embeddings.")) {
      fail("it holds the tied embedding as well as an adapter of the head, which is not supported");
    }
    base = untied(base);
    base.notes.emplace_back(kUntiedNote);
  }
  const Model& model = base.model();
  const std::optional<Model> padded = with_idle_weights(model, kIdleInMegatron);
  Changes changes =
      BridgeFinder(model, padded ? *padded : model, settings, tensors).find(base.notes);
  return {std::move(base), std::move(changes)};
}

}  // namespace reloom

#include "layouts/megatron/records.h"

#include <set>
#include <tuple>

#include "layouts/idle.h"
#include "layouts/megatron/hybrid.h"
#include "layouts/megatron/layout.h"
#include "models/family.h"
#include "models/module.h"

namespace reloom {
namespace {

constexpr int64_t kTensorParallelSlices = 8;

struct Cut {
  Axis axis;
  int64_t parts;
};

Cut cut_for(const Parameter& parameter, const Placed& placed) {
  const Split split = placed.place.split;
  // Experts are shared out whole.
  const int64_t slices = parameter.is_matrix() && !parameter.per_expert ? kTensorParallelSlices : 1;
  if (split == Split::kWhole || split == Split::kRowsOrWhole) return {kRow, 1};
  if (split == Split::kColumns) return {parameter.is_matrix() ? kColumn : kRow, slices};
  const bool joined = split == Split::kEachPart && placed.place.sections.empty();
  return {kRow, slices * (joined ? std::ssize(placed.parts) : 1)};
}

void add_slices(Record record, size_t axis, int64_t parts, std::vector<Record>& records) {
  const int64_t size = record.box.shape[axis];
  for (int64_t part = 0; part < parts; ++part) {
    record.box.origin[axis] = size * part / parts;
    record.box.shape[axis] = size * (part + 1) / parts - record.box.origin[axis];
    if (record.box.shape[axis] > 0) records.push_back(record);
  }
}

class ExtraStateKeys {
 public:
  ExtraStateKeys(const Model& model, LayerKeys keys) : model_(model), keys_(keys) {}

  std::vector<std::string> build() && {
    const std::string norm =
        megatron_place_of(model_, model_.index("final_norm"), keys_).names().front();
    result_.push_back(fmt::format("{}{}._extra_state/shard_0_1",
                                  megatron_stem(model_, Tower::kMain, keys_).root,
                                  norm.substr(0, norm.rfind('.'))));
    // A GPT model drops this one.
    if (is_hybrid(model_, keys_)) {
      result_.push_back(fmt::format("{}output_layer._extra_state/shard_0_1",
                                    megatron_family(model_).megatron.root));
    }
    std::set<std::tuple<Tower, int, const Module*>> seen;
    for (size_t index = 0; index < model_.parameters().size(); ++index) {
      const Parameter& parameter = model_[index];
      if (seen.emplace(parameter.tower, parameter.layer, parameter.module).second)
        add_module(index);
    }
    return std::move(result_);
  }

 private:
  void add_module(size_t first) {
    const Parameter& parameter = model_[first];
    const Stem stem = megatron_stem(model_, parameter.tower, keys_);
    const bool stacked = parameter.layer != kNoLayer && is_stacked(stem, keys_);
    const int layer = layer_number(model_, parameter, stem);
    const int layers = stacked ? stacked_layers(model_, keys_, parameter) : 1;
    const std::string prefix =
        prefixes_of(parameter, stem, stacked ? std::nullopt : std::optional(layer)).front();
    const auto add = [&](std::string_view name, const std::string& shard) {
      const std::string key =
          name.starts_with('/') ? std::string(name.substr(1)) : prefix + std::string(name);
      result_.push_back(fmt::format("{}._extra_state/shard_{}", key, shard));
    };
    std::vector<std::string> of_experts;
    int64_t experts = 0;
    for (const auto& [name, part] : parameter.module->extra_state) {
      const std::optional<size_t> found = model_.beside(first, part);
      if (!found) continue;
      if (model_[*found].per_expert) {
        of_experts.push_back(within_experts(std::string(name), "experts."));
        experts = model_[*found].size[kExpert];
      } else {
        const SavedName saved = saved_name(model_, keys_, parameter, std::string(name));
        add(saved.name, stacked ? fmt::format("{}_{}", saved.index, saved.layers) : "0_1");
      }
    }
    for (int64_t expert = 0; expert < experts; ++expert) {
      const std::string shard = stacked ? fmt::format("{}.{}_{}.{}", layer, expert, layers, experts)
                                        : fmt::format("{}_{}", expert, experts);
      for (const std::string& name : of_experts) add(name, shard);
    }
  }

  const Model& model_;
  LayerKeys keys_;
  std::vector<std::string> result_;
};

}  // namespace

std::vector<Record> megatron_records(const Model& model, const Layout& layout) {
  // A tensor's layer starts with the piece at the origin of its other axes.
  struct Start {
    size_t tensor;
    const Piece* piece;
  };
  std::vector<Start> starts;
  for (size_t index = 0; index < layout.size(); ++index) {
    for (const Piece& piece : layout[index].pieces) {
      const auto* inner = piece.origin.begin() + (layout[index].stacked ? 1 : 0);
      if (std::all_of(inner, piece.origin.end(), [](int64_t at) { return at == 0; })) {
        starts.push_back({index, &piece});
      }
    }
  }
  std::ranges::stable_sort(starts, {}, [](const Start& start) { return start.piece->parameter; });

  std::vector<Record> records;
  for (const auto& [tensor, piece] : starts) {
    Record record{tensor, {piece->origin, layout[tensor].shape}};
    if (layout[tensor].stacked) record.box.shape[0] = 1;
    const size_t first = piece->parameter;
    const Cut cut = first == Piece::kPadding
                        ? Cut{kRow, 1}
                        : cut_for(model[first], megatron_place_of(model, first));
    const int expert_axis = piece->along[kExpert].axis;
    for (int64_t expert = 0; expert < piece->region[kExpert].size; ++expert) {
      if (expert_axis != Along::kNowhere) {
        record.box.origin[static_cast<size_t>(expert_axis)] = expert;
        record.box.shape[static_cast<size_t>(expert_axis)] = 1;
      }
      add_slices(record, static_cast<size_t>(piece->along[cut.axis].axis), cut.parts, records);
    }
  }
  return records;
}

std::vector<std::string> megatron_extra_state_keys(const Model& model, LayerKeys keys) {
  const auto padded = with_idle_weights(model, kIdleInMegatron);
  return ExtraStateKeys(padded ? *padded : model, keys).build();
}

}  // namespace reloom

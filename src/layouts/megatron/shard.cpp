#include "layouts/megatron/shard.h"

#include <algorithm>
#include <utility>

#include "layouts/idle.h"
#include "layouts/indices.h"
#include "layouts/megatron/layout.h"
#include "models/module.h"
#include "models/modules/decoder.h"

namespace reloom {
namespace {

Range part_of(int64_t size, const Share& share, std::string_view what) {
  if (share.count < 1 || share.index < 0 || share.index >= share.count) {
    fail("there is no rank {} among {}", share.index, share.count);
  }
  if (size % share.count != 0) {
    fail("{} {} cannot be shared equally among {} ranks", size, what, share.count);
  }
  return {size / share.count * share.index, size / share.count};
}

// With more ranks than groups, neighbours hold the same one.
Share among_groups(Share share, int64_t groups) {
  if (share.count <= groups) return share;
  if (share.count % groups != 0) {
    fail("{} ranks cannot be shared equally among {} groups of heads", share.count, groups);
  }
  share.index /= share.count / groups;
  share.count = groups;
  return share;
}

// What lies in that range of one axis, as a tensor of its own.
StoredTensor slice(StoredTensor tensor, size_t axis, const Range& range) {
  Box box = Box::whole(tensor.shape);
  box.origin[axis] = range.begin;
  box.shape[axis] = range.size;
  tensor.pieces = tensor.pieces_in(box);
  tensor.shape = box.shape;
  if (tensor.declared) (*tensor.declared)[axis] = range.size;
  return tensor;
}

using Shapes = std::map<std::string, Dims, std::less<>>;  // By unwrapped name.

class RankBuilder {
 public:
  RankBuilder(const Model& model, const MegatronPlace& place, const Shapes& shapes)
      : model_(model),
        place_(place),
        shapes_(shapes),
        has_([&shapes](std::string_view name) { return shapes.contains(name); }) {
    std::vector<std::string> names;
    names.reserve(shapes.size());
    for (const auto& entry : shapes) names.push_back(entry.first);
    keys_ = held_layer_keys(model, names);
    const std::string_view root = megatron_stem(model, Tower::kMain, keys_).root;
    rootless_ = !names.empty() && std::ranges::none_of(names, [&](const std::string& name) {
      return name.starts_with(root);
    });
  }

  Layout build() && {
    const bool has_mtp = model_.layers(Tower::kMtp) > 0;
    // A pipeline layout may put MTP on any stage, so the names tell. It needs an embedding there.
    const bool mtp = has_mtp && (shapes_.empty() ? place_.last
                                                 : std::ranges::any_of(shapes_, is_mtp_key,
                                                                       &Shapes::value_type::first));
    const bool embeds = place_.first || mtp;
    if (embeds) {
      add(megatron_place_of(model_, model_.embedding()));
      layout_.back().replica = !place_.first;
    }
    if (place_.first) add_outside_layers(false);
    add_layers();
    for (const Tower tower : {Tower::kVision, Tower::kAudio}) {
      if (place_.first) add_tower(tower);
    }
    if (mtp) add_tower(Tower::kMtp);
    // With MTP, Megatron puts it on the stage of the last layer, which may not be the last stage.
    const Placed final_norm = megatron_place_of(model_, model_.index("final_norm"), keys_);
    if (has_mtp && !shapes_.empty() ? has_(name_of(final_norm)) : place_.last) add(final_norm);
    if (place_.last) add_outside_layers(true);
    // A tied head is a copy, and only where the embedding is on another stage.
    const Placed head = megatron_head(model_);
    if (place_.last && (!model_.is_tied() || !embeds || has_(name_of(head)))) {
      add(head);
      layout_.back().replica = model_.is_tied();
      if (const auto bias = model_.bias_of(head.parts.front()))
        add(megatron_place_of(model_, *bias));
    }
    return std::move(layout_);
  }

 private:
  [[nodiscard]] Stem stem_of(Tower tower) const {
    Stem stem = megatron_stem(model_, tower, keys_);
    if (rootless_ && tower <= Tower::kMtp) stem.root = "";
    return stem;
  }

  void add_layers() {
    const Stem stem = stem_of(Tower::kMain);
    const int count = megatron_layers(model_, keys_);
    for (int local = 0; const int layer : place_.layers) {
      if (layer < 0 || layer >= count) {
        fail("the rank has layer {}, but the config has {} layers", layer, count);
      }
      for (size_t index = 0; index < model_.parameters().size(); ++index) {
        const Parameter& parameter = model_[index];
        if (parameter.tower != Tower::kMain || layer_number(model_, parameter, stem) != layer) {
          continue;
        }
        if (const auto placed = megatron_placed(model_, index, keys_)) add(*placed, local);
      }
      ++local;
    }
  }

  // A module that wraps the layers has these after the last, and any other before the first.
  void add_outside_layers(bool wraps) {
    for (size_t index = 0; index < model_.parameters().size(); ++index) {
      const Parameter& parameter = model_[index];
      if (parameter.layer != kNoLayer || parameter.tower != Tower::kMain) continue;
      if (parameter.module == &modules::decoder() || parameter.module->wraps != wraps) continue;
      if (const auto placed = megatron_placed(model_, index, keys_)) add(*placed);
    }
  }

  void add_tower(Tower tower) {
    for (size_t index = 0; index < model_.parameters().size(); ++index) {
      if (model_[index].tower != tower) continue;
      const std::optional<Placed> placed = megatron_placed(model_, index, keys_);
      if (placed) add(*placed, layer_number(model_, model_[index], stem_of(tower)));
    }
  }

  [[nodiscard]] std::vector<std::string> prefixes(const Placed& placed, int layer) const {
    const Parameter& first = model_[placed.parts.front()];
    return prefixes_of(first, stem_of(first.tower), layer);
  }

  [[nodiscard]] std::string name_of(const Placed& placed, int layer = 0) const {
    return choose_spelling(spellings(prefixes(placed, layer), placed.names()), has_);
  }

  void add(const Placed& placed, int layer = 0) {
    if (placed.place.split == Split::kNoRank) return;
    if (model_[placed.parts.front()].per_expert) return add_experts(placed, layer);
    layout_.push_back(share_of(placed, name_of(placed, layer), place_.tensor));
  }

  [[nodiscard]] StoredTensor share_of(const Placed& placed, const std::string& name,
                                      const Share& share,
                                      std::optional<int64_t> expert = {}) const {
    const Parameter& first = model_[placed.parts.front()];
    const Split split = placed.place.split;
    Rows rows = rows_of(model_, placed);
    if (split == Split::kEachPart) {
      for (int64_t position = 0; RowRun & run : rows) {
        run.rows = part_of(run.rows.size, share, "rows of " + model_[run.parameter].name);
        run.position = std::exchange(position, position + run.rows.size);
      }
    }
    StoredTensor whole = resolve(model_, placed, name, rows, expert);
    if (split == Split::kColumns && !placed.bias) {
      const auto axis = static_cast<size_t>(whole.pieces.front().along[kColumn].axis);
      const Range columns = part_of(whole.shape[axis], share, "columns of " + first.name);
      return slice(std::move(whole), axis, columns);
    }
    const auto held = shapes_.find(name);
    if (split == Split::kVocabulary) {
      const int64_t ranks = std::max<int64_t>(share.count, 1);
      const int64_t local = held == shapes_.end() || held->second.empty() ? 0 : held->second[0];
      pad_rows(whole, checked_mul(std::max(local, ceil_div(whole.shape[0], ranks)), ranks));
    }
    if (split == Split::kGroups) {
      // Some specs give each rank all of it.
      if (held != shapes_.end() && held->second == whole.shape) return whole;
      const Range own =
          part_of(whole.shape[0], among_groups(share, model_.settings()[*placed.place.groups]),
                  "rows of " + name);
      return slice(std::move(whole), 0, own);
    }
    const bool by_rows =
        split == Split::kRows || split == Split::kVocabulary ||
        (split == Split::kRowsOrWhole && held != shapes_.end() && held->second != whole.shape);
    if (!by_rows) return whole;
    const Range own = part_of(whole.shape[0], share, "rows or columns of " + name);
    return slice(std::move(whole), 0, own);
  }

  // Each class of experts has names of its own. The first is Transformer Engine's grouped linear.
  void add_experts(Placed placed, int layer) {
    const Parameter& first = model_[placed.parts.front()];
    const Range experts = part_of(first.size[kExpert], place_.expert, "experts");
    const std::string stacked = placed.names().front();
    std::vector names = {stacked + "{}", within_experts(stacked, "local_experts.{}."), stacked};
    const bool leads = placed.place.split == Split::kEachPart;
    const std::string flat =
        stacked.substr(0, stacked.rfind("linear_fc")) + (leads ? "weight1" : "weight2");
    if (!placed.bias) names.push_back(flat);
    const std::string name = choose_spelling(spellings(prefixes(placed, layer), names), has_);

    if (name.find("{}") != std::string::npos) {
      for (int64_t local = 0; local < experts.size; ++local) {
        layout_.push_back(
            share_of(placed, for_expert(name, local), place_.expert_tensor, experts.begin + local));
      }
      return;
    }
    // GroupedMLP declares a matrix, but uses its bytes as [expert, in, out].
    placed.place.transposed = name.ends_with(flat);
    StoredTensor& tensor =
        layout_.emplace_back(slice(share_of(placed, name, place_.expert_tensor), 0, experts));
    if (!placed.place.transposed) return;
    const int64_t hidden = first.size[leads ? kColumn : kRow];
    const int64_t rest = volume(tensor.shape) / hidden;
    tensor.declared = leads ? Dims{hidden, rest} : Dims{rest, hidden};
  }

  const Model& model_;
  const MegatronPlace& place_;
  const Shapes& shapes_;
  HasTensor has_;
  LayerKeys keys_ = LayerKeys::kPerLayer;
  bool rootless_ = false;  // The language model is not wrapped in a multimodal one.
  Layout layout_;
};

Layout rank_layout(const Model& model, const MegatronPlace& place, const Shapes& shapes,
                   bool written = false) {
  const auto padded = with_idle_weights(model, kIdleInMegatron);
  if (!padded) return RankBuilder(model, place, shapes).build();
  return idle_as_padding(RankBuilder(*padded, place, shapes).build(), *padded, model, written);
}

}  // namespace

Layout default_megatron_shard_layout(const Model& model, const MegatronPlace& place) {
  return rank_layout(model, place, {});
}

int64_t embedding_rows(const MegatronPlace& place, const TensorHeaders& tensors) {
  int64_t rows = 0;
  for (const auto& [wrapped, header] : tensors) {
    const std::string name = unwrapped_name(wrapped);
    if (!name.ends_with("embedding.word_embeddings.weight") &&
        !name.ends_with("output_layer.weight"))
      continue;
    if (!header.shape.empty()) rows = std::max(rows, header.shape[0]);
  }
  return checked_mul(rows, place.tensor.count);
}

Shard megatron_shard(const Model& model, const MegatronPlace& place, const TensorHeaders& tensors) {
  Shapes shapes;
  std::map<std::string, const TensorHeaders::value_type*> unused;
  for (const auto& entry : tensors) {
    const std::string name = unwrapped_name(entry.first);
    if (megatron_set_aside_rule(name) == kExtraStateRule) continue;
    if (!unused.emplace(name, &entry).second) fail("two tensors are both {}", name);
    shapes[name] = entry.second.shape;
  }
  Shard shard{rank_layout(model, place, shapes), {}};
  if (model.settings()[kKeysAsValues]) shard.filled = rank_layout(model, place, shapes, true);
  std::vector<std::string> missing;
  for (StoredTensor& tensor : shard.layout) {
    const auto node = unused.extract(tensor.name);
    if (node.empty()) {
      missing.push_back(tensor.name);
      continue;
    }
    const auto& [name, header] = *node.mapped();
    // Memory has no shape, so nothing needs the declared one after this.
    const Dims expected = std::exchange(tensor.declared, std::nullopt).value_or(tensor.shape);
    if (header.shape != expected) {
      fail("tensor {} has shape {}, but the config and the parallel sizes imply {}", name,
           to_string(header.shape), to_string(expected));
    }
    if (!can_hold(model, tensor, header.dtype)) {
      fail("tensor {} is {}; weights must be bf16, f16 or f32", name, name_of(header.dtype));
    }
    tensor.name = name;
    shard.dtypes.push_back(header.dtype);
  }
  std::vector<std::string> unknown;
  unknown.reserve(unused.size());
  for (const auto& [name, entry] : unused) unknown.push_back(entry->first);
  if (const std::string fault = name_faults(missing, unknown); !fault.empty()) {
    fail("{}. Check the config, the parallel sizes and the order of the ranks", fault);
  }
  return shard;
}

}  // namespace reloom

#include "layouts/module_shard.h"

#include "layouts/expert_orientation.h"
#include "layouts/hf.h"
#include "layouts/indices.h"

namespace reloom {
namespace {

using Names = std::map<std::string, const HeldTensors::value_type*, std::less<>>;

Names unwrap(const HeldTensors& held) {
  Names names;
  for (const auto& entry : held) {
    const auto [known, is_new] = names.try_emplace(unwrapped_name(entry.first), &entry);
    if (!is_new) fail("{} and {} are two names of one tensor", known->second->first, entry.first);
  }
  return names;
}

// The same part of the tensor, seen in the layout's shape: the last axes are one, or a scalar has
// one.
HeldTensor folded_to(const Dims& shape, const HeldTensor& tensor) {
  const size_t last = shape.size() - 1;
  HeldTensor folded = tensor;
  folded.shape = shape;
  folded.runs.resize(last);
  std::vector<Range> runs = {{0, 1}};
  for (size_t axis = last; axis < tensor.shape.size(); ++axis) {
    std::vector<Range> finer;
    for (const Range& outer : runs) {
      for (int64_t index = outer.begin; index < outer.end(); ++index) {
        for (const Range& inner : tensor.runs[axis]) {
          const int64_t begin = index * tensor.shape[axis] + inner.begin;
          if (finer.empty() || finer.back().end() != begin) finer.push_back({begin, 0});
          finer.back().size += inner.size;
        }
      }
    }
    runs = std::move(finer);
  }
  folded.runs.push_back(std::move(runs));
  return folded;
}

// The boxes that the runs make, each with its place in the local tensor, whose shape is returned.
Dims lay_out_boxes(const HeldTensor& tensor, std::vector<std::pair<Box, Dims>>& boxes) {
  Dims shape;
  boxes = {{}};
  for (const std::vector<Range>& runs : tensor.runs) {
    std::vector<std::pair<Box, Dims>> longer;
    int64_t size = 0;
    for (const Range& run : runs) {
      for (auto [box, place] : boxes) {
        box.origin.push_back(run.begin);
        box.shape.push_back(run.size);
        place.push_back(size);
        longer.emplace_back(box, place);
      }
      size = checked_add(size, run.size);
    }
    shape.push_back(size);
    boxes = std::move(longer);
  }
  return shape;
}

void add_part(const Model& model, const StoredTensor& whole, const HeldTensors::value_type& entry,
              Shard& shard) {
  const auto& [name, given] = entry;
  if (!can_hold(model, whole, given.dtype)) {
    fail("tensor {} is {}, a quantization that cannot be read from memory", name,
         name_of(given.dtype));
  }
  if (const Dims shape = whole.declared.value_or(whole.shape); given.shape != shape) {
    fail("tensor {} has shape {}, but the config implies {}. Check that the config is this model's",
         name, to_string(given.shape), to_string(shape));
  }
  const HeldTensor tensor = whole.declared ? folded_to(whole.shape, given) : given;
  std::vector<std::pair<Box, Dims>> boxes;
  StoredTensor local{
      .name = name, .shape = lay_out_boxes(tensor, boxes), .pieces = {}, .replica = whole.replica};
  if (volume(local.shape) == 0) return;
  for (const auto& [box, place] : boxes) {
    if (!box.lies_in(tensor.shape)) fail("the local part of {} lies outside it", name);
    for (Piece piece : whole.pieces_in(box)) {
      for (size_t axis = 0; axis < place.size(); ++axis) piece.origin[axis] += place[axis];
      local.pieces.push_back(piece);
    }
  }
  shard.layout.push_back(std::move(local));
  shard.dtypes.push_back(tensor.dtype);
}

}  // namespace

Shard module_shard(const Model& model, const HeldTensors& held, bool partial) {
  Names names = unwrap(held);
  const auto has = [&](std::string_view name) { return names.contains(name); };
  Layout layout = stored_hf_layout(model, has).layout;
  const auto shape_of = [&](std::string_view name) {
    return has(name) ? &names.find(name)->second->second.shape : nullptr;
  };
  orient_stored_experts(model, shape_of, layout);
  Shard shard;
  std::vector<std::string> missing;
  for (const StoredTensor& whole : layout) {
    const auto found = names.find(whole.name);
    if (found != names.end()) {
      add_part(model, whole, *found->second, shard);
      names.erase(found);
    } else if (!partial) {
      missing.push_back(whole.name);
    }
  }
  std::vector<std::string> unknown;
  for (const auto& [name, entry] : names) {
    if (hf_set_aside_rule(name).empty()) unknown.push_back(entry->first);
  }
  if (const std::string faults = name_faults(missing, unknown); !faults.empty()) {
    fail("{}. Check that this is the whole language model, and that the config is its own", faults);
  }
  return shard;
}

}  // namespace reloom

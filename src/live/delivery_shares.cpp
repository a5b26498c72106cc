#include "live/delivery_shares.h"

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/error.h"
#include "base/json.h"
#include "base/json_members.h"
#include "live/delivery_boxes.h"

namespace reloom {
namespace {

const Json& list_of(const Json* value, std::string_view what) {
  if (value == nullptr || !value->is_array()) fail("{} must be a list", what);
  return *value;
}

Dims dims_in(const Json& list) {
  Dims dims;
  for (const Json& each : list_of(&list, "a box's origin or shape")) {
    dims.push_back(json_as<int64_t>(each, "a box's origin or shape"));
  }
  return dims;
}

Box box_in(const Json& pair, const Dims& shape) {
  if (list_of(&pair, "a box").size() != 2) fail("a box must be an origin and a shape");
  const Box box{dims_in(pair[0]), dims_in(pair[1])};
  if (!box.lies_in(shape)) {
    fail("a box of {} at {} does not lie in its shape, {}", to_string(box.shape),
         to_string(box.origin), to_string(shape));
  }
  return box;
}

DType dtype_in(const Json& entry) {
  const auto name = required_value<std::string>(entry, "dtype");
  for (const auto spelling : {&DTypeInfo::name, &DTypeInfo::torch}) {
    if (const std::optional<DType> dtype = find_dtype(spelling, name)) return *dtype;
  }
  fail("{} is not a supported dtype", name);
}

// Of one tensor. A box's label is its own index.
struct HeldBoxes {
  std::vector<LabelledBox> boxes;
  std::vector<size_t> classes;

  void add(const Box& box, size_t share) {
    boxes.push_back({box, boxes.size()});
    classes.push_back(share);
  }
};

}  // namespace

Shares::Shares(std::span<const ServedTensor> tensors, std::span<const std::string> texts)
    : dtypes_(std::max<size_t>(texts.size(), 1)), parts_(tensors.size()) {
  std::unordered_map<std::string_view, size_t> numbers;
  std::vector<HeldBoxes> held(tensors.size());
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    numbers[tensors[tensor].name] = tensor;
    for (std::vector<DType>& dtypes : dtypes_) dtypes.push_back(tensors[tensor].dtype);
    if (texts.empty()) held[tensor].add(Box::whole(tensors[tensor].shape), 0);
  }
  for (size_t share = 0; share < texts.size(); ++share) {
    const auto take = [&](const std::string& name, const Json& entry) {
      const auto found = numbers.find(name);
      if (found == numbers.end()) fail("it holds {}, which is not served", name);
      const size_t tensor = found->second;
      in_context(name, [&] {
        dtypes_[share][tensor] = dtype_in(entry);
        for (const Json& box : list_of(find_value(entry, "boxes"), "'boxes'")) {
          held[tensor].add(box_in(box, tensors[tensor].shape), share);
        }
      });
    };
    in_context("a worker's share", [&] {
      if (!for_each_json_member(texts[share], take)) fail("it must be a JSON object");
    });
  }

  std::map<std::vector<size_t>, size_t> audience_numbers;
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    const HeldBoxes own = std::move(held[tensor]);
    for (auto& [box, labels] : overlay(tensors[tensor].shape, own.boxes)) {
      if (labels.empty()) {
        if (unheld_.empty() || unheld_.back() != tensor) unheld_.push_back(tensor);
        continue;
      }
      for (size_t& label : labels) label = own.classes[label];
      if (std::ranges::adjacent_find(labels) != labels.end()) {
        fail("a worker's share of {} has boxes that overlap at {}", tensors[tensor].name,
             to_string(box.origin));
      }
      const auto [audience, is_new] = audience_numbers.try_emplace(labels, audiences_.size());
      if (is_new) audiences_.push_back(labels);
      parts_[tensor].push_back({box, audience->second});
    }
  }
}

}  // namespace reloom

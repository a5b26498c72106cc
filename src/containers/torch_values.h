#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "containers/pickle_value.h"
#include "tensor/dtype.h"

// The objects in a pickle that torch.save wrote.
namespace reloom {

struct DictEntry {
  pickle::Value key;
  pickle::Value value;
};

// A dict, or an instance of a subclass such as OrderedDict.
bool is_dict(const pickle::Value& value);
// In the order of insertion.
std::vector<DictEntry> dict_entries(const pickle::Value& dict);
// None if it lacks the key. It searches them all, so walk dict_entries to read many.
pickle::Value find_entry(const pickle::Value& dict, std::string_view key);

// An attribute of an instance, or in the state that was pickled for one, with or without slots.
// None if it lacks it.
pickle::Value find_field(const pickle::Value& holder, std::string_view name);
pickle::Value required_field(const pickle::Value& holder, std::string_view name);
// The name of one of torch's classes, or of an instance's class; they move between its modules.
// Empty for anything else.
std::string_view torch_class(const pickle::Value& value);

// Many keys may share one string, which is copied for each.
constexpr size_t kLongestTensorName = 1024;
// A state dict's key, which must be UTF-8 and of a sane length.
std::string tensor_name(const pickle::Value& key);
// What a module's get_extra_state() gave, which is no weight.
bool is_extra_state(std::string_view name);

// What is inside a Parameter. Any other value is given back.
pickle::Value unwrapped_tensor(const pickle::Value& value);
// A dense tensor or Parameter. Not a DTensor or another subclass.
bool is_torch_tensor(const pickle::Value& value);

// The persistent id of a storage.
struct TorchStorage {
  std::string_view key;
  DType unit = DType::kU8;
  int64_t bytes = 0;
};
TorchStorage torch_storage(const pickle::Value& id);

// A tensor as a pickle describes it.
struct TorchView {
  DType dtype = DType::kBF16;
  Dims shape;
  Dims strides;
  int64_t first_element = 0;
  TorchStorage storage;
};
TorchView torch_view(const pickle::Value& value);

}  // namespace reloom

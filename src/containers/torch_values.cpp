#include "containers/torch_values.h"

#include <span>

#include "base/error.h"
#include "containers/bytes.h"
#include "containers/torch_types.h"

namespace reloom {
namespace {

using pickle::Kind;
using pickle::Value;

// A pickle may wrap a value in itself.
constexpr int kMaxTensorWrappers = 8;

bool is_plain_tensor_class(const Value& type) {
  return type.is_global("torch", "Tensor") || type.is_global("torch.nn.parameter", "Parameter") ||
         type.is_global("torch.nn.parameter", "Buffer");
}

struct Call {
  Value function;
  std::span<const Value> arguments;
};

// A tensor with attributes of its own is pickled as (function, class, arguments, attributes).
Call rebuilding_call(const Value& value) {
  if (value.kind != Kind::kInstance) return {};
  const std::span<const Value> arguments = value.instance->arguments.items();
  if ((value.is_instance("torch._tensor", "_rebuild_from_type_v2") ||
       value.is_instance("torch._tensor", "_rebuild_from_type")) &&
      arguments.size() == 4 && is_plain_tensor_class(arguments[1])) {
    return {arguments[0], arguments[2].items()};
  }
  return {value.instance->callable, arguments};
}

// Storage, offset, shape and strides; then requires_grad and hooks; then the dtype, for those that
// have no storage class. Zero for any other function.
size_t required_arguments(const Value& function) {
  if (function.is_global(kTorchUtils, "_rebuild_tensor")) return 4;
  if (function.is_global(kTorchUtils, kRebuildTyped)) return 6;
  return function.is_global(kTorchUtils, kRebuildUntyped) ? 7 : 0;
}

}  // namespace

bool is_dict(const Value& value) {
  if (value.kind != Kind::kInstance) return value.kind == Kind::kDict;
  const auto* contents = value.instance->contents;
  return value.is_instance("collections", "OrderedDict") ||
         value.is_instance("collections", "defaultdict") ||
         (contents != nullptr && contents->entries.size != 0);
}

std::vector<DictEntry> dict_entries(const Value& dict) {
  std::vector<DictEntry> entries;
  std::span<const Value> in_turn;
  if (dict.kind != Kind::kInstance || !is_dict(dict)) {
    in_turn = dict.entries();
  } else if (dict.instance->contents != nullptr) {
    in_turn = dict.instance->contents->entries.view();
  }
  entries.reserve(in_turn.size() / 2);
  // Python 2 gave an OrderedDict its pairs as an argument.
  if (dict.is_instance("collections", "OrderedDict") && dict.instance->arguments.size == 1) {
    for (const Value& pair : dict.instance->arguments.items()[0].items()) {
      if (pair.items().size() != 2) fail("an OrderedDict is not made of pairs");
      entries.push_back({pair.items()[0], pair.items()[1]});
    }
  }
  for (size_t i = 0; i + 1 < in_turn.size(); i += 2)
    entries.push_back({in_turn[i], in_turn[i + 1]});
  return entries;
}

Value find_entry(const Value& dict, std::string_view key) {
  Value found;
  for (const DictEntry& entry : dict_entries(dict)) {
    if (entry.key.kind == Kind::kText && entry.key.as_text() == key) found = entry.value;
  }
  return found;
}

Value find_field(const Value& holder, std::string_view name) {
  constexpr size_t kMostFields = 64;
  const Value state = holder.kind == Kind::kInstance ? holder.instance->state : holder;
  // With slots, it is a pair of the ordinary attributes and those.
  const bool is_pair = state.kind == Kind::kTuple && state.size == 2;
  for (const Value& part : is_pair ? state.items() : std::span(&state, 1)) {
    if (part.kind != Kind::kDict) continue;
    const std::span<const Value> fields = part.entries();
    if (fields.size() > 2 * kMostFields) {
      fail("{} has more than {} attributes", holder.describe(), kMostFields);
    }
    for (size_t i = 0; i < fields.size(); i += 2) {
      if (fields[i].kind == Kind::kText && fields[i].as_text() == name) return fields[i + 1];
    }
  }
  return {};
}

Value required_field(const Value& holder, std::string_view name) {
  const Value value = find_field(holder, name);
  if (value.kind == Kind::kNone) fail("{} has no '{}'", holder.describe(), name);
  return value;
}

std::string_view torch_class(const Value& value) {
  const Value& type = value.kind == Kind::kInstance ? value.instance->callable : value;
  return type.kind == Kind::kGlobal && type.module_name().starts_with("torch.") ? type.name() : "";
}

std::string tensor_name(const Value& key) {
  const std::string_view name = key.as_text();
  if (name.size() > kLongestTensorName)
    fail("a tensor's name has more than {} bytes", kLongestTensorName);
  if (!is_utf8(name)) fail("a tensor's name is not UTF-8");
  return std::string(name);
}

bool is_extra_state(std::string_view name) {
  return name == "_extra_state" || name.ends_with("._extra_state");
}

Value unwrapped_tensor(const Value& value) {
  Value inner = value;
  for (int depth = 0; inner.is_instance(kTorchUtils, "_rebuild_parameter") ||
                      inner.is_instance(kTorchUtils, "_rebuild_parameter_with_state");
       ++depth) {
    if (depth == kMaxTensorWrappers) fail("a tensor has more than {} wrappers", kMaxTensorWrappers);
    if (inner.instance->arguments.size == 0) break;
    inner = inner.instance->arguments.items()[0];
  }
  return inner;
}

bool is_torch_tensor(const Value& value) {
  return required_arguments(rebuilding_call(unwrapped_tensor(value)).function) != 0;
}

TorchStorage torch_storage(const Value& id) {
  if (id.kind != Kind::kPersistentId) fail("the tensor's description is incomplete");
  // "storage", class, key, device, length and, before PyTorch 1.6, what it is a view of.
  const std::span<const Value> fields = id.elements->items();
  const bool whole = fields.size() == 5 || (fields.size() == 6 && fields[5].kind == Kind::kNone);
  if (!whole || fields[0].as_text() != "storage") {
    fail("the tensor's storage is not described as torch.save does");
  }
  const DType unit = fields[1].name() == "UntypedStorage"
                         ? DType::kU8
                         : torch_dtype(fields[1], &DTypeInfo::torch_storage);
  return {fields[2].as_text(), unit, checked_mul(fields[4].as_int(), size_of(unit))};
}

TorchView torch_view(const Value& value) {
  const Value inner = unwrapped_tensor(value);
  const auto [function, arguments] = rebuilding_call(inner);
  const size_t required = required_arguments(function);
  if (function.is_global(kTorchUtils, "_rebuild_meta_tensor_no_storage")) {
    fail("it was saved from the meta device, so the file has none of its values");
  }
  if (required == 0) fail("expected a plain tensor, found {}", inner.describe());
  if (arguments.size() < required) fail("the tensor's description is incomplete");
  const TorchStorage storage = torch_storage(arguments[0]);
  for (const Value& flags : arguments.subspan(required)) {
    if (flags.kind != Kind::kNone && !flags.entries().empty()) {
      fail("the tensor is a negated or conjugated view; save a clone of it");
    }
  }
  return {.dtype = required == 7 ? torch_dtype(arguments[6]) : storage.unit,
          .shape = arguments[2].as_dims(),
          .strides = arguments[3].as_dims(),
          .first_element = arguments[1].as_int(),
          .storage = storage};
}

}  // namespace reloom

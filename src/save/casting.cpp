#include "save/casting.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/json.h"
#include "base/text.h"
#include "checkpoint/file_kinds.h"
#include "models/carried.h"
#include "models/f32_tensors.h"

namespace reloom {
namespace {

// "a.b" of "a.b.weight", and of bitsandbytes' "a.b.weight.absmax".
std::string_view module_of(std::string_view name) {
  const size_t end = std::min(name.find(".weight."), name.rfind('.'));
  return name.substr(0, end == std::string_view::npos ? 0 : end);
}

// Some tools leave config.json as it was.
bool is_quantized(const Checkpoint& checkpoint, std::span<const DType> dtypes) {
  const auto tells = [](const auto& file) { return describes_encoding(file.first); };
  if (declares_quantization(*checkpoint.config) ||
      std::ranges::any_of(checkpoint.companions, tells) ||
      std::ranges::any_of(dtypes, is_narrow_float)) {
    return true;
  }
  // A module with integers for weights, and floats besides.
  std::set<std::string_view> with_codes;
  const std::vector<Parameter>& parameters = checkpoint.model().parameters();
  for (size_t index = 0; index < dtypes.size(); ++index) {
    if (may_hold_codes(dtypes[index])) with_codes.insert(module_of(parameters[index].name));
  }
  for (size_t index = 0; index < dtypes.size(); ++index) {
    const std::string& name = parameters[index].name;
    if (is_weight_dtype(dtypes[index]) && !name.ends_with("bias") &&
        with_codes.contains(module_of(name))) {
      return true;
    }
  }
  return false;
}

// Scales go by many names, so in a quantized model only modules that hold nothing but a weight and
// a bias of floats count as plain.
std::vector<bool> find_plain(const Model& model, std::span<const DType> dtypes, bool quantized) {
  std::set<std::string_view> others;
  for (size_t index = 0; quantized && index < dtypes.size(); ++index) {
    const std::string_view name = model[index].name;
    const std::string_view leaf = name.substr(name.rfind('.') + 1);
    if (!is_weight_dtype(dtypes[index]) || (leaf != "weight" && leaf != "bias")) {
      others.insert(module_of(name));
    }
  }
  std::vector<bool> plain(dtypes.size());
  for (size_t index = 0; index < dtypes.size(); ++index) {
    plain[index] = is_weight_dtype(dtypes[index]) && !others.contains(module_of(model[index].name));
  }
  return plain;
}

struct Share {
  int64_t values = 0;
  int64_t tensors = 0;
};

void note_kept(const std::vector<std::string>& names, std::string_view why, Casting& casting) {
  if (!names.empty()) casting.notes.push_back(fmt::format("{}: {}", why, list_some(names)));
}

}  // namespace

Casting cast_carried(const Checkpoint& checkpoint, std::optional<DType> dtype) {
  const Model& model = checkpoint.model();
  Casting casting;
  std::vector<DType>& dtypes = casting.dtypes;
  for (size_t index = 0; index < model.parameters().size(); ++index) {
    dtypes.push_back(checkpoint.source->storage(index).origin.dtype);
  }
  const auto is_decoded = [&](size_t index) {
    return checkpoint.source->storage(index).origin.codec != nullptr;
  };
  const Layout& opened = (checkpoint.unmerged ? checkpoint.unmerged : checkpoint.source)->layout();
  const bool decodes = std::ranges::any_of(
      opened, [](const StoredTensor& tensor) { return tensor.codec != nullptr; });
  casting.quantized = !decodes && is_quantized(checkpoint, dtypes);
  const std::vector<bool> plain = find_plain(model, dtypes, casting.quantized);
  std::map<DType, Share> shares;
  for (size_t index = 0; index < dtypes.size(); ++index) {
    if (is_decoded(index) || (!plain[index] && dtypes[index] != DType::kF64)) continue;
    shares[dtypes[index]].values += model[index].values();
    ++shares[dtypes[index]].tensors;
  }
  const Share bf16 = shares[DType::kBF16];
  const Share f16 = shares[DType::kF16];
  const Share f32 = shares[DType::kF32];
  // A trainer's f32 weights beside a small frozen tower are no choice of the model's.
  const bool narrow =
      bf16.values + f16.values >= f32.values || bf16.tensors + f16.tensors > f32.tensors;
  const DType most = f16.values > bf16.values ? DType::kF16 : DType::kBF16;
  const bool doubles = shares[DType::kF64].values > bf16.values + f16.values + f32.values;
  casting.main = dtype.value_or(doubles ? DType::kF64 : narrow ? most : DType::kF32);
  if (!dtype) return casting;

  const F32Tensors wide(*checkpoint.config, *dtype);
  std::vector<std::string> as_bytes;
  std::vector<std::string> in_f32;
  for (size_t index = 0; index < dtypes.size(); ++index) {
    const std::string& name = model[index].name;
    if (dtypes[index] == *dtype) continue;
    if (!plain[index]) {
      as_bytes.push_back(name);
    } else if (dtypes[index] == DType::kF32 && !is_decoded(index) &&
               (narrow || model[index].keep_f32 || wide.include(name))) {
      in_f32.push_back(name);
    } else {
      dtypes[index] = *dtype;
    }
  }
  note_kept(as_bytes,
            casting.quantized
                ? "warning: the output is still quantized, since these cannot be decoded or cast"
                : "these are not cast, being neither bf16, f16 nor f32",
            casting);
  note_kept(in_f32, "these stay in f32, as the model holds them", casting);
  return casting;
}

}  // namespace reloom

#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace reloom {

// Element types of stored tensors. Weights are bf16, f16 or f32, or bytes of a block encoding;
// the rest occur in tensors that are only listed or set aside.
enum class DType : std::uint8_t {
  kBF16,
  kF16,
  kF32,
  kF64,
  kF8E4M3,
  kF8E5M2,
  kF8E8M0,
  kBool,
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kU64,
  kI64,
};

struct DTypeInfo {
  DType dtype;
  std::int64_t size;
  std::string_view name;           // "bf16"
  std::string_view safetensors;    // "BF16"
  std::string_view torch;          // "bfloat16"
  std::string_view torch_storage;  // "BFloat16Storage"; empty if torch has no typed storage
};

const DTypeInfo& info(DType dtype);
inline std::int64_t size_of(DType dtype) { return info(dtype).size; }
inline std::string_view name_of(DType dtype) { return info(dtype).name; }

// Looks a dtype up by one of its spellings, as in find_dtype(&DTypeInfo::torch, "float32").
std::optional<DType> find_dtype(std::string_view DTypeInfo::*spelling, std::string_view text);

constexpr bool is_weight_dtype(DType dtype) {
  return dtype == DType::kBF16 || dtype == DType::kF16 || dtype == DType::kF32;
}

}  // namespace reloom

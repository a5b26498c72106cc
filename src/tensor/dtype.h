#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace reloom {

// Element types of stored tensors. Only bf16, f16 and f32 are computed with; the rest move as
// bytes.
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
  kC64,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  // Narrower than a byte. An element is one byte of them, so the last axis counts bytes.
  kF4,
  kF6E2M3,
  kF6E3M2,
};

struct DTypeInfo {
  DType dtype;
  std::int64_t size;
  std::string_view name;           // "bf16"
  std::string_view safetensors;    // "BF16"
  std::string_view torch;          // "bfloat16"
  std::string_view torch_storage;  // "BFloat16Storage"; empty if torch has no typed storage
  std::int64_t packed_bits = 0;    // Of each value, if that is less than a byte.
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

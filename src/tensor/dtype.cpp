#include "tensor/dtype.h"

#include <algorithm>
#include <array>

namespace reloom {
namespace {

// In the order of the enumeration.
constexpr std::array<DTypeInfo, 22> kDTypes = {{
    {DType::kBF16, 2, "bf16", "BF16", "bfloat16", "BFloat16Storage"},
    {DType::kF16, 2, "f16", "F16", "float16", "HalfStorage"},
    {DType::kF32, 4, "f32", "F32", "float32", "FloatStorage"},
    {DType::kF64, 8, "f64", "F64", "float64", "DoubleStorage"},
    {DType::kF8E4M3, 1, "f8e4m3", "F8_E4M3", "float8_e4m3fn", ""},
    {DType::kF8E5M2, 1, "f8e5m2", "F8_E5M2", "float8_e5m2", ""},
    {DType::kF8E8M0, 1, "f8e8m0", "F8_E8M0", "float8_e8m0fnu", ""},
    {DType::kBool, 1, "bool", "BOOL", "bool", "BoolStorage"},
    {DType::kU8, 1, "u8", "U8", "uint8", "ByteStorage"},
    {DType::kI8, 1, "i8", "I8", "int8", "CharStorage"},
    {DType::kU16, 2, "u16", "U16", "uint16", ""},
    {DType::kI16, 2, "i16", "I16", "int16", "ShortStorage"},
    {DType::kU32, 4, "u32", "U32", "uint32", ""},
    {DType::kI32, 4, "i32", "I32", "int32", "IntStorage"},
    {DType::kU64, 8, "u64", "U64", "uint64", ""},
    {DType::kI64, 8, "i64", "I64", "int64", "LongStorage"},
    {DType::kC64, 8, "c64", "C64", "complex64", "ComplexFloatStorage"},
    {DType::kF8E4M3Fnuz, 1, "f8e4m3fnuz", "F8_E4M3FNUZ", "float8_e4m3fnuz", ""},
    {DType::kF8E5M2Fnuz, 1, "f8e5m2fnuz", "F8_E5M2FNUZ", "float8_e5m2fnuz", ""},
    {DType::kF4, 1, "f4", "F4", "float4_e2m1fn_x2", "", 4},
    {DType::kF6E2M3, 1, "f6e2m3", "F6_E2M3", "", "", 6},
    {DType::kF6E3M2, 1, "f6e3m2", "F6_E3M2", "", "", 6},
}};

}  // namespace

const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }

std::optional<DType> find_dtype(std::string_view DTypeInfo::*spelling, std::string_view text) {
  const auto* found = std::ranges::find(kDTypes, text, spelling);
  if (text.empty() || found == kDTypes.end()) return std::nullopt;
  return found->dtype;
}

}  // namespace reloom
